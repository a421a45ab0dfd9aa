"""train.overlap on the addition job, with the engine on one core and the trainer on another."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.figures import Figure
from benchmarks.runs import SIX_STEPS, Run, run_vime, speed_figure

# Small batches slow the engine down, to about the trainer's pace.
BALANCED = ["env.OMP_NUM_THREADS=1", "rollout.engine_args.max_num_seqs=16", "checkpoint=false"]


def measure(folder: Path) -> Iterator[Figure]:
    in_turn = _run_pinned(folder / "in-turn", SIX_STEPS)
    overlapped = _run_pinned(folder / "overlapped", ["train.overlap=true"])
    yield speed_figure("Overlap: steps an hour over those without it", in_turn, overlapped, 1.5)
    yield in_turn.phases_figure("Overlap off")
    yield overlapped.learning_figure("Overlap: reward")


def _run_pinned(folder: Path, changes: list[str]) -> Run:
    """Ray and the driver share the engine's core."""
    (first, second, *_), trainers = sorted(os.sched_getaffinity(0)), set()

    def pin(process: psutil.Process) -> None:
        is_actor = "".join(process.cmdline()).startswith("ray::")
        if is_actor and "libtorch" in Path(f"/proc/{process.pid}/maps").read_text():
            trainers.add(process.pid)
        for thread in process.threads():
            os.sched_setaffinity(thread.id, [second if process.pid in trainers else first])

    run = run_vime(folder, [*BALANCED, *changes], pin)
    if len(trainers) != 1:
        raise SystemExit(f"{len(trainers)} processes looked like the trainer, so the roles were not pinned")
    return run
