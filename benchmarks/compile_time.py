"""The CPU time of `vime compile` on the two-node reference job, beside that of its imports, and of large jobs."""

import json
import os
import resource
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.figures import Figure

SPEC = Path(__file__).resolve().parent.parent / "specs" / "qwen3-30b-a3b.yaml"
ROUNDS = 21
Env = dict[str, str]

# `import pydantic` loads almost nothing of pydantic: that happens when the first model is defined.
_BARE_IMPORT = "import pydantic, yaml, jinja2"
_LOADED_IMPORT = "import yaml, jinja2\nfrom pydantic import BaseModel\nclass Model(BaseModel):\n    number: int"
_BASELINES = {"bare": "importing pydantic, PyYAML and Jinja2", "loaded": "that, with one pydantic model defined"}


def measure(folder: Path) -> Iterator[Figure]:
    # As in an installation, every module has its bytecode. The first round writes it, and is not counted.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    env["PYTHONPYCACHEPREFIX"] = f"{folder}/bytecode"
    seconds = _medians(_round, folder / "whole", env)
    for name, work in _BASELINES.items():
        basis = f"{seconds['compile'] * 1000:.0f} ms, {seconds[name] * 1000:.0f} ms"
        yield Figure.at_most(f"`vime compile` over {work}", seconds["compile"] / seconds[name], 1.4, basis)
    yield from _large_jobs(folder, env)
    phases = _medians(_phases, folder / "phases", env)
    for phase, own in phases.items():
        yield Figure(f"Share of `vime compile`: {phase}", f"{own / sum(phases.values()):.0%}")


def _large_jobs(folder: Path, env: Env) -> Iterator[Figure]:
    def seconds(num_nodes: int, *words: str) -> float:
        cluster = f"cluster={{nodes: null, hardware: a3, host_memory: 2TiB, slurm: {{nodes: {num_nodes}}}}}"
        return _cpu_seconds(["-m", "vime", *words, str(SPEC), "--set", cluster], env)

    yield Figure.at_most("`vime plan --suggest` for 256 devices", seconds(16, "plan", "--suggest"), 2, "CPU seconds")
    small, large = (seconds(count, "compile", "-o", f"{folder}/{count}-nodes") for count in (512, 4096))
    yield Figure.at_most("`vime compile` for 4,096 nodes over 512", large / small, 8, f"{large:.1f} s, {small:.1f} s")


def _medians(run: Callable[[str, Env], dict[str, float]], folder: Path, env: Env) -> dict[str, float]:
    rounds = [run(f"{folder}/{number}", env) for number in range(ROUNDS + 1)]
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in rounds[0]}


def _round(output: str, env: Env) -> dict[str, float]:
    """The three processes take turns, so that a change in the machine's load reaches all alike."""
    return {
        "compile": _cpu_seconds(["-m", "vime", "compile", str(SPEC), "-o", output], env),
        "bare": _cpu_seconds(["-c", _BARE_IMPORT], env),
        "loaded": _cpu_seconds(["-c", _LOADED_IMPORT], env),
    }


def _phases(output: str, env: Env) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.compile_phases", "compile", str(SPEC), "-o", output]
    return dict(json.loads(subprocess.check_output(command, env=env).splitlines()[-1]))


def _cpu_seconds(arguments: list[str], env: Env) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *arguments], env=env, stdout=subprocess.DEVNULL, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
