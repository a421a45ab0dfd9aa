"""A run in progress: the verbs that the loop is written in."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from vime.runtime.checkpoints import store
from vime.runtime.checkpoints.lookahead import load_lookahead, save_lookahead
from vime.runtime.checkpoints.manifest import Manifest
from vime.runtime.data.order import rows_at
from vime.runtime.engines.pool import EnginePool
from vime.runtime.inputs import Inputs
from vime.runtime.journal import Journal
from vime.runtime.metrics import Metrics, mean_reward, timing
from vime.runtime.output import Output
from vime.runtime.rollout import Rollout, Task
from vime.runtime.sample import Group
from vime.runtime.supervisor.verdict import Verdict
from vime.runtime.trainers.group import TrainerGroup
from vime.spec.job_file import JobFile

log = logging.getLogger(__name__)


@dataclass
class _Unfinished:
    """A checkpoint that waits for its step's metrics, so that no resume starts after a step without any."""

    folder: Path
    sealing: asyncio.Future[None]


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
        self.step = start.step  # the last one that is finished
        self._checkpoint: _Unfinished | None = None
        saved = self.output.checkpoint(start.step)
        is_unchanged = start.step > 0 and Manifest.read(saved).settings == start.settings
        self._lookahead = load_lookahead(saved) if is_unchanged else None

    async def sample(self, step: int) -> list[Group]:
        """A stop does not wait for a rollout: until the next update, the last step's state is whole."""
        sampling = asyncio.ensure_future(self._generate(step))
        stopping = asyncio.ensure_future(self.stop.wait())
        try:
            await asyncio.wait([sampling, stopping], return_when=asyncio.FIRST_COMPLETED)
        finally:
            stopping.cancel()
            sampling.cancel()
        if self.stop.is_set():
            raise Verdict("stopped", await self._save_before_stopping())
        self._lookahead = None
        return sampling.result()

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

    def is_evaluated(self, step: int) -> bool:
        if (settings := self.job.eval) is None:
            return False
        return settings.at_start if step == 0 else step % settings.every == 0 or step == self.num_steps

    async def evaluate(self) -> Metrics:
        assert self.job.eval is not None
        scores = {}
        for name, (data, reward) in self.inputs.eval_sets.items():
            # The same seeds at every step, so that a change in the score is a change in the model.
            task = Task(f"eval {name}", self.job.eval, reward)
            scores[f"eval/{name}"] = mean_reward(
                await self.rollout.sample(task, [data[i] for i in range(len(data))])
            )
        return scores

    def is_saved(self, step: int) -> bool:
        settings = self.job.checkpoint
        return settings is not False and (step % settings.every == 0 or step == self.num_steps)

    async def begin_checkpoint(self, step: int) -> None:
        self.journal.require_ownership()
        folder = store.begin(self.output.checkpoint(step))
        await self.trainer.call("save", folder / "trainer")
        if self._lookahead:
            save_lookahead(folder, self._lookahead)
        sealing = asyncio.ensure_future(asyncio.to_thread(self._manifest(step).seal, folder))
        self._checkpoint = _Unfinished(folder, sealing)

    async def finish_step(self, metrics: Metrics, groups: list[Group]) -> None:
        self.journal.record(
            metrics | {"peak_memory_bytes": max(await self.trainer.call("peak_memory"))}, groups
        )
        self.step = metrics["step"]
        await self._commit_checkpoint()

    async def write_model(self) -> None:
        await self.hand_devices_to_trainer()
        folder = store.begin(self.output.model)
        await self.trainer.call("write_model", folder)
        self.journal.require_ownership()
        store.commit_model(self.output, folder, self._manifest(self.step))

    async def _commit_checkpoint(self) -> None:
        if self._checkpoint and self.job.checkpoint:
            await self._checkpoint.sealing
            self.journal.require_ownership()
            store.commit_checkpoint(self.output, self._checkpoint.folder, self.step, self.job.checkpoint.keep)
            log.debug(f"saved {self.output.checkpoint(self.step)}")
            self._checkpoint = None

    async def _save_before_stopping(self) -> str:
        if not (self.job.checkpoint and self.step):
            return "nothing was saved"
        if not self.output.checkpoint(self.step).exists():
            await self.hand_devices_to_trainer()
            await self.begin_checkpoint(self.step)
            await self._commit_checkpoint()
        return f"step {self.step} is saved, and starting the job again resumes there"

    def _manifest(self, step: int) -> Manifest:
        position = self.start.data_position + (step - self.start.step) * self.job.rollout.prompts_per_step
        return self.start.model_copy(update={"step": step, "data_position": position})
