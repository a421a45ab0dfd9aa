"""Writes checkpoints in the background, and the final model. Each appears whole or not at all."""

import asyncio
import logging
from collections import ChainMap
from concurrent.futures import Future, ThreadPoolExecutor

from vime.runtime.batching.sequence import ScoredGroup
from vime.runtime.driver.best import BestWatch
from vime.runtime.driver.step import Step
from vime.runtime.driver.trainers import TrainerGroup
from vime.runtime.output.checkpoints import store
from vime.runtime.output.checkpoints.lookahead import save_lookahead
from vime.runtime.output.checkpoints.manifest import Manifest
from vime.runtime.output.journal import Journal
from vime.runtime.rollout.scheduler import Scheduler
from vime.runtime.system.heartbeat import report_background_work_done, waiting_for
from vime.spec.models import Job

log = logging.getLogger(__name__)


class Saver:
    """Saves checkpoints. Before and after each long write, it checks that no later start has taken the output over."""

    def __init__(
        self, job: Job, start: Manifest, trainer: TrainerGroup, scheduler: Scheduler, journal: Journal
    ) -> None:
        self.job, self.start, self.trainer, self.scheduler = job, start, trainer, scheduler
        self.journal, self.output = journal, journal.output
        # A thread with an event loop of its own, so that a hook that blocks or hangs cannot hold a checkpoint up.
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._last_begun = start.step
        metric = job.checkpoint and job.checkpoint.best
        self._best = BestWatch(job, metric, start, self.output) if metric else None

    def is_due(self, step: Step) -> bool:
        return self.job.checkpoint is not False and step.is_due(self.job.checkpoint.every)

    def begin(self, step: Step, is_extra: bool = False) -> None:
        """Starts the checkpoint of the last trained step. Call `wait` before the trainer does anything else."""
        self._last_begun = step.number
        manifest = self._manifest(step).model_copy(update={"is_extra": is_extra})
        self._writing = self._thread.submit(asyncio.run, self._write(manifest, self.scheduler.lookahead))

    def keep_if_best(self, step: Step) -> None:
        """Starts a checkpoint that is not due, if the step has the highest `checkpoint.best` so far."""
        if self._best and self._best.is_new_high(step) and self._last_begun != step.number:
            self.begin(step, is_extra=True)

    def prune(self) -> None:
        """Prunes the checkpoints once more at the end, since the last step's score may have beaten an older best."""
        if self.job.checkpoint and self._best:
            self.journal.require_ownership()
            store.prune(self.output, self.job.checkpoint)

    async def wait(self, step: Step) -> None:
        """Waits for the checkpoint that is being written, if any, on `step`'s clock. Raises if the write failed."""
        if self._writing:
            with step.timing("save"):
                await asyncio.wait([written := asyncio.wrap_future(self._writing)])  # cancelling this leaves it running
            self._writing = None
            written.result()

    async def wait_after_failure(self, step: Step) -> None:
        """Lets a failing job complete its checkpoint. It never raises, so the first failure is the one reported."""
        try:
            await self.wait(step)
        except Exception as error:
            log.warning(f"the last checkpoint was not saved: {error}")

    async def save_at_stop(self, step: Step) -> str:
        """Saves `step` unless it is saved already, and returns what to tell the user."""
        if not (self.job.checkpoint and step.number):
            return "nothing was saved"
        await self.wait(step)
        if not self.output.checkpoint(step.number).exists():
            self.begin(step)
            await self.wait(step)
        redrawn = self.job.train.overlap and not step.is_last and not self.scheduler.lookahead
        remark = ", with the next step's samples drawn anew" if redrawn else ""
        return f"step {step.number} is saved, and starting the job again resumes there{remark}"

    async def save_everything(self, step: Step) -> str:
        """Saves a checkpoint and the model for a job that cannot go on. Returns what to tell the user."""
        saved = await self.save_at_stop(step)
        if not step.number:
            return saved
        await self.write_model(step)
        model = f"The model of step {step.number} is in {self.output.model}"
        if self.job.checkpoint:
            return f"{saved}. {model}"
        return f"{model}. Without checkpoints the job cannot resume, but a new one can start from that as model.path"

    async def write_model(self, step: Step) -> None:
        self.journal.require_ownership()
        folder = store.begin(self.output.model)
        await self.trainer.write_model(folder)
        self.journal.require_ownership()
        store.commit_model(self.output, folder, self._manifest(step))

    async def _write(self, manifest: Manifest, lookahead: list[ScoredGroup]) -> None:
        assert self.job.checkpoint
        self.journal.require_ownership()
        folder = store.begin(self.output.checkpoint(manifest.step))
        with waiting_for("saving a checkpoint"):
            checksums = await self.trainer.save(folder)
        if lookahead:
            save_lookahead(folder, lookahead, self.job.secrets)
        manifest.seal(folder, ChainMap(*checksums))
        self.journal.require_ownership()
        store.commit_checkpoint(self.output, folder, manifest.step, self.job.checkpoint)
        log.debug(f"saved {self.output.checkpoint(manifest.step)}")
        report_background_work_done()

    def _manifest(self, step: Step) -> Manifest:
        """A step's manifest. Its position counts only rows that were trained on, so a resume draws the rest again."""
        state = {"step": step.number, "data_position": self.scheduler.buffer.position, "metrics": dict(step.metrics)}
        best = {"best_basis": self._best.basis, "best_since": self._best.since} if self._best else {}
        return self.start.model_copy(update=state | best)
