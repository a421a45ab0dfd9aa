"""Progress reports from a job's processes to their node's supervisor, which uses them to detect a hang."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .environment import PROGRESS_FILE, SCRATCH_VARIABLE

_last = ("", 0.0)
_last_of_main_thread = ""
_waits: list[str] = []


def report_progress(activity: str) -> None:
    """Reports that a load, a sample, a micro-batch or a save begins or ends. A later hang names `activity`."""
    global _last, _last_of_main_thread
    if threading.current_thread() is threading.main_thread():
        _last_of_main_thread = activity
    now = time.monotonic()
    if (folder := os.environ.get(SCRATCH_VARIABLE)) and (activity != _last[0] or now - _last[1] > 0.2):
        _last = (activity, now)
        # Overwritten in place: emptying the file first takes fifty times as long, and hooks report often.
        descriptor = os.open(os.path.join(folder, PROGRESS_FILE), os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.ftruncate(descriptor, os.write(descriptor, activity.encode(errors="replace")))
        finally:
            os.close(descriptor)


def report_background_work_done() -> None:
    """Repeats the main thread's last report, so that a later hang is not blamed on another thread's finished work."""
    report_progress(_last_of_main_thread)


@contextmanager
def waiting_for(activity: str) -> Iterator[None]:
    """Names the driver's work in this block, so that a hang is not blamed only on an episode that reported later."""
    _waits.append(activity)
    try:
        yield
    finally:
        _waits.remove(activity)


def current_waits() -> list[str]:
    return _waits.copy()


@contextmanager
def growth_as_progress(folder: Path) -> Iterator[None]:
    """Reports progress while the folder grows, for a long write by a library."""
    is_over = threading.Event()

    def watch() -> None:
        before = 0
        while not is_over.wait(10):
            with suppress(OSError):
                if (size := sum(path.stat().st_size for path in folder.iterdir())) != before:
                    report_progress(f"writing {folder}")
                before = size

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
