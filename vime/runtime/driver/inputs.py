"""Loads what a run needs besides weights: the tokenizer, the data and the hooks."""

from dataclasses import dataclass
from typing import Any, Self

from vime.runtime.algorithm.functions import load_functions
from vime.runtime.data.dataset import Dataset
from vime.runtime.data.prompt_source import PromptSource
from vime.runtime.data.sources import eval_sources
from vime.runtime.models.tokenizer import tokenizer_of
from vime.runtime.rewards import reward_hook
from vime.runtime.rollout import generate_hook
from vime.runtime.system.heartbeat import report_progress
from vime.runtime.system.hooks import Hook, add_python_path
from vime.spec.models import Job
from vime.spec.planning.paths import with_absolute_paths


@dataclass(frozen=True)
class Inputs:
    tokenizer: Any
    source: PromptSource
    generate: Hook
    reward: Hook
    eval_sets: dict[str, tuple[Dataset, Hook]]

    @classmethod
    def load(cls, job: Job) -> Self:
        report_progress("loading the hooks, the tokenizer and the data")
        job = with_absolute_paths(job)
        add_python_path(job.python_path)
        generate, reward = generate_hook(job), reward_hook(job.reward)
        load_functions(job)  # so that a mistake in one is found before the first rollout
        tokenizer = tokenizer_of(job.model)
        eval_sets = {  # first, since they are small
            name: (Dataset(source.data, tokenizer, source.section, source.reward), reward_hook(source.reward))
            for name, source in eval_sources(job).items()
        }
        return cls(tokenizer, PromptSource.load(job, tokenizer), generate, reward, eval_sets)

    async def aclose(self) -> None:
        """Ends the rewards' processes and connections."""
        for reward in [self.reward, *(reward for _, reward in self.eval_sets.values())]:
            await reward.close()
