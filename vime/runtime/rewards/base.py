"""The interface of a reward: a Scorer gives a sample a Score."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from vime.runtime.sample import Sample
from vime.runtime.system.errors import JobError


@dataclass(frozen=True)
class Score:
    reward: float
    parts: dict[str, float] = field(default_factory=dict)
    error: str | None = None  # a failure that `on_error` has scored

    @classmethod
    def of(cls, name: str, origin: str, result: Any) -> Self:
        """Checks what the function `name` returned: a number, or a map with `reward` or `score` and other values."""
        if not isinstance(result, Mapping):
            result = {"reward": result}
        if (key := next((key for key in ("reward", "score") if key in result), None)) is None:
            raise JobError(f"{name} gave {result!r:.200} on {origin}; a map must have the key reward or score")
        if (reward := _as_number(result[key])) is None:
            raise JobError(f"{name} gave the reward {result[key]!r:.200} on {origin}; it must be a finite number")
        others = {str(part): _as_number(value) for part, value in result.items() if part != key}
        return cls(reward, {part: value for part, value in others.items() if value is not None})

    def record_on(self, sample: Sample) -> float:
        """Records the parts and the error on the sample, and returns the reward."""
        sample.reward_parts, sample.reward_error = self.parts, self.error
        return self.reward


def _as_number(value: Any) -> float | None:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None


class Scorer(ABC):
    name: str  # for messages: "the reward function my.score"
    may_block = False  # whether it may block the driver's event loop

    @abstractmethod
    async def score(self, origin: str, args: Any, sample: Sample) -> Score:
        """Raises a JobError that names the reward and `origin`, the sample's row."""

    async def close(self) -> None:  # noqa: B027 (most have nothing to close)
        """Ends its processes and connections."""
