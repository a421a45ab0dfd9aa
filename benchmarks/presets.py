"""Whether each algorithm preset learns the addition job, with two updates a step so that their losses differ."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import get_args

from benchmarks.curve import reward_by_step
from benchmarks.figures import Figure
from benchmarks.runs import ONE_CORE, Run, run_vime
from vime.spec.models.algorithm import Algorithm

NAMES = get_args(Algorithm.model_fields["name"].annotation)
STEPS, STEPS_IN_A_MEAN = 12, 3


def measure(folder: Path) -> Iterator[Figure]:
    with ThreadPoolExecutor(2) as lanes:  # nothing here is timed
        runs = dict(zip(NAMES, lanes.map(lambda name: run_one(folder, name), NAMES), strict=True))
    (folder / "presets.svg").write_text(reward_by_step(runs))
    yield from map(figure, runs, runs.values())


def run_one(folder: Path, name: str) -> Run:
    changes = [f"algorithm.name={name}", f"train.steps={STEPS}", "train.samples_per_update=32"]
    return run_vime(folder / name, [*changes, *ONE_CORE], measures_memory=False)


def figure(name: str, run: Run) -> Figure:
    parts = (run.steps[start : start + STEPS_IN_A_MEAN] for start in range(0, len(run.steps), STEPS_IN_A_MEAN))
    rewards = ", ".join(f"{fmean(step['reward'] for step in part):.2f}" for part in parts)
    clipped = run.total("clip_fraction") / len(run.steps)
    return Figure(f"`{name}`: reward, three steps at a time", f"{rewards}; {clipped:.1%} of tokens clipped")
