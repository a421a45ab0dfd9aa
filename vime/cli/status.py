"""`vime status`."""

import argparse
from datetime import timedelta
from pathlib import Path
from statistics import fmean

from vime.cli.common import CommandError
from vime.runtime.errors import JobError
from vime.runtime.status import Status

RECENT_STEPS = 5


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", type=Path, metavar="OUTPUT", help="a job's output, <output_root>/<name>")


def run(args: argparse.Namespace) -> int:
    try:
        status = Status.read(args.output)
    except (JobError, OSError) as error:
        raise CommandError(str(error)) from None
    rows = {"state": status.state, "step": f"{status.step} of {status.num_steps or '?'}"}
    if recent := [line for line in status.metrics if line["step"]][-RECENT_STEPS:]:
        rows["reward"] = f"{fmean(line['reward'] for line in recent):z.3f}, over the last {len(recent)} steps"
        if status.state == "running" and status.num_steps:
            seconds = fmean(line["step_seconds"] for line in recent) * (status.num_steps - status.step)
            rows["time left"] = f"about {timedelta(seconds=round(seconds))}"
    rows["checkpoint"] = str(status.checkpoint or "none")
    if status.reason:
        rows["reason"] = status.reason
    for name, value in rows.items():
        print(f"{name:<12}{value}")
    return 1 if status.state == "failed" else 0
