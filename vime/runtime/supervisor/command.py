"""The supervisor's command line, as the generated scripts call it."""

import argparse
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from ..system.errors import JobError
from ..system.network import interface_of
from ..system.processes import adopt_orphans
from ..system.results import checkpoints_by_step
from . import control, placing
from .config import NodeConfig
from .head import Head, Programs
from .runner import NodeRunner
from .worker import Worker

_ProgramsFor = Callable[[NodeRunner], Programs]

START_FLAGS = {
    "--fresh": "move the output's results aside, and start from step 1",
    "--accept-changes": "resume although what is learnt has changed; this is recorded",
    "--detach": "run in the background",
}
# Python's own exit would wait for every thread and process that a hook starts as it is imported.
_DOCTOR = "from vime.cli.main import main; from vime.runtime.system.processes import exit_at_once; exit_at_once(main())"


def add_start_flags(parser: argparse.ArgumentParser) -> None:
    for flag, description in START_FLAGS.items():
        parser.add_argument(flag, dest="flags", action="append_const", const=flag, default=[], help=description)
    parser.add_argument(
        "--from-step",
        dest="flags",
        action="append",
        type=_from_step_flag,
        metavar="N",
        help="go back to that step's checkpoint; later results move to previous/",
    )


def _from_step_flag(text: str) -> str:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a step's number")
    return f"--from-step={int(text)}"


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    start = actions.add_parser(
        "start", prog="launch.sh", usage=f"launch.sh [{'] ['.join(START_FLAGS)}] [--from-step N]"
    )
    stop = actions.add_parser("stop", prog="stop.sh", usage="stop.sh [--now]")
    address, place = actions.add_parser("address"), actions.add_parser("place")
    for action in (start, stop, address, place):
        action.add_argument("--job", type=Path, required=True, help=argparse.SUPPRESS)
    for action in (start, stop, address):
        action.add_argument("--node", required=True, help=argparse.SUPPRESS)
    stop.add_argument("--now", action="store_true", help="save nothing more: the steps since the checkpoint are lost")
    address.add_argument("--seen-from", required=True)
    place.add_argument("--launch", nargs=argparse.REMAINDER, required=True)
    add_start_flags(start)
    start.add_argument("--doctor", dest="flags", action="append_const", const="--doctor", help="only check this node")
    start.add_argument(
        "--slurm-job",
        dest="flags",
        action="append",
        type=lambda text: f"--slurm-job={int(text)}",
        help=argparse.SUPPRESS,
    )
    start.add_argument("--ray", nargs=argparse.REMAINDER, required=True, help=argparse.SUPPRESS)
    actions.add_parser("interface").add_argument("address")


def _bundled_programs(runner: NodeRunner) -> Programs:
    python = (sys.executable, "-P")  # the working folder stays off the path
    return Programs(
        prepare=(*python, "-m", "vime.runtime.driver.prepare"),
        # Not -m: each process that a hook starts with multiprocessing's spawn would import the driver, and Ray.
        driver=(*python, "-c", "from vime.runtime.driver.main import main; main()"),
        saved_step=lambda: max(checkpoints_by_step(runner.config.output), default=0),
        doctor=(*python, "-c", _DOCTOR, "doctor"),
    )


def run(args: argparse.Namespace, programs_for: _ProgramsFor = _bundled_programs) -> int:
    try:
        if args.action == "start":
            return _start(NodeConfig.read(args.job, args.node), args.ray, args.flags, programs_for)
        if args.action == "place":
            placing.launch_in_place(NodeConfig.read(args.job), args.launch)
        elif args.action == "address":
            print(placing.address_of(NodeConfig.read(args.job, args.node), args.seen_from))
        elif args.action == "stop":
            print(control.stop(NodeConfig.read(args.job, args.node), is_urgent=args.now))
        else:
            print(interface_of(args.address))
    except JobError as refusal:
        print(f"vime: error: {refusal}", file=sys.stderr)
        return 1
    return 0


def _start(config: NodeConfig, ray_command: list[str], flags: list[str], programs_for: _ProgramsFor) -> int:
    release = control.detach() if "--detach" in flags else None
    adopt_orphans()
    with closing(NodeRunner(config, ray_command, release)) as runner:
        programs = programs_for(runner)
        if "--doctor" in flags:
            return _check_only(runner, programs)
        if config.node == config.head:
            verdict = Head(runner, programs, [flag for flag in flags if flag != "--detach"]).run()
        else:
            verdict = Worker(runner, programs.doctor).run()
        runner.clear()
        runner.say(f"{config.job['name']} {verdict.state}: {verdict.reason}")
    return 0 if verdict.state == "succeeded" else 1


def _check_only(runner: NodeRunner, programs: Programs) -> int:
    def watch() -> None:
        if runner.stop_request.reason:
            raise JobError(runner.stop_request.reason)

    runner.check(programs.doctor, watch)
    return 0
