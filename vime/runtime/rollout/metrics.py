"""The metrics that scored groups give. They include the groups that dynamic sampling has filtered."""

import math
from collections import defaultdict
from statistics import fmean

from vime.runtime.algorithm.advantages import length_penalties
from vime.runtime.batching.sequence import (
    ScoredGroup,
    TrainSequence,
    Trajectory,
    count_generated,
    is_filtered,
    sequences_of,
    trajectories_of,
)
from vime.runtime.output.metrics import SOLVED, Metrics
from vime.runtime.sample import Sample
from vime.spec.models import Job
from vime.spec.models.inputs import EvalSet


def rollout_metrics(job: Job, groups: list[ScoredGroup], version: int) -> Metrics:
    """A step's metrics from its samples. `version` is that of the weights that are about to be trained on them."""
    trajectories = trajectories_of(groups)
    return {
        "reward": _mean_reward(groups),
        "flat_groups": fmean(len({s.sample.reward for s in sequences_of([group])}) == 1 for group in groups),
        "response_tokens": fmean(map(count_generated, trajectories)),
        "truncated": _truncated_share(trajectories),
        "staleness": version - min(sequence.version for sequence in sequences_of(groups)),
        **_reward_details(job, trajectories),
        **_of_episodes(job, groups),
        **_by_source(job, groups),
        **_of_algorithm(job, groups),
    }


def evaluation_metrics(job: Job, name: str, settings: EvalSet, groups: list[ScoredGroup]) -> Metrics:
    trajectories = trajectories_of(groups)
    solved = [sum(_episode_reward(episode) >= SOLVED for episode in group) for group in groups]
    size = settings.samples_per_prompt
    details = {
        "rows": len(groups),
        "truncated": _truncated_share(trajectories),
        **{f"pass@{k}": fmean(pass_at(k, size, count) for count in solved) for k in settings.pass_sizes},
        **_reward_details(job, trajectories),
        **_of_episodes(job, groups),
    }
    return {f"eval/{name}": _mean_reward(groups)} | {f"eval/{name}/{key}": value for key, value in details.items()}


def pass_at(k: int, num_samples: int, num_correct: int) -> float:
    """The unbiased estimate of pass@k: the chance that k of the samples include a correct one."""
    return 1 - math.comb(num_samples - num_correct, k) / math.comb(num_samples, k)


def _episode_reward(episode: list[TrainSequence]) -> float:
    return fmean(sequence.sample.reward or 0.0 for sequence in episode)


def _mean_reward(groups: list[ScoredGroup]) -> float:
    """The mean reward over episodes. Each counts once, however many samples it has."""
    return fmean(_episode_reward(episode) for group in groups for episode in group)


def _truncated_share(trajectories: list[Trajectory]) -> float:
    return fmean(trajectory[0].sample.status is Sample.Status.TRUNCATED for trajectory in trajectories)


def _reward_details(job: Job, trajectories: list[Trajectory]) -> Metrics:
    """Each named part's mean over the samples that have it, and the failures that `on_error` has scored."""
    parts, samples = defaultdict(list), [trajectory[0].sample for trajectory in trajectories]
    for sample in samples:
        for name, value in sample.reward_parts.items():
            parts[name].append(value)
    metrics: Metrics = {f"reward/{name}": fmean(parts[name]) for name in sorted(parts)}
    if any(each and isinstance(each.on_error, float) for each in [*job.custom_rewards.values(), job.rollout.agent]):
        metrics["reward_failures"] = sum(sample.reward_error is not None for sample in samples)
    return metrics


def _of_episodes(job: Job, groups: list[ScoredGroup]) -> Metrics:
    """An episode's mean number of turns, branches, tool calls and failed tool calls, where the job has those."""
    counts = [episode[0].sample.counts for group in groups for episode in group]
    names = ("turns", "branches", "tool_calls", "tool_errors") if job.rollout.is_multi_turn else ()
    return {name: fmean(each[name] for each in counts) for name in names if all(name in each for each in counts)}


def _by_source(job: Job, groups: list[ScoredGroup]) -> Metrics:
    metrics: Metrics = {}
    for name in job.data.mixed:
        own = [group for group in groups if group[0][0].sample.source == name]
        metrics[f"source/{name}/share"] = len(own) / len(groups)
        metrics |= {f"source/{name}/reward": _mean_reward(own)} if own else {}
    return metrics


def _of_algorithm(job: Job, groups: list[ScoredGroup]) -> Metrics:
    """The metrics of dynamic sampling and of the length penalty, if the job has them."""
    metrics: Metrics = {}
    if job.algorithm.dynamic_sampling:
        metrics["filtered_groups"] = fmean(map(is_filtered, groups))
    if job.algorithm.overlong:
        metrics["length_penalty"] = float(length_penalties(job, trajectories_of(groups)).mean())
    return metrics
