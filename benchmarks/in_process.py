"""Runs the real driver in one process, on stand-ins for the trainer and the engines, in real or in virtual time."""

import asyncio
import pickle
import selectors
from collections.abc import Sequence
from contextlib import aclosing, closing
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from vime.runtime.batching.sequence import BatchesByReplica, Floats, UpdateResult
from vime.runtime.driver.inputs import Inputs
from vime.runtime.driver.lifecycle import run_evaluation, run_job
from vime.runtime.driver.prepare import prepare
from vime.runtime.driver.trainers import TrainerGroup
from vime.runtime.engines.pool import EnginePool
from vime.runtime.output.checkpoints.manifest import Manifest
from vime.runtime.output.journal import Journal, Listener
from vime.runtime.output.paths import Output
from vime.runtime.rewards.base import Scorer
from vime.runtime.rewards.build import Scorers
from vime.runtime.rewards.functions import FunctionScorer
from vime.runtime.system.environment import JOB_FILE, START_FILE
from vime.runtime.system.hooks import Hook
from vime.runtime.system.records import claim
from vime.runtime.system.verdict import Verdict
from vime.spec.job_file import JobFile
from vime.spec.models.rewards import Reward

LOG_PROB = -1.0  # of every token, for trainer and engines alike


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """Its clock jumps to the next timer whenever nothing is ready to run."""

    def __init__(self) -> None:
        self._clock = _SkippingSelector()
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.now


class _SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self.now += timeout or 0
        return super().select(timeout and 0)  # with no timer, it waits for another thread


class StandInTrainer:
    """In place of a TrainerGroup. It computes nothing, and an update takes `seconds`."""

    def __init__(self, seconds: float = 0) -> None:
        self.seconds = seconds

    async def start(self, checkpoint: Path | None) -> None: ...

    async def log_probs(self, by_replica: BatchesByReplica, reference: bool) -> list[tuple[int, list[Floats]]]:
        for batches in by_replica:
            pickle.dumps(batches)  # as Ray would
        sizes = [[sum(len(sequence.response) for sequence in batch) for batch in batches] for batches in by_replica]
        return list(enumerate([np.full(size, LOG_PROB, np.float32) for size in batches] for batches in sizes))

    async def update(self, by_replica: BatchesByReplica, lr: float) -> list[tuple[int, UpdateResult]]:
        await asyncio.sleep(self.seconds)
        parts = await self.log_probs(by_replica, reference=False)
        return [(replica, UpdateResult(1.0, {"loss": 0.0, "entropy": 1.0}, values)) for replica, values in parts]

    async def send_weights(self) -> None: ...

    async def keep_on_device(self, what: str) -> None: ...

    async def save(self, checkpoint: Path) -> list[dict[Path, int]]:
        return []

    async def write_model(self, folder: Path) -> None: ...

    async def peak_memory(self) -> int:
        return 0


class _OneReward(Scorers):
    def __init__(self, hook: Hook) -> None:
        super().__init__(None)
        self.scorer = FunctionScorer(hook)

    def of(self, reward: Reward) -> Scorer:
        return self.scorer


def with_reward(inputs: Inputs, hook: Hook) -> Inputs:
    """Scores all rows with a function that has no dotted path."""
    return replace(inputs, scorers=_OneReward(hook))


async def run_in_process(
    compiled: JobFile,
    inputs: Inputs,
    trainer: StandInTrainer,
    engines: EnginePool,
    stop: asyncio.Event | None = None,
    listeners: Sequence[Listener] = (),
    flags: Sequence[str] = (),
) -> Verdict:
    """One start of a job, which resumes from its output as any start does."""
    output = Output.of(compiled.job)
    (scratch := output.root.with_name("scratch")).mkdir(parents=True, exist_ok=True)
    output.root.mkdir(exist_ok=True)
    (scratch / JOB_FILE).write_text(compiled.to_json())
    if verdict := prepare(scratch / JOB_FILE, list(flags)):
        return verdict
    claim(output.root, attempt := "in-process")
    start = Manifest.model_validate_json((scratch / START_FILE).read_bytes())
    await trainer.start(output.checkpoint(start.step) if start.step else None)
    async with aclosing(inputs), engines:
        num_steps = inputs.source.num_steps(start.step, start.data_position)
        with closing(Journal(output, attempt, start.step, num_steps, listeners)) as journal:
            if not compiled.job.trains:
                return await run_evaluation(inputs, engines, journal, stop or asyncio.Event())
            ranks = cast(TrainerGroup, trainer)
            return await run_job(compiled, inputs, ranks, engines, journal, start, stop or asyncio.Event())
