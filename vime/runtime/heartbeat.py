"""How any process of a job tells its node's supervisor that it is not stuck."""

import os
import time

from vime.runtime.supervisor.plan import PROGRESS_FILE, SCRATCH_VARIABLE

_last = ("", 0.0)


def report_progress(activity: str) -> None:
    """Call when a load, a sample, a micro-batch or a save begins or ends. A stall is blamed on `activity`."""
    global _last
    now = time.monotonic()
    if (folder := os.environ.get(SCRATCH_VARIABLE)) and (activity != _last[0] or now - _last[1] > 0.2):
        _last = (activity, now)
        # Overwritten in place: emptying the file first takes fifty times as long, and hooks report often.
        descriptor = os.open(os.path.join(folder, PROGRESS_FILE), os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.ftruncate(descriptor, os.write(descriptor, activity.encode(errors="replace")))
        finally:
            os.close(descriptor)
