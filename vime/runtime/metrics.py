"""metrics.jsonl, and the figures that a step's samples give."""

import json
import math
import os
from pathlib import Path
from statistics import fmean
from typing import Any

from vime.runtime.errors import JobError
from vime.runtime.sample import Group, Sample, samples_of
from vime.runtime.supervisor.records import write_whole

Metrics = dict[str, Any]

PHASES = ("rollout", "train", "sync", "save", "eval")  # of a step; each has its <phase>_seconds


def mean_reward(groups: list[Group]) -> float:
    """An episode counts once, however many samples it holds."""
    return fmean(fmean(s.reward or 0.0 for s in episode) for group in groups for episode in group)


def rollout_metrics(groups: list[Group]) -> Metrics:
    by_prompt = list(map(samples_of, groups))
    samples = [sample for group in by_prompt for sample in group]
    return {
        "reward": mean_reward(groups),
        "flat_groups": fmean(len({sample.reward for sample in group}) == 1 for group in by_prompt),
        "response_tokens": fmean(sample.response_length for sample in samples),
        "truncated": fmean(sample.status is Sample.Status.TRUNCATED for sample in samples),
    }


def append_metrics(path: Path, metrics: Metrics) -> None:
    """JSON has no NaN, so a figure that could not be measured is null."""
    line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    with open(path, "a", encoding="utf-8") as file:
        file.write(json.dumps(line, ensure_ascii=False) + "\n")
        file.flush()
        os.fsync(file.fileno())


def read_metrics(path: Path) -> list[Metrics]:
    """A last line that a crash cut short is left out."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise JobError(f"{path} has a line that is not JSON ({error}); mend it or remove it") from None


def drop_metrics_after(path: Path, step: int) -> None:
    """Those steps will be made again."""
    kept = (line for line in read_metrics(path) if line["step"] <= step)
    write_whole(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in kept))
