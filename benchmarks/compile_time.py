"""The CPU time of `vime compile` on the two-node reference job, beside that of importing its dependencies."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SPEC = Path(__file__).resolve().parent.parent / "specs" / "qwen3-30b-a3b.yaml"
BUDGET_SECONDS = 11  # no round starts after this
MAX_ROUNDS = 15

# `import pydantic` loads almost nothing of pydantic: that happens when the first model is defined.
_BARE_IMPORT = "import pydantic, yaml, jinja2"
_LOADED_IMPORT = "import yaml, jinja2\nfrom pydantic import BaseModel\nclass Model(BaseModel):\n    number: int"


def measure() -> dict[str, float]:
    """Medians over new processes, which take turns so that a change in the machine's load reaches all alike."""
    deadline = time.monotonic() + BUDGET_SECONDS
    with tempfile.TemporaryDirectory() as folder:
        # As in an installation, every module has its bytecode. The first round writes it, and is not counted.
        env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        env["PYTHONPYCACHEPREFIX"] = f"{folder}/bytecode"
        rounds = [_round(f"{folder}/0", env)]
        while len(rounds) == 1 or (len(rounds) <= MAX_ROUNDS and time.monotonic() < deadline):
            rounds.append(_round(f"{folder}/{len(rounds)}", env))
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in rounds[0]}


def _round(output: str, env: dict[str, str]) -> dict[str, float]:
    return {
        "compile_seconds": _cpu_seconds(["-m", "vime", "compile", str(SPEC), "-o", output], env),
        "bare_import_seconds": _cpu_seconds(["-c", _BARE_IMPORT], env),
        "loaded_import_seconds": _cpu_seconds(["-c", _LOADED_IMPORT], env),
    }


def _cpu_seconds(arguments: list[str], env: dict[str, str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *arguments], env=env, stdout=subprocess.DEVNULL, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
