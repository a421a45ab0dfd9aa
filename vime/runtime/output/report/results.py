"""Reads a run's results for the report. The job may still be writing them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from vime.runtime.output.json_lines import JsonLines
from vime.runtime.output.metrics import Metrics, evaluated_sets, has_step, is_number
from vime.runtime.output.paths import Output
from vime.runtime.output.status import accepted_changes
from vime.runtime.system.errors import JobError
from vime.runtime.system.records import STATUS
from vime.runtime.system.storage import read_json
from vime.spec.job_file import JobFile, JobFileError

Point = tuple[int, float]


@dataclass(frozen=True)
class Results:
    name: str
    output: Output
    status: dict[str, Any]
    job: dict[str, Any]  # a plain map, so that an output of another version can still be read
    lines: list[Metrics]
    changes: list[str]  # that the run has been resumed with
    problems: list[str]  # what could not be read

    @classmethod
    def read(cls, folder: Path, name: str) -> Self:
        """Reads what it can of a damaged output."""
        if not folder.is_dir():
            raise JobError(f"{folder} is not a folder; give a job's output, which is <output_root>/<name>")
        output = Output(folder)
        status, compiled = read_json(folder / STATUS), read_json(output.job_file)
        lines, problem = JsonLines.read(output.metrics, has_step)
        if not lines:
            raise JobError(f"{problem}, and it holds no step" if problem else _why_empty(output, status))
        problems = [problem]
        unread = {folder / STATUS: status, output.job_file: compiled}
        problems += [f"{path} could not be read" for path, fields in unread.items() if path.exists() and not fields]
        job = _job_settings(output, compiled)
        return cls(name, output, status, job, lines, accepted_changes(output, status), list(filter(None, problems)))

    @cached_property
    def steps(self) -> list[Metrics]:
        """Without the line for step 0, which holds only an evaluation."""
        return [line for line in self.lines if line["step"] > 0]

    @cached_property
    def metrics(self) -> list[str]:
        return sorted({name for line in self.lines for name in line})

    @cached_property
    def eval_sets(self) -> list[str]:
        return evaluated_sets(dict.fromkeys(self.metrics))

    def points(self, metric: str) -> list[Point]:
        return [(line["step"], line[metric]) for line in self.lines if is_number(line.get(metric))]


def _job_settings(output: Output, compiled: dict[str, Any]) -> dict[str, Any]:
    """The job's settings, with the defaults of keys that are newer than the run. Invalid ones are taken as stored."""
    try:
        return JobFile.read(output.job_file).job.model_dump(mode="json", exclude_none=True)
    except JobFileError:
        return compiled["job"] if isinstance(compiled.get("job"), dict) else {}


def _why_empty(output: Output, status: dict[str, Any]) -> str:
    if status:
        reason = f": {status['reason']}" if status.get("reason") else ""
        return f"{output.root} has no finished step to report; its state is {status.get('state')}{reason}"
    inside = sorted(str(path.parent) for path in output.root.glob(f"*/{output.metrics.name}"))
    hint = f"did you mean {' '.join(inside[:5])}?" if inside else "a job's output is <output_root>/<name>"
    return f"{output.root} holds no {output.metrics.name} with a step in it; {hint}"
