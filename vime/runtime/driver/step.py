"""One step on its way through the loop: its samples, its metrics and its timings."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

from vime.runtime.batching.sequence import ScoredGroup, samples_of_episodes, trajectories_of
from vime.runtime.output.metrics import PHASES, Metrics
from vime.runtime.sample import Group


@dataclass
class Step:
    number: int
    num_steps: int  # the job's. With dynamic sampling and epochs, it is an estimate until the last step
    metrics: Metrics = field(default_factory=dict)
    groups: list[ScoredGroup] = field(default_factory=list)  # none in step 0, or in a step that an earlier run began
    started_at: float = field(default_factory=time.monotonic)
    ended_at: float | None = None

    @classmethod
    def restored(cls, number: int, num_steps: int, stored: Metrics) -> Self:
        """A step that an earlier run began. JSON has null for NaN."""
        return cls(number, num_steps, {name: math.nan if value is None else value for name, value in stored.items()})

    @property
    def is_last(self) -> bool:
        return self.number >= self.num_steps

    def is_due(self, every: int) -> bool:
        return self.number % every == 0 or self.is_last

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        name = f"{phase}_seconds"
        self.metrics[name] = round(self.metrics.get(name, 0) + time.monotonic() - start, 4)

    def end(self) -> tuple[Metrics, list[Group], int]:
        """Returns its line of metrics, its samples and `num_steps`, and frees its arrays.

        A step that an earlier run began has only the times that its checkpoint kept.
        """
        self.ended_at = time.monotonic()
        phases = sum(self.metrics.get(f"{phase}_seconds", 0) for phase in PHASES)
        seconds = self.ended_at - self.started_at if self.groups else phases
        line = {"step": self.number, **self.metrics, **({"step_seconds": round(seconds, 4)} if self.number else {})}
        groups, self.groups = self.groups, []
        if groups and seconds:
            num_tokens = self.metrics["response_tokens"] * len(trajectories_of(groups))
            line["tokens_per_second"] = round(num_tokens / seconds, 1)
        return line, list(map(samples_of_episodes, groups)), self.num_steps
