"""Trains step after step, and knows which step the trainer's weights are from."""

import time
from collections.abc import Iterator

from vime.runtime.algorithm.schedule import learning_rate
from vime.runtime.algorithm.step import train_step
from vime.runtime.driver.agreement import GapWatch
from vime.runtime.driver.guards import PenaltyLimitWatch, UntrainedStepsWatch
from vime.runtime.driver.step import Step
from vime.runtime.driver.trainers import TrainerGroup
from vime.runtime.output.metrics import Metrics
from vime.runtime.rollout.metrics import rollout_metrics
from vime.runtime.system.heartbeat import waiting_for
from vime.spec.job_file import JobFile


class Learner:
    def __init__(self, compiled: JobFile, trainer: TrainerGroup, start: Step, earlier: list[Metrics]) -> None:
        self.compiled, self.trainer = compiled, trainer
        self.trained = start  # the last step that the weights include
        self._watches = UntrainedStepsWatch(start.num_steps, earlier), GapWatch(compiled.job)
        self._penalty_watch = PenaltyLimitWatch(compiled.job)

    def steps_to_do(self) -> Iterator[Step]:
        """Yields the remaining steps. Each one's clock starts where the last one's stopped, so their times add up."""
        while not (last := self.trained).is_last:
            yield Step(last.number + 1, last.num_steps, started_at=last.ended_at or time.monotonic())

    async def train(self, step: Step) -> None:
        lr = learning_rate(self.compiled.job.train.optimizer, step.number, step.num_steps)
        step.metrics |= rollout_metrics(self.compiled.job, step.groups, version=step.number - 1)
        self._penalty_watch.record(step.groups)
        with waiting_for(f"the training of step {step.number}"):
            step.metrics |= await train_step(self.trainer, self.compiled, step.groups, lr)
        step.metrics["peak_memory_bytes"] = await self.trainer.peak_memory()
        for watch in self._watches:
            watch.record(step.metrics)
        self.trained = step
