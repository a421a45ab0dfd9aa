"""Dynamic sampling on the simulated cluster, with half of the groups flat: its time, and the samples that it wastes."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.simulated_cluster import engines_limit, steady_step

FLAT_SHARE = 0.5
STEADY_STEPS = {0: 6, 4: 8}  # by train.overlap


def measure(folder: Path) -> Iterator[Figure]:
    limit = engines_limit() / (1 - FLAT_SHARE)
    for overlap, count in STEADY_STEPS.items():
        seconds, wasted = steady_step(folder / str(overlap), overlap, count, FLAT_SHARE)
        measured = f"{seconds:,.0f} s, of which full engines need {limit:.0f} s; {wasted:z.1%} of requests wasted"
        yield Figure(f"Simulated: a step of dynamic sampling with `overlap: {overlap}`", measured)
