"""One prompt and one response to it. The fields are those that slime's hooks expect."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

Messages = list[dict[str, Any]]


@dataclass
class Sample:
    class Status(Enum):
        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"
        FAILED = "failed"

    index: int = 0  # among the step's samples
    group_index: int = 0  # the prompt, among the step's
    group_id: int | None = None  # shared by the samples that one hook call returns
    prompt: str = ""  # after the chat template
    label: Any = None
    tokens: list[int] = field(default_factory=list)  # the prompt's, then the response's
    response: str = ""
    response_length: int = 0
    loss_mask: list[int] | None = None  # 0 for response tokens that the model did not write
    rollout_log_probs: list[float] | None = None
    reward: float | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    remove_sample: bool = False  # scored and compared with its group, but not trained on
    status: Status = Status.PENDING
    messages: Messages = field(default_factory=list)  # the prompt before the chat template
    session_id: str | None = None  # the episode that it belongs to
    row: dict[str, Any] = field(default_factory=dict)  # with all its columns
    source: str = ""  # the name of its data source or evaluation set
    reward_parts: dict[str, float] = field(default_factory=dict)  # named numbers, which become metrics
    reward_error: str | None = None  # why it scored its reward's `on_error`
    conversation: Messages = field(default_factory=list)  # with tools or an agent: its messages, replies included
    branch_cause: str | None = None  # for an episode's further branches, which share the first one's reward
    counts: dict[str, int] = field(default_factory=dict)  # of its whole episode, such as turns and tool calls

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - self.response_length


# What one call of the generate hook returned, and all calls for one prompt.
Episode = list[Sample]
Group = list[Episode]


def samples_of(group: Group) -> list[Sample]:
    return [sample for episode in group for sample in episode]
