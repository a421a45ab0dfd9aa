"""Saves every sample in rollouts/, in the background. A failure here never ends the job."""

import asyncio
import logging
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property

from vime.runtime.batching.sequence import ScoredGroup
from vime.runtime.driver.step import Step
from vime.runtime.models.config import trainable_model
from vime.runtime.output.journal import Journal
from vime.runtime.output.rollouts import write_rollouts
from vime.runtime.system.errors import JobError
from vime.spec.models import Job
from vime.spec.planning.memory import checkpoint_bytes, gib
from vime.spec.planning.memory.trainer import count_trained

log = logging.getLogger(__name__)


class Archive:
    def __init__(self, job: Job, journal: Journal) -> None:
        self.job, self.journal, self.output = job, journal, journal.output
        self._thread = ThreadPoolExecutor(1, "rollouts")
        self._last_write: Future[None] | None = None
        self._is_paused = False

    @contextmanager
    def saving(self, step: Step) -> Iterator[None]:
        """Saves the step's samples after the block, whose training gives them advantages, even if that fails."""
        try:
            yield
        finally:
            if self.job.save_rollouts and step.is_due(self.job.save_rollouts.every):
                self._last_write = self._thread.submit(self._write, step.number, step.groups)

    def save_evaluation(self, name: str, step: int, groups: list[ScoredGroup]) -> None:
        if self.job.save_rollouts:
            self._last_write = self._thread.submit(self._write, step, groups, name)

    async def wait(self, step: Step) -> None:
        """Waits for the earlier steps' files, so that slow storage cannot fill the memory with their samples."""
        if self._last_write:
            with step.timing("save_rollouts"):
                if not self._last_write.done():
                    await asyncio.wait([asyncio.wrap_future(self._last_write)])

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, step: int, groups: list[ScoredGroup], eval_set: str | None = None) -> None:
        path = self.output.rollouts_of(step, eval_set)
        try:
            self.journal.require_ownership()
            path.parent.mkdir(exist_ok=True)
            disk = shutil.disk_usage(path.parent)
            if disk.total and disk.free < 2 * self._checkpoint_bytes:  # some network file systems give no size
                raise JobError(f"the disk has {gib(disk.free)} free, which is kept for two checkpoints")
            write_rollouts(path, step, groups, is_evaluation=eval_set is not None, secrets=self.job.secrets)
        except Exception as error:
            if not self._is_paused:
                log.warning(f"samples are not saved from {path} on, until this is fixed: {error}")
            self._is_paused = True
        else:
            if self._is_paused:
                log.info(f"samples are saved again, from {path} on")
            self._is_paused = False

    @cached_property
    def _checkpoint_bytes(self) -> int:
        if not self.job.trains:
            return 0
        return checkpoint_bytes(self.job, count_trained(self.job, trainable_model(self.job).shape))
