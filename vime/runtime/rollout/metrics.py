"""The metrics that scored groups give. They include the groups that dynamic sampling has filtered."""

from statistics import fmean

import numpy as np

from vime.runtime.algorithm.advantages import length_penalties
from vime.runtime.batching.sequence import ScoredGroup, is_filtered, sequences_of
from vime.runtime.output.metrics import Metrics
from vime.runtime.sample import Sample
from vime.spec.models import Job


def mean_reward(groups: list[ScoredGroup]) -> float:
    """An episode counts once, however many samples it has."""
    return fmean(fmean(s.sample.reward or 0.0 for s in episode) for group in groups for episode in group)


def rollout_metrics(groups: list[ScoredGroup], version: int) -> Metrics:
    """`version` is that of the weights that are about to be trained on these groups."""
    sequences = sequences_of(groups)
    return {
        "reward": mean_reward(groups),
        "flat_groups": fmean(len({s.sample.reward for s in sequences_of([group])}) == 1 for group in groups),
        "response_tokens": fmean(sequence.num_generated_tokens for sequence in sequences),
        "truncated": fmean(sequence.sample.status is Sample.Status.TRUNCATED for sequence in sequences),
        "staleness": version - min(sequence.version for sequence in sequences),
    }


def algorithm_metrics(job: Job, groups: list[ScoredGroup]) -> Metrics:
    """Those of dynamic sampling and of the length penalty, if the job has them."""
    metrics: Metrics = {}
    if job.algorithm.dynamic_sampling:
        metrics["filtered_groups"] = fmean(map(is_filtered, groups))
    if job.algorithm.overlong:
        lengths = np.array([sequence.num_generated_tokens for sequence in sequences_of(groups)], np.float64)
        metrics["length_penalty"] = float(length_penalties(job, lengths).mean())
    return metrics
