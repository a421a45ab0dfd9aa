"""Rewards: the built-in ones and a user's own, behind one signature."""

from typing import Any

from vime.runtime.hooks import Hook
from vime.runtime.rewards import text
from vime.runtime.sample import Sample
from vime.spec.models.inputs import CustomReward, Reward

_RULES = {"last_number": text.last_number, "exact": text.exact}


def reward_hook(reward: Reward) -> Hook:
    """A function of (args, sample)."""
    if isinstance(reward, CustomReward):
        return Hook.load("reward function", str(reward.function))

    def score(args: Any, sample: Sample) -> float:
        return _RULES[reward](sample.response, sample.label)

    return Hook(f"the reward {reward}", score)
