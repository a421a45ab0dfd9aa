"""Reads and writes files on shared storage, which may stall for a while."""

import ctypes
import errno
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

_CLOSE_ON_EXEC = 1
# An NFS server that has failed over takes up to 90 s to serve its clients again.
STORAGE_PATIENCE_SECONDS = 100.0
# What NFS, Lustre, CephFS and FUSE mounts return while their server is unavailable.
_STALL_ERRORS = {
    *(errno.ESTALE, errno.EIO, errno.EREMOTEIO, errno.ETIMEDOUT, errno.EAGAIN, errno.ESHUTDOWN),
    *(errno.ENOTCONN, errno.ECONNRESET, errno.ECONNABORTED),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
}

T = TypeVar("T")


class StorageError(OSError):
    """Storage has been unavailable for longer than a job waits. The text is a whole message for the user."""


def is_stall(error: OSError) -> bool:
    """Whether the error is a temporary failure of the storage, unlike a missing file or a full disk."""
    return error.errno in _STALL_ERRORS


def retry_storage(path: Path, operation: Callable[[], T]) -> T:
    """Returns the result of `operation`, which reads or writes `path`, and calls it again while storage stalls.

    The operation must be safe to repeat after it has done a part of its work, and must open its files itself,
    since a stale handle stays stale. Any other error is raised at once. After STORAGE_PATIENCE_SECONDS, a stall
    becomes a StorageError. This blocks the thread, and an event loop on it.
    """
    deadline, pause = time.monotonic() + STORAGE_PATIENCE_SECONDS, 0.01
    while True:
        try:
            return operation()
        except OSError as error:
            if not is_stall(error):
                raise
            if time.monotonic() > deadline:
                raise StorageError(
                    f"{path} has been out of reach for {STORAGE_PATIENCE_SECONDS:g} s ({error.strerror}); "
                    "check its storage, and then start the job again"
                ) from None
        time.sleep(pause)
        pause = min(2 * pause, 1)


def write_whole(path: Path, text: str, mode: int = 0o666) -> None:
    """Replaces the file atomically: a reader sees the old one or the new one. Waits for storage that stalls."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")

    def create(name: str, flags: int) -> int:
        return os.open(name, flags, mode)

    def write() -> None:
        try:
            with open(partial, "w", encoding="utf-8", errors="backslashreplace", opener=create) as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)

    retry_storage(path, write)


def read_json(path: Path) -> dict[str, Any]:
    """The file's map; empty if there is no such file, or it holds no map. A failed read raises OSError."""
    try:
        data = json.loads(retry_storage(path, path.read_bytes))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return {}
    return data if isinstance(data, dict) else {}


def memory_file(label: str) -> int:
    """Opens a nameless file in memory. conda's Python is built without os.memfd_create."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
