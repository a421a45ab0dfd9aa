"""Whether the addition job learns as well from samples up to four updates old: three seeds, on both engines."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean

from benchmarks.figures import Figure
from benchmarks.runs import ONE_CORE, Run, run_vime

KINDS, SEEDS = list(product(("transformers", "vllm"), ("false", "4"))), (0, 1, 2)


def measure(folder: Path) -> Iterator[Figure]:
    with ThreadPoolExecutor(2) as lanes:  # nothing here is timed
        runs = {kind: [lanes.submit(run_one, folder, *kind, seed) for seed in SEEDS] for kind in KINDS}
    for kind, futures in runs.items():
        yield figure(*kind, [future.result() for future in futures])


def run_one(folder: Path, engine: str, overlap: str, seed: int) -> Run:
    changes = [f"rollout.backend={engine}", f"train.overlap={overlap}", f"seed={seed}"]
    if engine == "vllm":  # with its CPU default of 128, no block of these short prompts would be cached
        changes.append("rollout.engine_args.block_size=32")
    return run_vime(folder / f"{engine}-{overlap}-{seed}", [*changes, *ONE_CORE], measures_memory=False)


def figure(engine: str, overlap: str, runs: list[Run]) -> Figure:
    first = fmean(run.steps[0]["reward"] for run in runs)
    late = [fmean(step["reward"] for step in run.steps[-10:]) for run in runs]
    each = ", ".join(f"{reward:.2f}" for reward in late)
    staleness = fmean(step["staleness"] for run in runs for step in run.steps)
    measured = f"**{fmean(late):.2f}** ({each}), from {first:.2f}; mean `staleness` {staleness:.1f}"
    return Figure(f"Reward in steps 16 to 25: {engine}, `overlap: {overlap}`", measured)
