"""`vime rehearse`"""

import argparse
import contextlib
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from vime.cli.common import CommandError, add_overrides, require_runtime
from vime.cli.findings import checked_specs
from vime.runtime.errors import JobError
from vime.spec.models import Job

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", metavar="SPEC")
    either = parser.add_mutually_exclusive_group()
    either.add_argument(
        "--on-device",
        action="store_true",
        help="run on this node's own devices, compare with the CPU, and write a report",
    )
    either.add_argument(
        "--call-reward-url", action="store_true", help="send samples to the job's reward URL, not to a stand-in"
    )
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keep the derived specs, logs and results in this new folder"
    )
    add_overrides(parser)


def run(args: argparse.Namespace) -> int:
    [spec] = checked_specs([args.spec], args.overrides)
    if spec.job.runtime == "upstream":
        raise CommandError(
            "upstream's train.py runs only on NPUs; add --set runtime=bundled to rehearse the job on vime's runtime"
        )
    if not args.on_device:  # which puts what is missing in its report
        require_runtime(spec.job, on_ascend=False)
    if args.keep and os.path.lexists(args.keep):
        raise CommandError(f"{args.keep} exists already; give --keep a new folder", exit_code=2)
    name, start = spec.job.name, time.monotonic()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        with _temporary_folder(args.keep) as folder:
            _say(f"rehearsing {name} in {folder}")
            results = _rehearse(spec.job, folder, args)
    except (JobError, OSError) as error:
        logs = f"The logs are in {args.keep}" if args.keep else "To keep the logs, add --keep DIR"
        raise CommandError(f"the rehearsal of {name} failed: {error}\n{logs}") from None
    print(f"\n{results}\n")
    print(f"{name} passed its rehearsal in {time.monotonic() - start:.0f} s")
    return 0


def _rehearse(job: Job, folder: Path, args: argparse.Namespace) -> str:
    if args.on_device:
        from vime.rehearsal.on_device.command import rehearse_on_device

        return rehearse_on_device(job, folder, _say)
    from vime.rehearsal.rehearse import rehearse

    table = rehearse(job, folder, args.call_reward_url, _say)
    return table.render(min(shutil.get_terminal_size((110, 0)).columns, 120))


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def _temporary_folder(keep: Path | None) -> Iterator[Path]:
    """The first signal unwinds the block. Later ones are dropped, or they would cut the clearing short."""

    def stop(*_: object) -> None:
        for number in before:
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    numbers = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    before = {number: signal.signal(number, stop) for number in numbers}
    # Sockets are made inside it, and their paths must be short, so TMPDIR is not used.
    folder = Path(tempfile.mkdtemp(prefix="vime-rehearsal-", dir="/tmp"))
    try:
        yield folder
    finally:
        try:
            if keep:
                shutil.copytree(folder, keep, symlinks=True, ignore=shutil.ignore_patterns("tmp"))
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            for number, handler in before.items():
                signal.signal(number, handler)
