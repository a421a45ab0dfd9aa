"""Launches the miniature, and fills in the report."""

import math
from pathlib import Path

from vime.rehearsal.exercised import features
from vime.rehearsal.launch import Launch, Say
from vime.rehearsal.miniature import Miniature
from vime.rehearsal.on_device.compare import compare
from vime.rehearsal.on_device.derive import derive
from vime.rehearsal.on_device.hook import read_drawn
from vime.rehearsal.on_device.plain_update import load_plain
from vime.rehearsal.on_device.report import Report
from vime.rehearsal.table import Rows
from vime.runtime.errors import JobError
from vime.runtime.metrics import read_metrics
from vime.runtime.output import Output
from vime.runtime.supervisor.network import reserved_port_block
from vime.spec.layout import nodes_of
from vime.spec.models import Job


def perform(report: Report, folder: Path, say: Say) -> None:
    mini = derive(report.job, folder)
    with reserved_port_block() as port_base:
        launch = Launch.compile(mini.spec({"cluster.ports.base": port_base}), folder / "start")
        report.ran, report.unknown = _what_runs(mini, launch.job), _what_stays_unknown(mini)
        say("launching for one update, a save and an evaluation")
        launch.run(say)

    say("making the same update on the CPU, in float32")
    job, output = launch.job, Output.of(launch.job)
    [line] = read_metrics(output.metrics)
    metrics = {name: math.nan if value is None else value for name, value in line.items()}
    drawn = read_drawn(str(job.rollout.generate_args["samples_file"]))
    report.checks = compare(job, drawn, metrics, load_plain(output.model))
    if failed := [check.name for check in report.checks if not check.passes]:
        raise JobError(f"the devices differ from the CPU by more than rounding, in: {', '.join(failed)}")


def _what_runs(mini: Miniature, job: Job) -> Rows:
    [node] = nodes_of(job)
    network = "loopback" if (node.address or "").startswith("127.") else "its own address"
    return features(job) | {
        "node": f"{node.name}, on {network}, with the devices {', '.join(map(str, node.devices))}",
        "model": f"{mini.table.shrunk['model'].rpartition(' -> ')[2]}, in {job.model.dtype}",
        "graphs": "off" if job.rollout.eager else "on",
        "env": ", ".join(job.env) or "nothing set",
    }


def _what_stays_unknown(mini: Miniature) -> Rows:
    return mini.table.unknown | {
        "inputs": "the job's data, reward and hooks, which `vime rehearse` tries without --on-device",
        "scale": "whether the real model fits, how fast a step is, and a resume",
    }
