"""train.overlap on the addition job, with the engine on one core and the trainer on another."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.figures import Figure
from benchmarks.runs import SIX_STEPS, Run, run_vime, speed_figure

# Small batches slow the engine down, to about the trainer's pace.
BALANCED = ["rollout.engine_args.max_num_seqs=16", "checkpoint=false"]


def measure(folder: Path) -> Iterator[Figure]:
    in_turn = _run_pinned(folder / "in-turn", SIX_STEPS)
    overlapped = _run_pinned(folder / "overlapped", ["train.overlap=true"])
    yield speed_figure("A core a role: a step without overlap over one with it", in_turn, overlapped, 1.5)
    yield in_turn.phases_figure("A core a role, without overlap")
    slow, fast = (run.median("step_seconds") for run in (run_vime(folder / "free", BALANCED + SIX_STEPS), overlapped))
    yield Figure(
        "A step whose roles take turns on all cores, over one with overlap", f"{slow / fast:.2f} ({slow:.1f} s)"
    )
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

    run = run_vime(folder, [*BALANCED, "env.OMP_NUM_THREADS=1", *changes], pin)
    if len(trainers) != 1:
        raise SystemExit(f"{len(trainers)} processes looked like the trainer, so the roles were not pinned")
    return run
