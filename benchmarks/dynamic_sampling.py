"""Dynamic sampling against GRPO when half of the prompts are trivial: by updates, and by samples generated."""

import json
import random
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.figures import Figure
from benchmarks.runs import ONE_CORE, run_vime
from vime.runtime.output.metrics import read_metrics
from vime.runtime.output.paths import Output
from vime.runtime.rewards.scorers import SCORERS
from vime.runtime.sample import Sample

KINDS, SEEDS = {"GRPO": "false", "Dynamic sampling": "{max_rounds: 20}"}, (1, 2, 3)
STEPS, EVAL_EVERY, EVAL_ROWS = 8, 2, 80
PROMPTS, SAMPLES = 8, 8
TRIVIAL = "any"  # as a label


async def score(args: Any, sample: Sample) -> float:
    return 1.0 if sample.label == TRIVIAL else await SCORERS["last_number"].score(args, sample)


def measure(folder: Path) -> Iterator[Figure]:
    write_data(folder)
    with ThreadPoolExecutor(2) as lanes:  # nothing here is timed
        for run in [lanes.submit(run_one, folder, kind, seed) for kind in KINDS for seed in SEEDS]:
            run.result()
    yield from (figure(folder, kind) for kind in KINDS)


def write_data(folder: Path) -> None:
    rows = [json.loads(line) for line in Path("specs/data/addition.jsonl").read_text().splitlines()]
    random.Random(0).shuffle(rows)
    training = [row | {"label": TRIVIAL} if index % 2 else row for index, row in enumerate(rows[EVAL_ROWS:])]
    for name, part in {"train": training, "eval": rows[:EVAL_ROWS]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


def run_one(folder: Path, kind: str, seed: int) -> None:
    changes = {
        "algorithm.dynamic_sampling": KINDS[kind],
        "seed": seed,
        "train.steps": STEPS,
        "data.path": folder / "train.jsonl",
        "reward": "{function: benchmarks.dynamic_sampling.score}",
        "python_path": f"[{Path.cwd()}]",
        "eval": f"{{data: {{sums: {folder / 'eval.jsonl'}}}, every: {EVAL_EVERY}, samples_per_prompt: 2}}",
    }
    settings = [*(f"{key}={value}" for key, value in changes.items()), *ONE_CORE]
    run_vime(_folder_of(folder, kind, seed), settings, measures_memory=False)


def figure(folder: Path, kind: str) -> Figure:
    curves = [_curve(Output(_folder_of(folder, kind, seed) / "addition")) for seed in SEEDS]
    medians = [[median(values) for values in zip(*points, strict=True)] for points in zip(*curves, strict=True)]
    measured = ", ".join(f"{reward:.2f} ({samples:,.0f})" for samples, reward in medians)
    return Figure(f"{kind}: evaluation (and samples generated) after 0, 2, 4, 6 and 8 updates", measured)


def _curve(output: Output) -> list[tuple[float, float]]:
    """For each evaluation: the training samples begun so far, those of surplus prompts included, and its score."""
    log, lines = (output.logs / "job.log").read_text(), read_metrics(output.metrics)
    surplus = {int(step): int(count) for step, count in re.findall(r"step (\d+) gives (\d+) surplus prompts", log)}
    prompts = [PROMPTS / (1 - line.get("filtered_groups", 0)) + surplus.get(line["step"], 0) for line in lines[1:]]
    totals = accumulate((count * SAMPLES for count in prompts), initial=0)
    return [(total, line["eval/sums"]) for total, line in zip(totals, lines, strict=True) if "eval/sums" in line]


def _folder_of(folder: Path, kind: str, seed: int) -> Path:
    return folder / f"{kind.split()[0].lower()}-{seed}"
