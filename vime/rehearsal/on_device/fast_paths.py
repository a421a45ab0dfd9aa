"""Fast paths, which are settings that can speed up a job, and the spec lines that their checks lead to."""

import json
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from vime.rehearsal.on_device.outcomes import Outcome
from vime.spec.models import Job
from vime.spec.models.defaults import default_correction, value_at, with_values
from vime.spec.planning.memory import MAX_FRACTION_WITH_GRAPHS
from vime.spec.rules import check

_MEMORY = "rollout.memory_fraction"


@dataclass(frozen=True)
class FastPath:
    name: str
    key: str
    value: bool  # that turns it on
    metric: str  # the time that it should shorten, by its name in metrics.jsonl
    work: str  # the same, in words
    cost: str = ""

    def is_on(self, job: Job) -> bool:
        return bool(value_at(job, self.key)) == self.value

    @property
    def off(self) -> dict[str, Any]:
        return {self.key: not self.value}

    def on(self, job: Job) -> dict[str, Any]:
        """Returns the values that turn it on. A job keeps its own `train.overlap`, and graphs need spare memory."""
        if self.is_on(job):
            return {self.key: value_at(job, self.key)}
        needs_room = self is GRAPHS and job.rollout.memory_fraction > MAX_FRACTION_WITH_GRAPHS
        return {self.key: self.value} | ({_MEMORY: MAX_FRACTION_WITH_GRAPHS} if needs_room else {})


FUSED_KERNELS = FastPath("fused_kernels", "train.fused_kernels", True, "train_seconds", "the miniature's update")
GRAPHS = FastPath("graphs", "rollout.eager", False, "rollout_seconds", "the miniature's rollout")
OVERLAP = FastPath(
    "overlap", "train.overlap", True, "step_seconds", "the miniature's step", "samples come from older weights"
)
FAST_PATHS = (FUSED_KERNELS, GRAPHS, OVERLAP)


class Line(NamedTuple):
    key: str
    value: Any
    reason: str


def with_switches(job: Job, values: dict[str, Any]) -> Job:
    """Sets these keys. A correction that is at its default follows `train.overlap`, as it would in the spec."""
    is_default, job = job.algorithm.correction == default_correction(job), with_values(job, values)
    return with_values(job, {"algorithm.correction": default_correction(job)}) if is_default else job


def without_fast_paths(job: Job) -> Job:
    return with_switches(job, {key: value for path in FAST_PATHS for key, value in path.off.items()})


def with_lines(job: Job, lines: list[Line]) -> Job:
    return with_switches(job, {line.key: line.value for line in lines})


def lint_objection(job: Job, values: dict[str, Any]) -> str | None:
    """Returns the first new error or warning that these values would cause."""
    known = {(found.rule, found.key) for found in check(job)}
    added = (found for found in check(with_switches(job, values)) if (found.rule, found.key) not in known)
    return next((found.message for found in added), None)


def failed_checks(path: FastPath, outcomes: dict[str, Outcome]) -> list[str]:
    return [name for name, outcome in outcomes.items() if path.name in outcome.fast_paths and outcome.failure]


def advise(job: Job, outcomes: dict[str, Outcome], ruled_out: frozenset[FastPath] = frozenset()) -> list[Line]:
    """Advises turning off each fast path that failed, and turning on each that passed and was faster.

    A slower path gets no line, since a miniature is too small to show that the real job would be slower.
    """
    failed = {path: names for path in FAST_PATHS if (names := failed_checks(path, outcomes))}
    lines = [Line(path.key, not path.value, f"failed here: {', '.join(names)}") for path, names in failed.items()]
    for path in FAST_PATHS:
        timings = [each.timing for each in outcomes.values() if path.name in each.fast_paths and each.timing]
        gains = [timing for timing in timings if timing.is_faster]
        if path in failed or path in ruled_out or not gains or any(timing.is_slower for timing in timings):
            continue
        if not lint_objection(with_lines(job, lines), values := path.on(job)):
            reasons = {path.key: "; ".join(filter(None, [str(gains[-1]), path.cost])), _MEMORY: "room for the graphs"}
            lines += [Line(key, value, reasons[key]) for key, value in values.items()]
    return lines


def as_yaml(lines: list[Line]) -> list[str]:
    text = []
    for section, group in groupby(sorted(lines), lambda line: line.key.partition(".")[0]):
        text.append(f"{section}:")
        text += [f"  {line.key.partition('.')[2]}: {json.dumps(line.value)}  # {line.reason}" for line in group]
    return text
