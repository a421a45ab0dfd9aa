"""`vime status`."""

import argparse
from datetime import timedelta
from pathlib import Path
from statistics import fmean

from vime.runtime.output.metrics import evaluated_sets, is_number
from vime.runtime.output.status import Status

RECENT_STEPS = 5


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", type=Path, metavar="OUTPUT", help="a job's output, <output_root>/<name>")


def run(args: argparse.Namespace) -> int:
    status = Status.read(args.output)
    rows = [
        ("state", status.state),
        ("step", f"{status.step} of {'?' if status.num_steps is None else status.num_steps}"),
    ]
    if rewards := _recent(status, "reward"):
        rows.append(("reward", f"{fmean(rewards):z.3f}, over the last {len(rewards)} steps"))
    if last := next((line for line in reversed(status.metrics) if evaluated_sets(line)), None):
        scores = {name: last[f"eval/{name}"] for name in evaluated_sets(last)}
        listed = ", ".join(f"{name} {score:z.3f}" for name, score in scores.items() if is_number(score))
        rows.append(("evaluation", f"{listed}, at step {last['step']}"))
    if status.state == "running" and status.num_steps and (times := _recent(status, "step_seconds")):
        seconds = fmean(times) * (status.num_steps - status.step)
        rows.append(("time left", f"about {timedelta(seconds=round(seconds))}"))
    rows.append(("checkpoint", str(status.checkpoint or "none")))
    rows += [("changed", change) for change in status.changes]
    rows += [("restart", restart) for restart in status.restarts]
    rows += [("reason", status.reason)] if status.reason else []
    rows += [("warning", problem) for problem in status.problems]
    for name, value in rows:
        print(f"{name:<12}{value}")
    return 1 if status.state == "failed" else 0


def _recent(status: Status, metric: str) -> list[float]:
    return [line[metric] for line in status.metrics if is_number(line.get(metric))][-RECENT_STEPS:]
