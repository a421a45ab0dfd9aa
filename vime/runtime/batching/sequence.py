"""The arrays that go from the rollout to a trainer, and what comes back. No torch here: the driver has no device."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vime.runtime.sample import Group, Sample

Tokens = NDArray[np.integer]
Floats = NDArray[np.float32]


@dataclass(eq=False)
class TrainSequence:
    """A scored sample as arrays, with named per-token columns. algorithm/columns.py lists the columns."""

    prompt: Tokens
    response: Tokens
    columns: dict[str, Any] = field(default_factory=dict)  # a value for each response token, or one for all of them
    sample: Sample = field(default_factory=Sample)  # its reward and status, without the per-token lists
    version: int = 0  # the step whose weights generated its episode's oldest token
    is_filtered: bool = False  # dynamic sampling has left its group out of training
    context: dict[str, str] = field(default_factory=dict)  # its origin, row, messages and metadata, for rollouts/
    is_trained: bool = False  # it has been in an update, with a token in the loss

    def __len__(self) -> int:
        return len(self.prompt) + len(self.response)

    def column(self, name: str) -> NDArray[Any]:
        """A value for each response token. Read-only."""
        return np.broadcast_to(self.columns[name], len(self.response))

    @property
    def num_generated_tokens(self) -> int:
        """Counts the model's own tokens. Inserted text, such as a tool's reply, is masked and has log-probability 0."""
        has_log_prob = self.columns.get("rollout_log_probs", 0) != 0
        return int(np.count_nonzero(self.column("loss_mask") | has_log_prob))


# All episodes for one prompt, each with the sequences that it produced.
ScoredGroup = list[list[TrainSequence]]
# The sequences that share one reward and one advantage: a sample, or all branches of a conversation.
Trajectory = list[TrainSequence]
# What a device holds at once. Per-token results follow its responses, end to end.
MicroBatch = list[TrainSequence]
# Each data-parallel replica's micro-batches.
BatchesByReplica = list[list[MicroBatch]]


def sequences_of(groups: Iterable[ScoredGroup]) -> list[TrainSequence]:
    return [sequence for group in groups for episode in group for sequence in episode]


def trajectories_of(groups: Iterable[ScoredGroup]) -> list[Trajectory]:
    trajectories: list[Trajectory] = []
    for sequence in sequences_of(groups):
        if sequence.sample.branch_cause is None:
            trajectories.append([])
        trajectories[-1].append(sequence)
    return trajectories


def rewards_of(trajectories: list[Trajectory]) -> list[float]:
    return [trajectory[0].sample.reward or 0.0 for trajectory in trajectories]


def count_generated(trajectory: Trajectory) -> int:
    return sum(sequence.num_generated_tokens for sequence in trajectory)


def samples_of_episodes(group: ScoredGroup) -> Group:
    """A group's samples, without a conversation's further branches, which repeat the first one's reply and reward."""
    return [[each.sample for each in episode if each.sample.branch_cause is None] for episode in group]


def is_filtered(group: ScoredGroup) -> bool:
    return group[0][0].is_filtered


@dataclass
class UpdateResult:
    """One rank's part of an update. Summed over all ranks, `terms` and `log_probs` count each token exactly once."""

    grad_norm: float  # before clipping; the same on every rank
    terms: dict[str, float] = field(default_factory=dict)  # the loss and its metrics
    log_probs: list[Floats] = field(default_factory=list)  # as `Trainer.log_probs` gives them


def sum_terms(parts: Iterable[dict[str, float]]) -> dict[str, float]:
    total: dict[str, float] = {}
    for part in parts:
        for name, value in part.items():
            total[name] = total.get(name, 0.0) + value
    return total
