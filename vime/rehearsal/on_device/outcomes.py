"""The results of the on-device checks: differences from a reference, timings and errors."""

from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from vime.rehearsal.miniature import TextByTopic

_LEAST_GAIN = 1.05


class Check(NamedTuple):
    name: str
    difference: float
    tolerance: float
    detail: str

    @property
    def passes(self) -> bool:
        return self.difference <= self.tolerance  # false for NaN

    def __str__(self) -> str:
        verdict = "ok" if self.passes else "FAILED"
        return f"{verdict:<7}{self.difference:.1e} (at most {self.tolerance:.2g})".ljust(31) + self.detail


class Timing(NamedTuple):
    """The seconds of each repeat of the same work, without and with a fast path."""

    work: str
    plain: list[float]
    fast: list[float]

    @property
    def is_faster(self) -> bool:
        return _is_clearly_less(self.fast, self.plain)

    @property
    def is_slower(self) -> bool:
        return _is_clearly_less(self.plain, self.fast)

    def __str__(self) -> str:
        plain, fast = median(self.plain), median(self.fast)
        verdict = "faster" if self.is_faster else "slower" if self.is_slower else "no clear difference"
        return f"{verdict}: {self.work} takes {_duration(fast)} with it, and {_duration(plain)} without"


def _is_clearly_less(ours: list[float], theirs: list[float]) -> bool:
    """Whether all our times but the worst beat all of theirs, and the median by at least _LEAST_GAIN."""
    return sorted(ours)[-2] < min(theirs) and median(ours) * _LEAST_GAIN <= median(theirs)


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


@dataclass
class Outcome:
    fast_paths: tuple[str, ...] = ()  # those that are not safe if this check fails
    is_private: bool = False  # its errors and logs may quote the user's data
    checks: list[Check] = field(default_factory=list)
    timing: Timing | None = None
    notes: TextByTopic = field(default_factory=dict)
    error: str | None = None
    why_not_tried: str | None = None

    @property
    def failure(self) -> str | None:
        wrong = ", ".join(check.name for check in self.checks if not check.passes)
        return self.error or (f"it differs by more than rounding, in: {wrong}" if wrong else None)

    def __str__(self) -> str:
        if self.why_not_tried:
            return f"not tried: {self.why_not_tried}"
        return "FAILED" if self.failure else f"ok, {self.timing}" if self.timing else "ok"
