"""A run in progress: the verbs that the loop is written in."""

import asyncio
import logging
import math
import time
from collections import ChainMap
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from typing import TypeVar

from vime.runtime.checkpoints import store
from vime.runtime.checkpoints.lookahead import load_lookahead, save_lookahead
from vime.runtime.checkpoints.manifest import Manifest
from vime.runtime.data.order import rows_at
from vime.runtime.engines.pool import EnginePool
from vime.runtime.inputs import Inputs
from vime.runtime.journal import Journal
from vime.runtime.metrics import Metrics, mean_reward, read_metrics, timing
from vime.runtime.output import Output
from vime.runtime.rollout import Rollout, Task
from vime.runtime.sample import Group
from vime.runtime.supervisor.verdict import Verdict
from vime.runtime.trainers.group import TrainerGroup
from vime.spec.job_file import JobFile

log = logging.getLogger(__name__)


T = TypeVar("T")


class Run:
    def __init__(
        self,
        compiled: JobFile,
        inputs: Inputs,
        trainer: TrainerGroup,
        engines: EnginePool,
        journal: Journal,
        start: Manifest,
        stop: asyncio.Event,
    ) -> None:
        self.compiled, self.job, self.output = compiled, compiled.job, Output.of(compiled.job)
        self.inputs, self.trainer, self.engines, self.journal = inputs, trainer, engines, journal
        self.rollout = Rollout(self.job, inputs.tokenizer, engines, inputs.generate)
        self.num_steps, self.start, self.stop = inputs.num_steps, start, stop
        self.step = start.step  # the last one that is trained
        self.metrics = {name: math.nan if value is None else value for name, value in start.metrics.items()}
        saved = self.output.checkpoint(start.step)
        is_unchanged = start.step > 0 and Manifest.read(saved).settings == start.settings
        self._lookahead = load_lookahead(saved) if is_unchanged else None

    async def sample(self, step: int) -> list[Group]:
        self._sampled_at = time.monotonic()
        groups = await self._unless_stopped(self._generate(step))
        self._lookahead = None
        return groups

    async def _unless_stopped(self, generating: Awaitable[T]) -> T:
        """A stop does not wait for the engines: while they work, the last step's state is whole."""
        work, stopping = asyncio.ensure_future(generating), asyncio.ensure_future(self.stop.wait())
        try:
            await asyncio.wait([work, stopping], return_when=asyncio.FIRST_COMPLETED)
        finally:
            stopping.cancel()
            work.cancel()
        if self.stop.is_set():
            raise Verdict("stopped", await self._save_before_stopping())
        return work.result()

    @asynccontextmanager
    async def sampling_ahead(self, step: int, metrics: Metrics) -> AsyncIterator[None]:
        """With train.overlap, `step` is generated while the block trains. Only the wait after it is timed."""
        if not self.job.train.overlap or step > self.num_steps:
            yield
            return
        sampling = asyncio.ensure_future(self._generate(step))
        try:
            yield
            with timing(metrics, "rollout"):
                self._lookahead = await sampling
        finally:
            sampling.cancel()

    async def _generate(self, step: int) -> list[Group]:
        if self._lookahead:
            return self._lookahead
        data = self.inputs.data
        prompts = [data[row] for row in rows_at(self.job, len(data), self._manifest(step - 1).data_position)]
        return await self.rollout.sample(Task(f"step {step}", self.job.rollout, self.inputs.reward), prompts)

    async def hand_devices_to_trainer(self) -> None:
        if self.job.is_colocated:
            await self.engines.sleep()
            await self.trainer.call("keep_on_device", "everything")

    async def hand_weights_to_engines(self) -> None:
        if self.job.is_colocated:
            await self.trainer.call("keep_on_device", "weights")
            await self.engines.wake("weights")
        async with self.engines.updating():
            await self.trainer.call("send_weights")
        if self.job.is_colocated:
            await self.trainer.call("keep_on_device", "nothing")
            await self.engines.wake("kv_cache")

    async def finish_step(self, groups: list[Group]) -> None:
        """Evaluates the step if that is due, and writes its line."""
        metrics = self.metrics | {"step": self.step}
        if self._is_evaluated():
            with timing(metrics, "eval"):
                metrics |= await self.evaluate()
        if self.step:
            # A step that an earlier run began has only the times that its checkpoint kept.
            phases = sum(value for name, value in metrics.items() if name.endswith("_seconds"))
            metrics["step_seconds"] = round(time.monotonic() - self._sampled_at if groups else phases, 4)
            metrics["peak_memory_bytes"] = max(await self.trainer.call("peak_memory"))
        self.journal.record(metrics, groups)

    def is_step_unfinished(self) -> bool:
        """At a start: step 0 awaits its evaluation, or the last run died between a checkpoint and its line."""
        is_written = any(line["step"] == self.step for line in read_metrics(self.output.metrics))
        return not is_written and (self.step > 0 or self._is_evaluated())

    def _is_evaluated(self) -> bool:
        if (settings := self.job.eval) is None:
            return False
        return settings.at_start if self.step == 0 else self._is_due(settings.every)

    async def evaluate(self) -> Metrics:
        assert self.job.eval is not None
        scores = {}
        for name, (data, reward) in self.inputs.eval_sets.items():
            # The same seeds at every step, so that a change in the score is a change in the model.
            task, prompts = Task(f"eval {name}", self.job.eval, reward), [data[i] for i in range(len(data))]
            scores[f"eval/{name}"] = mean_reward(await self._unless_stopped(self.rollout.sample(task, prompts)))
        return scores

    def is_checkpoint_due(self) -> bool:
        return self.job.checkpoint is not False and self._is_due(self.job.checkpoint.every)

    def _is_due(self, every: int) -> bool:
        return self.step % every == 0 or self.step == self.num_steps

    async def save_checkpoint(self) -> None:
        assert self.job.checkpoint
        self.journal.require_ownership()
        folder = store.begin(self.output.checkpoint(self.step))
        by_rank = await self.trainer.call("save", folder / "trainer")
        if self._lookahead:
            save_lookahead(folder, self._lookahead)
        self._manifest(self.step).seal(folder, ChainMap(*by_rank))
        self.journal.require_ownership()
        store.commit_checkpoint(self.output, folder, self.step, self.job.checkpoint.keep)
        log.debug(f"saved {self.output.checkpoint(self.step)}")

    async def write_model(self) -> None:
        await self.hand_devices_to_trainer()
        self.journal.require_ownership()
        folder = store.begin(self.output.model)
        await self.trainer.call("write_model", folder)
        self.journal.require_ownership()
        store.commit_model(self.output, folder, self._manifest(self.step))

    async def _save_before_stopping(self) -> str:
        if not (self.job.checkpoint and self.step):
            return "nothing was saved"
        if not self.output.checkpoint(self.step).exists():
            await self.hand_devices_to_trainer()
            await self.save_checkpoint()
        return f"step {self.step} is saved, and starting the job again resumes there"

    def _manifest(self, step: int) -> Manifest:
        position = self.start.data_position + (step - self.start.step) * self.job.rollout.prompts_per_step
        return self.start.model_copy(update={"step": step, "data_position": position, "metrics": self.metrics})
