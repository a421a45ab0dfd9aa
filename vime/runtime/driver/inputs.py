"""Loads what a run needs besides weights: the tokenizer, the data and the hooks."""

from dataclasses import dataclass
from typing import Any, Self

from vime.runtime.algorithm.functions import load_functions
from vime.runtime.data.dataset import Dataset
from vime.runtime.data.prompt_source import PromptSource
from vime.runtime.engines.pool import EnginePool
from vime.runtime.models.tokenizer import tokenizer_of
from vime.runtime.rewards.build import Scorers
from vime.runtime.rollout import generate_hook
from vime.runtime.rollout.episodes import EpisodeRunner
from vime.runtime.rollout.hook_args import ArgsWithoutEngines
from vime.runtime.system.heartbeat import report_progress
from vime.runtime.system.hooks import Hook, add_python_path
from vime.spec.models import Job
from vime.spec.planning.layout import samples_per_step
from vime.spec.planning.paths import with_absolute_paths


@dataclass(frozen=True)
class Inputs:
    job: Job
    tokenizer: Any
    source: PromptSource
    generate: Hook
    scorers: Scorers
    eval_sets: dict[str, Dataset]

    @classmethod
    def load(cls, job: Job) -> Self:
        report_progress("loading the hooks, the tokenizer and the data")
        job = with_absolute_paths(job)
        add_python_path(job.python_path)
        generate, scorers = generate_hook(job), Scorers(ArgsWithoutEngines(job), max_failures=samples_per_step(job))
        # These imports come first, so that a mistake in a function is found at once.
        for rows in job.all_rows.values():
            scorers.of(rows.reward)
        load_functions(job)
        tokenizer = tokenizer_of(job.model)
        sets = job.eval.sets if job.eval else {}  # before the training data, since they are small
        eval_sets = {name: Dataset(job, f"eval.data.{name}", rows, tokenizer) for name, rows in sets.items()}
        return cls(job, tokenizer, PromptSource.load(job, tokenizer), generate, scorers, eval_sets)

    def episodes_on(self, engines: EnginePool) -> EpisodeRunner:
        return EpisodeRunner(self.job, self.tokenizer, engines, self.generate, self.scorers)

    async def aclose(self) -> None:
        """Ends the processes and connections of the agent and the rewards."""
        await self.generate.close()
        await self.scorers.aclose()
