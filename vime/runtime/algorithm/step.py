"""One step's training: the old log-probabilities, then each update in turn."""

import math
from statistics import fmean
from typing import Protocol

import numpy as np

from vime.runtime.algorithm.advantages import Update, loss_mask, plan_updates
from vime.runtime.algorithm.batch import Floats, MicroBatch, Response, UpdateResult, sum_terms
from vime.runtime.algorithm.packing import Packer
from vime.runtime.errors import JobError
from vime.runtime.sample import Group
from vime.spec.job_file import JobFile

Shares = list[list[MicroBatch]]  # each replica's micro-batches


class Ranks(Protocol):
    """All ranks of a trainer. Each result comes with the replica that its rank belongs to."""

    async def log_probs(self, shares: Shares, reference: bool) -> list[tuple[int, list[Floats]]]: ...

    async def update(self, shares: Shares, lr: float) -> list[tuple[int, UpdateResult]]: ...


async def train_step(ranks: Ranks, compiled: JobFile, groups: list[Group], lr: float) -> dict[str, float]:
    job = compiled.job
    updates = plan_updates(groups, job.train.samples_per_update, job.algorithm.loss_average)
    if not (job.algorithm.kl_loss_coef or job.algorithm.entropy_coef):
        updates = [update.without_idle_responses() for update in updates]
    if job.train.overlap:
        _attach_sampled_log_probs(updates)
    packed = [Packer.of(compiled).pack(update.groups) for update in updates]
    for index, shares in enumerate(packed):
        if job.algorithm.kl_loss_coef:
            for response, values in _assemble(shares, await ranks.log_probs(shares, reference=True)):
                response.reference_log_probs = values
        if index > 0:
            for response, values in _assemble(shares, await ranks.log_probs(shares, reference=False)):
                response.old_log_probs = values

    metrics = []
    for index, shares in enumerate(packed):
        results = await ranks.update(shares, lr)
        metrics.append(sum_terms(result.terms for _, result in results) | {"grad_norm": results[0][1].grad_norm})
        _require_finite(metrics[-1])
        if index == 0:
            for response, values in _assemble(shares, [(replica, r.log_probs) for replica, r in results]):
                response.old_log_probs = values
    means = {name: fmean(update[name] for update in metrics) for name in metrics[0]}
    return means | {"lr": lr, "logprob_gap": _logprob_gap(updates)}


def _attach_sampled_log_probs(updates: list[Update]) -> None:
    for response, sample in (pair for update in updates for pair in update.responses):
        if sample.rollout_log_probs is None:
            raise JobError("train.overlap needs every sample's rollout_log_probs; keep them in the generate hook")
        response.sampled_log_probs = np.array(sample.rollout_log_probs, np.float32)


def _assemble(shares: Shares, parts: list[tuple[int, list[Floats]]]) -> list[tuple[Response, Floats]]:
    """Adds up the ranks' parts, and cuts them into responses."""
    totals = [[np.zeros(batch.num_response_tokens, np.float32) for batch in share] for share in shares]
    for replica, arrays in parts:
        for total, array in zip(totals[replica], arrays, strict=bool(arrays)):
            total += array
    assembled: list[tuple[Response, Floats]] = []
    for share, share_totals in zip(shares, totals, strict=True):
        for batch, total in zip(share, share_totals, strict=True):
            ends = np.cumsum([len(response.tokens) for response in batch.responses])
            assembled += zip(batch.responses, np.split(total, ends[:-1]), strict=True)
    return assembled


def _require_finite(metrics: dict[str, float]) -> None:
    if not (math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"])):
        raise JobError(
            f"the update is not finite (loss {metrics['loss']}, gradient norm {metrics['grad_norm']}), so its "
            "weights were neither sent nor saved; check the starting weights, or lower train.optimizer.lr"
        )


def _logprob_gap(updates: list[Update]) -> float:
    """NaN if a hook kept none of the engine's log-probabilities."""
    total = count = 0.0
    for update in updates:
        for response, sample in update.responses:
            if sample.rollout_log_probs is not None and response.old_log_probs is not None:
                mask = loss_mask(sample)
                total += float(np.abs(response.old_log_probs - np.array(sample.rollout_log_probs)) @ mask)
                count += float(mask.sum())
    return total / count if count else math.nan
