"""Scores the evaluation sets. The loop sends no weights meanwhile, so an evaluation sees one version of them."""

import asyncio
from dataclasses import dataclass

from vime.runtime.driver.inputs import Inputs
from vime.runtime.driver.step import Step
from vime.runtime.rollout.metrics import mean_reward
from vime.runtime.rollout.scheduler import Scheduler
from vime.runtime.rollout.session import Task
from vime.spec.models.inputs import Eval


@dataclass(frozen=True)
class Evaluator:
    settings: Eval | None
    inputs: Inputs
    scheduler: Scheduler

    def is_due(self, step: Step) -> bool:
        if self.settings is None:
            return False
        return step.is_due(self.settings.every) if step.number else self.settings.at_start

    async def evaluate(self, step: Step) -> None:
        """Runs all sets at once, so that the engines do not idle through each one's longest responses."""
        with step.timing("eval"):
            step.metrics |= await asyncio.gather(*map(self._score, self.inputs.eval_sets))

    async def _score(self, name: str) -> tuple[str, float]:
        assert self.settings is not None
        data, reward = self.inputs.eval_sets[name]
        # The same seeds at every step, so that a change in the score is a change in the model.
        task, prompts = Task(f"eval {name}", self.settings, reward), (data[row] for row in range(len(data)))
        return f"eval/{name}", mean_reward(await self.scheduler.generate(task, prompts))
