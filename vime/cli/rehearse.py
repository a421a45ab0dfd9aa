"""`vime rehearse`."""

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

import yaml

from vime.cli.common import add_overrides, require_extra
from vime.cli.findings import checked_specs
from vime.rehearsal.cpu import hide_torch_npu
from vime.rehearsal.on_device.command import PARTS, rehearse_on_device
from vime.runtime.system.errors import JobError
from vime.runtime.system.storage import read_json
from vime.spec import InputError
from vime.spec.job_file import JobFile
from vime.spec.models import Job

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", metavar="SPEC", help="a spec, or the job.json of a generated folder")
    parser.add_argument(
        "--on-device",
        action="store_true",
        help="check and time the job and each fast path on this node's own devices, and write a report",
    )
    parser.add_argument(
        "--only", action="append", choices=PARTS, help="with --on-device: run only this part (repeatable)"
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="DIR", help="with --on-device: where the report and a relative --keep go"
    )
    parser.add_argument(
        "--call-reward-url", action="store_true", help="send samples to the job's reward URL, not to a stand-in"
    )
    parser.add_argument(
        "--replies", type=Path, metavar="FILE", help="for tools or an agent: the model's first replies, as a YAML list"
    )
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keep the derived specs, logs and results in this new folder"
    )
    add_overrides(parser)


def run(args: argparse.Namespace) -> int:
    if (args.only or args.output) and not args.on_device:
        raise InputError(f"{'--only' if args.only else '--output'} needs --on-device", exit_code=2)
    if args.call_reward_url and args.only and "inputs" not in args.only:
        raise InputError("only the part `inputs` calls the reward; add --only inputs", exit_code=2)
    job = _read_job(args.spec, args.overrides)
    if args.replies and not job.rollout.has_conversations:
        raise InputError("--replies needs a job with rollout.tools or rollout.agent", exit_code=2)
    if job.runtime == "upstream":
        raise InputError(
            "upstream's train.py runs only on NPUs; add --set runtime=bundled to rehearse the job on vime's runtime"
        )
    if not args.on_device:  # which puts what is missing in its report
        require_extra("runtime")
    keep = args.keep and (args.output or Path()) / args.keep
    if keep and os.path.lexists(keep):
        raise InputError(f"{args.keep} exists already; give --keep a new folder", exit_code=2)
    args.replies = args.replies and args.replies.absolute()
    name, start = job.name, time.monotonic()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        with _temporary_folder(keep) as folder:
            _say(f"rehearsing {name} in {folder}")
            results = _rehearse(job, folder, args)
    except (JobError, OSError) as error:
        logs = f"The logs are in {args.keep}" if args.keep else "To keep the logs, add --keep DIR"
        raise InputError(f"the rehearsal of {name} failed: {error}\n{logs}") from None
    print(f"\n{results}\n")
    print(f"{name} passed its rehearsal in {time.monotonic() - start:.0f} s")
    return 0


def _read_job(path: str, overrides: list[str]) -> Job:
    """Lints a spec or a job.json. A node may have only the generated folder."""
    if not (os.path.isfile(path) and "format_version" in read_json(Path(path))):
        return checked_specs([path], overrides)[0].job
    job = JobFile.read(path).job
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix=f"{job.name}-", suffix=".yaml") as spec:
        yaml.safe_dump(job.model_dump(mode="json", exclude_none=True), spec, sort_keys=False)
        spec.flush()
        return checked_specs([spec.name], overrides)[0].job


def _rehearse(job: Job, folder: Path, args: argparse.Namespace) -> str:
    if args.on_device:
        if not job.trains:
            raise InputError("--on-device checks training, and this job has 0 steps; add --set train.steps=1")
        return rehearse_on_device(
            job, folder, args.output or Path(), args.only or PARTS, args.call_reward_url, _say, args.replies
        )
    hide_torch_npu(folder)
    from vime.rehearsal.rehearse import rehearse

    table = rehearse(job, folder, args.call_reward_url, _say, args.replies)
    return table.render(min(shutil.get_terminal_size((110, 0)).columns, 120))


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _copy(folder: Path, keep: Path) -> None:
    """Copies the results with a new folder's mode, so that the user can read what root wrote in a container."""
    keep.mkdir(parents=True)
    mode = keep.stat().st_mode
    shutil.copytree(folder, keep, symlinks=True, ignore=shutil.ignore_patterns("tmp"), dirs_exist_ok=True)
    keep.chmod(mode)


@contextlib.contextmanager
def _temporary_folder(keep: Path | None) -> Iterator[Path]:
    """Makes the rehearsal's folder. The first signal interrupts, and later ones are ignored during the clean-up."""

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
                _copy(folder, keep)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            for number, handler in before.items():
                signal.signal(number, handler)
