"""Reads and writes metrics.jsonl."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from vime.runtime.output.json_lines import JsonLines, parse_row, read_bytes
from vime.runtime.system.storage import retry_storage, write_whole

Metrics = dict[str, Any]

PHASES = ("rollout", "train", "sync", "save", "eval")  # of a step; each has its <phase>_seconds
SOLVED = 1.0  # the least reward of a correct sample


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


def evaluated_sets(line: Metrics) -> list[str]:
    """The names of the evaluation sets that have a score in this line."""
    return [name.removeprefix("eval/") for name in line if name.startswith("eval/") and name.count("/") == 1]


def append_metrics(path: Path, metrics: Metrics) -> None:
    """Appends a line. JSON has no NaN, so a metric that could not be measured is null."""
    line = {name: value if is_number(value) else None for name, value in metrics.items()}
    size = retry_storage(path, lambda: path.stat().st_size if path.exists() else 0)

    def append() -> None:
        with open(path, "a", encoding="utf-8") as file:
            file.truncate(size)  # a failed try may have written a part
            file.write(json.dumps(line, ensure_ascii=False) + "\n")
            file.flush()
            os.fsync(file.fileno())

    retry_storage(path, append)


def read_metrics(path: Path) -> list[Metrics]:
    """The lines that are a step's metrics."""
    return JsonLines.read(path, has_step).rows


def has_step(row: dict[str, Any]) -> bool:
    return type(row.get("step")) is int and 0 <= row["step"] < 1 << 53


def drop_metrics_after(path: Path, step: int) -> None:
    """Removes the lines of the steps that will run again, and a last line that a crash truncated."""
    *whole, last = read_bytes(path).split(b"\n")
    lines = [*whole, last] if parse_row(last, has_step) else whole
    kept = [line for line in lines if not (row := parse_row(line, has_step)) or row["step"] <= step]
    write_whole(path, "".join(line.decode(errors="backslashreplace") + "\n" for line in kept))
