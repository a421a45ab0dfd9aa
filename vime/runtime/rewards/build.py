"""Builds the scorers that a spec's rewards describe."""

import math
from typing import Any

from vime.runtime.rewards.base import Score, Scorer
from vime.runtime.rewards.combined import ByColumn, OnError, Sum
from vime.runtime.rewards.functions import FunctionScorer, verl_parameters, warning_if_slow
from vime.runtime.rewards.pool import close_shared_pool
from vime.runtime.rewards.processes import ProcessScorer
from vime.runtime.rewards.scorers import SCORERS
from vime.runtime.rewards.service import RewardService
from vime.runtime.sample import Sample
from vime.runtime.system.errors import JobError
from vime.runtime.system.hooks import Hook
from vime.spec.models.rewards import DEFAULT_PROCESSES, FROM_AGENT, CustomReward, Reward


class Scorers:
    """Builds and owns a job's scorers. Equal rewards share one, and so its processes or connections."""

    def __init__(self, worker_args: Any, max_failures: float = math.inf, calls_directly: bool = False) -> None:
        """`worker_args` is a function's `args` in a worker process. `on_error` gives up at `max_failures` in a row.

        With `calls_directly`, every function runs in this process.
        """
        self.worker_args, self.max_failures, self.calls_directly = worker_args, max_failures, calls_directly
        self._by_reward: dict[str, Scorer] = {}
        self._leaves: list[Scorer] = []

    def of(self, reward: Reward) -> Scorer:
        key = reward.model_dump_json() if isinstance(reward, CustomReward) else reward
        if key not in self._by_reward:
            self._by_reward[key] = self._build(reward)
        return self._by_reward[key]

    async def aclose(self) -> None:
        for scorer in self._leaves:
            await scorer.close()
        await close_shared_pool()

    def _build(self, reward: Reward) -> Scorer:
        if reward == FROM_AGENT:
            return _LeftToTheAgent()
        if not isinstance(reward, CustomReward):
            return FunctionScorer(Hook(f"the reward {reward}", SCORERS[reward].score, is_built_in=True))
        if reward.sum or reward.by:
            return (Sum if reward.sum else ByColumn)(reward, self.of)
        self._leaves.append(scorer := _service(reward) if reward.url else self._function(reward))
        return OnError(scorer, reward.on_error, self.max_failures) if isinstance(reward.on_error, float) else scorer

    def _function(self, reward: CustomReward) -> Scorer:
        hook = Hook.load("reward function", path := str(reward.function))
        if self.calls_directly:
            return FunctionScorer(hook)
        default = DEFAULT_PROCESSES if verl_parameters(hook) or reward.timeout else 0
        if size := default if reward.processes is None else reward.processes:
            return ProcessScorer(hook.name, path, size, reward.timeout, self.worker_args)
        return FunctionScorer(warning_if_slow(hook))


class _LeftToTheAgent(Scorer):
    name = "the reward agent"

    async def score(self, origin: str, args: Any, sample: Sample) -> Score:
        raise JobError(
            f"the agent has given no reward on {origin}, and `reward: agent` has no other way to score it; "
            "make the agent return one, or set another reward"
        )


def _service(reward: CustomReward) -> Scorer:
    service = RewardService(reward)
    return FunctionScorer(Hook(f"the reward at {service.name}", service.score, is_built_in=True, close=service.close))
