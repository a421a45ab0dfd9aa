"""Checks that the engines and the trainer compute the same model: once at a start, and then by `logprob_gap`."""

import asyncio
import logging
import math
from collections.abc import Sequence

import numpy as np

from vime.runtime.algorithm.step import Ranks, add_log_probs
from vime.runtime.batching.packer import Packer
from vime.runtime.batching.sequence import TrainSequence
from vime.runtime.engines.pool import EnginePool
from vime.runtime.output.metrics import Metrics
from vime.runtime.system.errors import JobError
from vime.runtime.transports.endpoint import Endpoint
from vime.spec.job_file import JobFile
from vime.spec.models import Job

PROMPTS = 4  # for each engine
RESPONSE_TOKENS = 64
# A mean gap above this is more than rounding, by model.dtype.
GAP_LIMITS = {"float32": 0.005, "bfloat16": 0.15}
GROWTH = 3  # a gap that is this many times the first step's gets a warning

Probe = dict[str, list[TrainSequence]]  # by the engine's name

log = logging.getLogger(__name__)


async def draw_probe(job: Job, engines: EnginePool, prompts: Sequence[list[int]], stop_tokens: list[int]) -> Probe:
    """Generates a few short responses on each engine, without hooks. They are not trained on."""
    sampling = {
        "max_tokens": min(RESPONSE_TOKENS, job.rollout.max_response_tokens),
        "temperature": job.rollout.temperature,
        "stop_token_ids": stop_tokens,
    }

    async def draw(engine: Endpoint, seed: int, prompt: list[int]) -> TrainSequence:
        reply = await engines.retry(lambda: engines.generate_on(engine, prompt, sampling | {"seed": seed}))
        columns = {"rollout_log_probs": np.array(reply.log_probs, np.float32)}
        return TrainSequence(np.array(prompt), np.array(reply.tokens), columns)

    drawing = (asyncio.gather(*(draw(engine, *item) for item in enumerate(prompts))) for engine in engines.replicas)
    return dict(zip((engine.name for engine in engines.replicas), await asyncio.gather(*drawing), strict=True))


async def require_agreement(compiled: JobFile, ranks: Ranks, probe: Probe) -> None:
    """Fails the job if an engine's and the trainer's log-probabilities differ by more than rounding errors."""
    by_replica = Packer.of(compiled).pack([sequence for sequences in probe.values() for sequence in sequences])
    await add_log_probs(ranks, [by_replica], "old_log_probs")
    job, gaps = compiled.job, {name: _gaps(sequences) for name, sequences in probe.items()}
    limit = gap_limit(job)
    log.debug(f"at the start, engines and trainer differ by at most {max(gap.mean() for gap in gaps.values()):.1e}")
    # One standard error is subtracted, so that a single outlier does not fail the job.
    if wrong := [name for name, gap in gaps.items() if gap.mean() - gap.std() / math.sqrt(len(gap)) > limit]:
        raise JobError(
            f"{wrong[0]} and the trainer compute different models: their log-probabilities differ by "
            f"{gaps[wrong[0]].mean():.2g} a token, where rounding in {job.model.dtype} stays below {limit:.2g}. "
            f"Likely cause: {_likely_cause(job, is_everywhere=len(wrong) == len(gaps))}"
        )


def gap_limit(job: Job) -> float:
    """The largest gap that rounding explains. A temperature below 1 scales the logits' errors up."""
    return GAP_LIMITS[job.model.dtype] / math.sqrt(min(job.rollout.temperature, 1))


def _gaps(sequences: list[TrainSequence]) -> np.ndarray:
    return np.concatenate([abs(s.column("old_log_probs") - s.column("rollout_log_probs")) for s in sequences])


def _likely_cause(job: Job, is_everywhere: bool) -> str:
    if not is_everywhere:
        return "other engines agree, so compare this node's copy of model.path, and its devices, with theirs"
    one_sided = [f"rollout.engine_args.{name}" for name in job.rollout.engine_args]
    one_sided += [f"train.backend_args.{name}" for name in job.train.backend_args]
    if one_sided:
        return (
            f"a setting that only one side gets ({', '.join(one_sided)}); remove it, and "
            "change the model for both with model.config_overrides"
        )
    other = "fsdp" if job.train.backend == "megatron" else "megatron"
    return (
        "the nodes' copies of model.path differ, or config.json has a setting that only one side implements; "
        f"compare the copies, check the kernels with `vime rehearse --on-device`, and then try train.backend: {other}"
    )


class GapWatch:
    """Warns when `logprob_gap` has grown well beyond where it began, and again each time that it has doubled."""

    def __init__(self, job: Job) -> None:
        self.job, self.warned_at = job, 0.0
        self.first: Metrics | None = None
        # With overlap, the gap includes the updates since sampling. A start's first steps have had fewer.
        self.steps_to_skip = int(job.train.overlap)

    def record(self, metrics: Metrics) -> None:
        if not math.isfinite(gap := metrics["logprob_gap"]):
            return
        if self.steps_to_skip:
            self.steps_to_skip -= 1
            return
        first = self.first = self.first or dict(metrics)
        if self.job.train.overlap:
            usual = GROWTH * first["logprob_gap"] * max(metrics["lr"] / first["lr"], 1)
            usual *= max(metrics["staleness"] / max(first["staleness"], 1), 1)
        else:
            usual = min(GROWTH * first["logprob_gap"], gap_limit(self.job))
        if gap > max(usual, gap_limit(self.job) / 5, 2 * self.warned_at):
            self.warned_at = gap
            began = "" if gap == first["logprob_gap"] else f", up from {first['logprob_gap']:.2g}"
            log.warning(f"logprob_gap is {gap:.2g}{began}. Likely cause: {self._cause(has_grown=bool(began))}")

    def _cause(self, has_grown: bool) -> str:
        if self.job.train.overlap:
            return "updates have grown too large for train.overlap (lower train.optimizer.lr), or weight sync fails"
        if has_grown:
            return "the engines no longer get the trainer's weights; stop the job, and start it again to resume"
        if self.job.rollout.generate:
            return "the generate function changes tokens after they are sampled; keep them as they are, or mask them"
        return f"engines and trainer differ on long sequences: {_likely_cause(self.job, is_everywhere=True)}"
