"""Splits a step's scored groups into updates, and gives each token its advantage and its weight in the loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from vime.runtime.algorithm.advantages import Estimator, estimator_of, length_penalties
from vime.runtime.algorithm.losses import Loss
from vime.runtime.batching.sequence import (
    ScoredGroup,
    TrainSequence,
    count_generated,
    is_filtered,
    rewards_of,
    trajectories_of,
)
from vime.runtime.sample import Sample
from vime.spec.models import Job

# Zero-advantage samples add no gradient to a plain policy loss. One in this many is kept to estimate the entropy.
ZERO_ADVANTAGE_STRIDE = 8

Update = list[TrainSequence]  # the sequences of one optimizer step

# By algorithm.loss_average: from the trained tokens of an update's episodes, what each one's loss is divided by.
_AVERAGES: dict[str, Callable[[list[int], Job], list[int]]] = {
    "sample": lambda counts, job: [count * len(counts) for count in counts],
    "token": lambda counts, job: [sum(counts)] * len(counts),
    "constant": lambda counts, job: [job.rollout.max_response_tokens * len(counts)] * len(counts),
}


@dataclass(frozen=True)
class Algorithm:
    """The advantage estimator and the loss that a job's spec selects."""

    job: Job
    advantages: Estimator
    loss: Loss

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls(job, estimator_of(job), Loss.of(job))

    def plan(self, groups: list[ScoredGroup]) -> list[Update]:
        """A step's updates. An episode counts as one sample, however many sequences it has."""
        episodes = [episode for group in groups if not is_filtered(group) for episode in self._add_advantages(group)]
        size = self.job.train.samples_per_update
        updates = [self._with_weights(episodes[start : start + size]) for start in range(0, len(episodes), size)]
        # With no token to train on, an update would still decay the weights and apply the old momentum.
        updates = list(filter(total_weight, updates))
        return list(map(_without_zero_advantages, updates)) if self.loss.needs_advantage else updates

    def _add_advantages(self, group: ScoredGroup) -> ScoredGroup:
        """Gives each sequence its advantage. It does so in place, since rollouts/ saves the advantages too."""
        trajectories = trajectories_of([group])
        rewards = np.array(rewards_of(trajectories), np.float64) - length_penalties(self.job, trajectories)
        advantages = self.advantages(rewards, np.array(list(map(count_generated, trajectories)), np.float64))
        for trajectory, advantage in zip(trajectories, advantages.tolist(), strict=True):
            for sequence in trajectory:
                sequence.columns["advantages"] = advantage
                sequence.is_trained = not self._is_masked(sequence.sample) and bool(sequence.column("loss_mask").any())
        return group

    def _with_weights(self, episodes: list[list[TrainSequence]]) -> Update:
        """Gives each token its weight in the loss, by the loss mask and `algorithm.loss_average`."""
        episodes = [[_with(s, loss_mask=np.False_) if self._is_masked(s.sample) else s for s in e] for e in episodes]
        counts = [sum(int(np.count_nonzero(s.column("loss_mask"))) for s in episode) for episode in episodes]
        divisors = _AVERAGES[self.job.algorithm.loss_average](counts, self.job)
        return [
            _with(sequence, weights=sequence.columns["loss_mask"] / np.float32(max(divisor, 1)))
            for episode, divisor in zip(episodes, divisors, strict=True)
            for sequence in episode
            if len(sequence.response)
        ]

    def _is_masked(self, sample: Sample) -> bool:
        overlong = self.job.algorithm.overlong
        return sample.remove_sample or bool(overlong and overlong.mask and sample.status is Sample.Status.TRUNCATED)


def total_weight(sequences: list[TrainSequence]) -> float:
    return sum(float(sequence.column("weights").sum()) for sequence in sequences)


def _without_zero_advantages(update: Update) -> Update:
    """Drops most zero-advantage samples. The rest get their weight, so the entropy still covers the whole update."""
    trained = [sequence for sequence in update if sequence.columns["weights"].any()]
    zero = [sequence for sequence in trained if not sequence.columns["advantages"]]
    kept = zero[::ZERO_ADVANTAGE_STRIDE]
    scale = np.float32(total_weight(zero) / total_weight(kept) if kept else 1)
    reweighted = [_with(sequence, weights=sequence.columns["weights"] * scale) for sequence in kept]
    return [sequence for sequence in trained if sequence.columns["advantages"]] + reweighted


def _with(sequence: TrainSequence, **columns: object) -> TrainSequence:
    return replace(sequence, columns=sequence.columns | columns)
