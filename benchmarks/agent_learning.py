"""Whether the 135M model learns the example agent's task of two turns, through the endpoint."""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from benchmarks.figures import Figure
from benchmarks.runs import ONE_CORE, run_vime


def measure(folder: Path) -> Iterator[Figure]:
    run = run_vime(folder, ONE_CORE, measures_memory=False, spec="specs/agent.yaml")
    first, last = (fmean(step["reward"] for step in steps) for steps in (run.steps[:5], run.steps[-5:]))
    yield run.learning_figure("The agent's reward")
    yield Figure.at_least(
        "Its rise, from the first five steps to the last", last - first, 0.3, f"{first:.2f}, {last:.2f}"
    )
