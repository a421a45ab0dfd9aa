"""Scores the evaluation sets. The loop sends no weights meanwhile, so an evaluation sees one version of them."""

import asyncio
from dataclasses import dataclass

from vime.runtime.driver.archive import Archive
from vime.runtime.driver.inputs import Inputs
from vime.runtime.driver.step import Step
from vime.runtime.output.metrics import Metrics
from vime.runtime.rollout.metrics import evaluation_metrics
from vime.runtime.rollout.scheduler import Scheduler
from vime.runtime.rollout.session import Task
from vime.runtime.system.errors import JobError
from vime.spec.models.inputs import EvalSet


@dataclass(frozen=True)
class Evaluator:
    inputs: Inputs
    scheduler: Scheduler
    archive: Archive

    def is_due(self, step: Step) -> bool:
        if (settings := self.inputs.job.eval) is None:
            return False
        return step.is_due(settings.every) if step.number or step.is_last else settings.at_start

    async def evaluate(self, step: Step) -> None:
        """Runs all sets at once, so that the engines do not idle through each one's longest responses."""
        assert self.inputs.job.eval
        with step.timing("eval"):
            scoring = (self._score(step.number, *each) for each in self.inputs.job.eval.sets.items())
            for metrics in await asyncio.gather(*scoring):
                step.metrics |= metrics

    async def _score(self, step: int, name: str, settings: EvalSet) -> Metrics:
        data = self.inputs.eval_sets[name]
        # The same seeds at every step, so that a change in the score is a change in the model.
        groups = await self.scheduler.generate(Task(f"eval {name}", settings), (data[row] for row in range(len(data))))
        self.archive.save_evaluation(name, step, groups)
        errors = [sequence.sample.reward_error for group in groups for episode in group for sequence in episode]
        if all(errors) and not self.inputs.job.trains:
            raise JobError(f"the reward has failed on every sample of {name}, so there is no score. First, {errors[0]}")
        return evaluation_metrics(self.inputs.job, name, settings, groups)
