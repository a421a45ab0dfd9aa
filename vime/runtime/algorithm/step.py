"""One step's training: the log-probabilities that the loss needs, then each update in turn."""

import math
from collections.abc import Collection
from functools import reduce
from itertools import chain
from statistics import fmean
from typing import Protocol

import numpy as np

from vime.runtime.algorithm.columns import FROM_MODEL, FROM_SAMPLE
from vime.runtime.algorithm.functions import POLICY_LOSS
from vime.runtime.algorithm.updates import Algorithm, Update, total_weight
from vime.runtime.batching.packer import Packer
from vime.runtime.batching.sequence import BatchesByReplica, Floats, ScoredGroup, TrainSequence, UpdateResult, sum_terms
from vime.runtime.system.errors import JobError
from vime.spec.job_file import JobFile
from vime.spec.models import Job

_NOTHING_TRAINED = {
    **dict.fromkeys(("loss", "grad_norm"), 0.0),
    **dict.fromkeys(("entropy", "kl", "clip_fraction", "logprob_gap"), math.nan),
}


class Ranks(Protocol):
    """All ranks of a trainer. Each result comes with the replica that its rank belongs to."""

    async def log_probs(self, by_replica: BatchesByReplica, reference: bool) -> list[tuple[int, list[Floats]]]: ...

    async def update(self, by_replica: BatchesByReplica, lr: float) -> list[tuple[int, UpdateResult]]: ...


async def train_step(ranks: Ranks, compiled: JobFile, groups: list[ScoredGroup], lr: float) -> dict[str, float]:
    """Makes the step's optimizer updates from its groups, and returns their mean metrics."""
    algorithm = Algorithm.of(compiled.job)
    if not (updates := algorithm.plan(groups)):
        return _NOTHING_TRAINED | {"lr": lr}
    columns, sequences = algorithm.loss.columns, list(chain.from_iterable(updates))
    for part in algorithm.loss.parts:
        for name in FROM_SAMPLE.keys() & part.columns:
            if not all(name in sequence.columns for sequence in sequences):
                raise JobError(f"{part.key} needs every sample's {name}; keep them in the generate hook")
    packed = list(map(Packer.of(compiled).pack, updates))
    for name, model in FROM_MODEL.items():
        if name in columns:  # the first update's own forward pass gives the policy's
            await add_log_probs(ranks, packed[1:] if model == "policy" else packed, name)

    metrics = []
    for update, by_replica in zip(updates, packed, strict=True):
        results = await ranks.update(_with_only(by_replica, columns), lr)
        metrics.append(_update_metrics(compiled.job, update, [result for _, result in results]))
        if by_replica is packed[0]:
            _set_column(by_replica, "old_log_probs", [(replica, result.log_probs) for replica, result in results])
    means = {name: fmean(update[name] for update in metrics) for name in metrics[0]}
    return means | {"lr": lr, "logprob_gap": _logprob_gap(sequences)}


async def add_log_probs(ranks: Ranks, packed: list[BatchesByReplica], column: str) -> None:
    """Fills a FROM_MODEL column. All updates go in one call, so a pipeline fills once and weights onload once."""
    if by_replica := [list(chain.from_iterable(batches)) for batches in zip(*packed, strict=True)]:
        parts = await ranks.log_probs(_with_only(by_replica, ()), reference=FROM_MODEL[column] == "reference")
        _set_column(by_replica, column, parts)


def _with_only(by_replica: BatchesByReplica, columns: Collection[str]) -> BatchesByReplica:
    """What is sent to the ranks: the tokens and those columns."""

    def stripped(sequence: TrainSequence) -> TrainSequence:
        kept = {name: values for name, values in sequence.columns.items() if name in columns}
        return TrainSequence(sequence.prompt, sequence.response, kept)

    return [[list(map(stripped, batch)) for batch in batches] for batches in by_replica]


def _set_column(by_replica: BatchesByReplica, name: str, parts: list[tuple[int, list[Floats]]]) -> None:
    """Adds up the results of each replica's ranks, and splits them by sequence."""
    for replica, batches in enumerate(by_replica):
        by_rank = [arrays for owner, arrays in parts if owner == replica and arrays]
        for batch, *arrays in zip(batches, *by_rank, strict=True):
            ends = np.cumsum([len(sequence.response) for sequence in batch])
            for sequence, values in zip(batch, np.split(reduce(np.add, arrays), ends[:-1]), strict=True):
                sequence.columns[name] = values


def _update_metrics(job: Job, update: Update, results: list[UpdateResult]) -> dict[str, float]:
    terms, grad_norm = sum_terms(result.terms for result in results), results[0].grad_norm
    loss, weight = terms.pop("loss"), total_weight(update)
    if not (math.isfinite(loss) and math.isfinite(grad_norm)):
        function = job.algorithm.functions.get(POLICY_LOSS)
        suspect = f"the gradient of the policy loss {function}" if function else "the starting weights"
        raise JobError(
            f"the update is not finite (loss {loss}, gradient norm {grad_norm}), so its "
            f"weights were neither sent nor saved; check {suspect}, or lower train.optimizer.lr"
        )
    # The other terms are means over the samples that were trained on.
    return {"loss": loss, **{name: value / weight for name, value in terms.items()}, "grad_norm": grad_norm}


def _logprob_gap(sequences: list[TrainSequence]) -> float:
    """The mean absolute difference between the trainer's and the engines' log-probabilities. NaN without any."""
    total = count = 0.0
    for sequence in sequences:
        if {"old_log_probs", "rollout_log_probs"} <= sequence.columns.keys():
            trainer, engine, mask = map(sequence.column, ("old_log_probs", "rollout_log_probs", "loss_mask"))
            total += float(np.abs(np.subtract(trainer, engine, dtype=np.float64))[mask].sum())
            count += np.count_nonzero(mask)
    return total / count if count else math.nan
