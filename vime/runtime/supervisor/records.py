"""The small files that a job's processes share: the lock, the owner, the status and a step's verdict."""

import fcntl
import json
import os
import time
from pathlib import Path
from typing import Any

from .verdict import Verdict, failure

LOCK = ".lock"
OWNER = ".attempt"
STATUS = "status.json"
CHECKPOINTS = "checkpoints"
LAUNCH = "launch"  # the folder that `vime run` compiles into
_VERDICT = "verdict.json"


def write_whole(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, and never a part."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(partial, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or unreadable."""
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return data if isinstance(data, dict) else {}


def update_status(output: Path, **fields: Any) -> None:
    status = {"state": "starting", "step": 0, "reason": None} | read_json(output / STATUS) | fields
    write_whole(output / STATUS, json.dumps(status, indent=2, ensure_ascii=False) + "\n")


def leave_verdict(job_file: Path, verdict: Verdict) -> None:
    """How a step that was given `job_file` tells its parent the way that it ended."""
    write_whole(job_file.with_name(_VERDICT), json.dumps(verdict.as_dict()))


def take_verdict(job_file: Path) -> Verdict | None:
    path = job_file.with_name(_VERDICT)
    fields = read_json(path)
    path.unlink(missing_ok=True)
    return Verdict(**fields) if fields else None


def lock_output(output: Path) -> int:
    """Returns the descriptor that holds the lock. The kernel frees it when its holder dies, however that is."""
    try:
        output.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(output / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        for _ in range(20):  # `is_locked` holds it for an instant
            if _try_lock(descriptor, fcntl.LOCK_EX):
                return descriptor
            time.sleep(0.05)
    except OSError as error:
        raise failure(f"cannot write and lock {output}: {error.strerror}; check output_root") from None
    os.close(descriptor)
    raise failure(f"another start of this job is writing to {output}; stop it, or change name or output_root")


def is_locked(output: Path) -> bool:
    try:
        with open(output / LOCK, "rb") as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def claim(output: Path, attempt: str) -> None:
    write_whole(output / OWNER, attempt)


def owns(output: Path, attempt: str) -> bool:
    """False once a later start has taken over, which it can when shared storage has expired this one's lock."""
    try:
        return (output / OWNER).read_text() == attempt
    except OSError:
        return False
