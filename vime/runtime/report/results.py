"""What a report reads from an output, which a job may still be writing to."""

import json
import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from vime.runtime.errors import JobError
from vime.runtime.metrics import Metrics, read_metrics
from vime.runtime.output import Output
from vime.runtime.supervisor.records import STATUS, read_json

MAX_SAMPLED_STEPS = 8

Point = tuple[int, float]


@dataclass(frozen=True)
class Results:
    name: str
    output: Output
    status: dict[str, Any]
    job: dict[str, Any]  # not validated, so that an output of another version can still be read
    lines: list[Metrics]

    @classmethod
    def read(cls, folder: Path, name: str) -> Self:
        output, status = Output(folder), read_json(folder / STATUS)
        if not folder.is_dir():
            raise JobError(f"{folder} is not a folder; give a job's output, which is <output_root>/<name>")
        if not (lines := read_metrics(output.metrics)):
            raise JobError(_why_empty(output, status))
        if not all(isinstance(line, dict) and isinstance(line.get("step"), int) for line in lines):
            raise JobError(f"{output.metrics} has a line without a step; mend it or remove it")
        return cls(name, output, status, read_json(output.job_file).get("job", {}), lines)

    @cached_property
    def steps(self) -> list[Metrics]:
        """Without the line for step 0, which holds only an evaluation."""
        return [line for line in self.lines if line["step"] > 0]

    def points(self, metric: str) -> list[Point]:
        return [(line["step"], line[metric]) for line in self.lines if is_number(line.get(metric))]

    def samples(self) -> dict[int, list[dict[str, Any]]]:
        """Of a few steps from the first to the last, the newest first."""
        names = (re.fullmatch(r"step-(\d+)\.jsonl", path.name) for path in self.output.samples.glob("*"))
        # A resume can leave samples of steps that are yet to be made again.
        steps = sorted(step for name in names if name and (step := int(name[1])) <= self.lines[-1]["step"])
        gaps = MAX_SAMPLED_STEPS - 1
        chosen = {steps[round(at * (len(steps) - 1) / gaps)] for at in range(gaps + 1)} if steps else set()
        return {
            step: _read_samples(self.output.samples / f"step-{step}.jsonl") for step in sorted(chosen, reverse=True)
        }


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _why_empty(output: Output, status: dict[str, Any]) -> str:
    if status:
        reason = f": {status['reason']}" if status.get("reason") else ""
        return f"{output.root} has no finished step to report; its state is {status.get('state')}{reason}"
    inside = sorted(str(path.parent) for path in output.root.glob(f"*/{output.metrics.name}"))
    hint = f"did you mean {' '.join(inside[:5])}?" if inside else "a job's output is <output_root>/<name>"
    return f"{output.root} holds no {output.metrics.name} with a step in it; {hint}"


def _read_samples(path: Path) -> list[dict[str, Any]]:
    try:
        # As bytes, since a response may hold characters at which text is split into lines.
        return [dict(json.loads(line)) for line in path.read_bytes().splitlines() if line.strip()]
    except (ValueError, TypeError) as error:
        raise JobError(f"{path} has a line that is not a sample ({error}); mend it or remove it") from None
