"""The verdict, which says how a job ended, and the file in which a program leaves it for the supervisor."""

import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self

from .errors import CrashError, JobError, JobStopped
from .storage import read_json, write_whole

_FILE = "verdict.json"  # beside the job.json that the program was given


@dataclass(frozen=True)
class Verdict:
    state: Literal["succeeded", "failed", "stopped"]
    reason: str
    is_crash: bool = False  # a process died or hung, so `restarts` applies

    @classmethod
    def of(cls, error: Exception, node: str = "the head") -> Self:
        """The verdict of a job that `error` has ended. For an unexpected error, it prints the traceback."""
        if isinstance(error, JobStopped):
            return cls("stopped", str(error))
        if isinstance(error, JobError):
            return cls("failed", str(error), isinstance(error, CrashError))
        if isinstance(error, OSError):
            return cls("failed", f"on {node}: {error}")
        traceback.print_exception(error)
        return cls("failed", f"a fault in vime itself, whose traceback is above: {type(error).__name__}: {error}")


def leave_verdict(job_file: Path, verdict: Verdict | None) -> None:
    if verdict:
        write_whole(job_file.with_name(_FILE), json.dumps(asdict(verdict)))


def take_verdict(job_file: Path) -> Verdict | None:
    fields = read_json(path := job_file.with_name(_FILE))
    path.unlink(missing_ok=True)
    return Verdict(**fields) if fields else None


@contextmanager
def reporting_errors(job_file: Path) -> Iterator[None]:
    """Catches any error of the block, and leaves it as the verdict."""
    try:
        yield
    except Exception as error:
        leave_verdict(job_file, Verdict.of(error))
