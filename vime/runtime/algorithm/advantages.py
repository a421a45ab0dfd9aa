"""Turns one group's rewards into advantages. To add an estimator, write a function and name it in `_BUILT_IN`."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from vime.runtime.algorithm.functions import ADVANTAGE, AlgorithmFunction
from vime.runtime.batching.sequence import Trajectory, count_generated
from vime.runtime.system.errors import JobError
from vime.spec.models import Job

STD_EPSILON = 1e-6

PerSample = NDArray[np.float64]
Estimator = Callable[[PerSample, PerSample], PerSample]  # from a group's rewards and response lengths


def centered(rewards: PerSample, lengths: PerSample) -> PerSample:
    """Dr. GRPO's advantage. Equal rewards give exactly 0, although their mean can be off by a rounding error."""
    return rewards - rewards.mean() if np.ptp(rewards) else np.zeros_like(rewards)


def normalized(rewards: PerSample, lengths: PerSample) -> PerSample:
    """GRPO's advantage: the centered reward over the group's standard deviation."""
    deviation = rewards.std(ddof=1) if len(rewards) > 1 else 0.0
    return centered(rewards, lengths) / (deviation + STD_EPSILON)


def leave_one_out(rewards: PerSample, lengths: PerSample) -> PerSample:
    """RLOO's advantage: the reward less the mean of the other samples' rewards."""
    return centered(rewards, lengths) * len(rewards) / max(len(rewards) - 1, 1)


_BUILT_IN: dict[str, Estimator] = {"normalized": normalized, "centered": centered, "leave_one_out": leave_one_out}


def estimator_of(job: Job) -> Estimator:
    if isinstance(advantage := job.algorithm.advantage, str):
        return _BUILT_IN[advantage]
    return partial(_call_custom, AlgorithmFunction.load(ADVANTAGE, advantage.function))


def _call_custom(function: AlgorithmFunction, rewards: PerSample, lengths: PerSample) -> PerSample:
    group = f"the rewards {rewards.tolist()!s:.200}"
    result = function.hook.call_plain(group, **function.arguments({"rewards": rewards, "lengths": lengths}))
    problem = f"{function.hook.name} gave {result!r:.200} for {group}"
    try:
        advantages = np.array(result, np.float64)
    except (TypeError, ValueError):
        advantages = np.empty(0)
    if advantages.shape != rewards.shape:
        raise JobError(f"{problem}; return one number for each of the {len(rewards)} samples")
    if not np.isfinite(advantages).all():
        raise JobError(f"{problem}; return finite numbers, also when all rewards are equal")
    return advantages


def length_penalties(job: Job, trajectories: list[Trajectory]) -> PerSample:
    """DAPO's soft overlong punishment, which grows from 0 to `penalty` over the last tokens before the limit.

    In a conversation that limit is for one reply, so its longest reply counts.
    """
    if not (overlong := job.algorithm.overlong):
        return np.zeros(len(trajectories))
    lengths = np.array([each[0].sample.counts.get("longest_reply") or count_generated(each) for each in trajectories])
    excess = lengths - (job.rollout.max_response_tokens - overlong.buffer_tokens)
    penalties: PerSample = overlong.penalty * np.clip(excess / overlong.buffer_tokens, 0, 1)
    return penalties
