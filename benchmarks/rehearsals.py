"""What `vime rehearse` costs, for a small, a colocated and the largest reference job."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.runs import run_command

SPECS = ("qwen3-4b", "qwen3-4b-colocated", "qwen3-235b-a22b")


def measure(folder: Path) -> Iterator[Figure]:
    for name in SPECS:
        start = time.monotonic()
        peak_bytes = run_command([sys.executable, "-m", "vime", "rehearse", f"specs/{name}.yaml"], {}, folder / name)
        yield Figure(f"Rehearsing `{name}`", f"{time.monotonic() - start:.0f} s, {peak_bytes / 1e9:.1f} GB")
