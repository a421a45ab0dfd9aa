"""Helpers that the commands share."""

import argparse
from importlib.util import find_spec
from typing import TYPE_CHECKING

from vime.runtime import RUNTIME_MODULES
from vime.spec import InputError

if TYPE_CHECKING:
    from vime.spec.models import Job

_MODULES_OF_EXTRA = {
    "runtime": RUNTIME_MODULES,
    "import": ("tree_sitter", "tree_sitter_bash"),
}


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        dest="overrides",
        action="append",
        default=[],
        type=_override,
        metavar="KEY=VALUE",
        help="change a value, by its dotted key; the value is YAML (repeatable)",
    )


def _override(text: str) -> str:
    if "=" not in text:
        raise argparse.ArgumentTypeError(f"{text!r} has no `=`; write it as train.steps=10")
    return text


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def missing_modules(extra: str) -> list[str]:
    return [name for name in _MODULES_OF_EXTRA[extra] if find_spec(name) is None]


def require_extra(extra: str, fix: str | None = None) -> None:
    if missing := missing_modules(extra):
        fix = fix or f"in a checkout of vime, run: pip install '.[{extra}]' (or put a wheel's path for the dot)"
        raise InputError(f"this command needs vime[{extra}] (missing: {', '.join(missing)}); {fix}")


def require_runtime(job: "Job") -> None:
    """Checks that the runtime is installed. The error names one install that covers this job's backends too."""
    from vime.runtime.devices.ascend.versions import FIX

    if job.hardware.is_ascend:
        require_extra("runtime", FIX)
    elif backends := [name for name in (job.train.backend, job.rollout.backend) if name in ("megatron", "vllm")]:
        fix = "in a checkout of vime, run: make env && . .venv/bin/activate"
        require_extra("runtime", f"the job also needs {' and '.join(backends)}, so {fix}")
    else:
        require_extra("runtime")
