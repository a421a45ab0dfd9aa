"""train.overlap on the addition job, with the engine on one core and the trainer on another."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.figures import Figure
from benchmarks.runs import SIX_STEPS, run_vime, speed_figure

# Small batches slow the engine down, to about the trainer's pace.
BALANCED = ["env.OMP_NUM_THREADS=1", "rollout.engine_args.max_num_seqs=8", "checkpoint=false"]


def measure(folder: Path) -> Iterator[Figure]:
    in_turn = run_vime(folder / "in-turn", [*BALANCED, *SIX_STEPS], _pin)
    overlapped = run_vime(folder / "overlapped", [*BALANCED, "train.overlap=true"], _pin)
    yield speed_figure("Overlap: steps an hour over those without it", in_turn, overlapped, 1.5)
    yield in_turn.phases_figure("Overlap off")
    yield overlapped.learning_figure("Overlap: reward")


def _pin(process: psutil.Process) -> None:
    """Ray and the driver share the engine's core."""
    first, second, *_ = sorted(os.sched_getaffinity(0))
    is_trainer = process.name().startswith("ray::") and "libtorch" in Path(f"/proc/{process.pid}/maps").read_text()
    for thread in process.threads():
        os.sched_setaffinity(thread.id, [second if is_trainer else first])
