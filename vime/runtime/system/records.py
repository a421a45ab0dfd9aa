"""The small files that a job's processes share: the lock, the owner and the status."""

import errno
import fcntl
import json
import os
import time
from pathlib import Path
from typing import Any

from .errors import JobError
from .storage import StorageError, read_json, retry_storage, write_whole

LOCK = ".lock"
OWNER = ".attempt"  # the id of the start that may write to the output
STATUS = "status.json"
CHECKPOINTS = "checkpoints"
BEACON = ".head"  # under a platform, the folder in which the head tells the other nodes where it is
LAUNCH = "launch"  # the folder that `vime run` compiles into


def read_status(output: Path) -> dict[str, Any]:
    return read_json(output / STATUS)


def update_status(output: Path, **fields: Any) -> None:
    status = {"state": "starting", "step": 0, "reason": None} | read_status(output) | fields
    write_whole(output / STATUS, json.dumps(status, indent=2, ensure_ascii=False) + "\n")


def lock_output(output: Path) -> int:
    """Locks the output, and returns the descriptor. The kernel releases the lock whenever the process exits."""

    def lock() -> int:
        output.mkdir(parents=True, exist_ok=True)
        with open(os.open(output / LOCK, os.O_RDWR | os.O_CREAT, 0o666), "rb") as file:
            for _ in range(20):  # `is_locked` holds it for an instant
                if _try_lock(file.fileno(), fcntl.LOCK_EX):
                    return os.dup(file.fileno())  # the lock lasts until the last copy is closed
                time.sleep(0.05)
        raise JobError(f"another start of this job is writing to {output}; stop it, or change name or output_root")

    try:
        return retry_storage(output, lock)
    except StorageError:
        raise
    except OSError as error:
        raise JobError(f"cannot write and lock {output}: {error.strerror}; check output_root") from None


def is_locked(output: Path) -> bool:
    def probe() -> bool:
        with open(output / LOCK, "rb") as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)

    try:
        return retry_storage(output / LOCK, probe)
    except FileNotFoundError:
        return False


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def claim(output: Path, attempt: str) -> None:
    """Marks the output as this attempt's. An attempt is one start of the head's supervisor."""
    write_whole(output / OWNER, attempt)


def owns(output: Path, attempt: str) -> bool:
    """Whether the output shows this attempt's claim. A failed read raises OSError."""
    try:
        return retry_storage(output / OWNER, (output / OWNER).read_text) == attempt
    except (FileNotFoundError, NotADirectoryError):
        return False


def is_taken_over(output: Path, attempt: str) -> bool:
    """Whether a later start has replaced this one's claim, as it can once shared storage has expired the lock."""

    def read_claim() -> str:
        try:
            return (output / OWNER).read_text()
        except FileNotFoundError:  # it was there, so this is a stall too: a mount that has dropped may return
            raise OSError(errno.ESTALE, "it was deleted, moved or unmounted") from None

    return retry_storage(output, read_claim) != attempt


def require_ownership(output: Path, attempt: str) -> None:
    if is_taken_over(output, attempt):
        raise JobError(f"a later start has taken over {output}, so this one writes no more")
