"""Starts processes, and ends those that this one started, by their ids."""

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl


def spawn(
    command: Sequence[str],
    env: Mapping[str, str] | None = None,
    output: IO[bytes] | int | None = None,
    orphan_signal: int = signal.SIGKILL,
) -> subprocess.Popen[bytes]:
    """A child in its own session, out of reach of the terminal's Ctrl-C, that does not outlive this thread."""
    return subprocess.Popen(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
        preexec_fn=lambda: signal_when_orphaned(orphan_signal),
    )


def signal_when_orphaned(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)


def adopt_orphans() -> None:
    """From now on, whatever the children leave behind stays a descendant of this process."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(root: int) -> list[int]:
    children = defaultdict(list)
    for entry in os.listdir("/proc"):
        if entry.isdecimal() and (fields := _stat(int(entry))):
            children[int(fields[1])].append(int(entry))
    found = list(children[root])
    for pid in found:
        found += children[pid]
    return found


def is_alive(pid: int) -> bool:
    return _stat(pid)[:1] not in ([], ["Z"])


def _stat(pid: int) -> list[str]:
    """The fields after the command's name: state, parent, and so on."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return []


def end_descendants(patience: float = 60) -> None:
    """Kills and reaps them all. One that is stuck in a driver call may outlast the patience."""
    deadline = time.monotonic() + patience
    while (pids := descendants(os.getpid())) and time.monotonic() < deadline:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed (SIGKILL, which is also how the kernel answers a lack of memory)"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"


def log_tail(path: Path, num_lines: int = 15) -> str:
    with open(path, "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 16384, 0))
        lines = file.read().decode(errors="replace").splitlines()
    return "\n".join(f"  | {line[:300]}" for line in [line for line in lines if line.strip()][-num_lines:])
