"""The driver's logging: vime's own lines, and those of the hooks, for the terminal and for logs/job.log."""

import logging
import site
import sys
import sysconfig
from collections.abc import Collection
from contextlib import suppress
from typing import TextIO

from tqdm import tqdm

from vime.runtime.output.paths import Output
from vime.runtime.system.logs import JOB_LOG, Log
from vime.spec.models import Job

step_log = logging.getLogger("vime.steps")  # on a terminal, the progress bar replaces it

# The supervisor copies the driver's stdout and stderr to job.log. This stream goes to the terminal alone.
_terminal: TextIO | None = None


def start_logging(job: Job, terminal: TextIO) -> None:
    """Sends vime's records to the terminal and job.log. Debug records, such as a hook's traceback, go to the log."""
    global _terminal
    _terminal = terminal
    logger = logging.getLogger("vime")
    logger.handlers = [_ToJobLog(Log(Output.of(job).logs / JOB_LOG, job.secrets)), _AboveTheBar(terminal)]
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    # Not a handler of the root logger, which would make a hook's own logging.basicConfig do nothing.
    logging.lastResort = _ForHooks(_hook_packages(job))
    logging.root.setLevel(logging.INFO)


def progress_bar(steps_done: int, num_steps: int) -> tqdm:  # type: ignore[type-arg]
    """A bar of steps, which shows only on a terminal."""
    layout = "step {n}/{total} {bar} {remaining} left{postfix}"
    return tqdm(
        initial=steps_done, total=num_steps, bar_format=layout, file=_terminal, disable=None, dynamic_ncols=True
    )


def _hook_packages(job: Job) -> set[str]:
    return {function.partition(".")[0] for function in job.functions}


class _ToJobLog(logging.Handler):
    def __init__(self, log: Log) -> None:
        super().__init__()
        self.log = log
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        self.log.append(f"{self.format(record)}\n".encode(errors="backslashreplace"))

    def flush(self) -> None:
        self.log.append(b"")


class _AboveTheBar(logging.Handler):
    def __init__(self, terminal: TextIO) -> None:
        super().__init__(logging.INFO)
        self.terminal = terminal

    def emit(self, record: logging.LogRecord) -> None:
        if record.name != step_log.name or not self.terminal.isatty():
            prefix = "vime: warning: " if record.levelno >= logging.WARNING else "vime: "
            with suppress(OSError):  # a terminal or a pipe that has gone must not end the job
                tqdm.write(prefix + record.getMessage(), file=self.terminal)


class _ForHooks(logging.StreamHandler[TextIO]):
    """Prints the records that no handler takes: a user's from INFO, and an installed library's from WARNING."""

    def __init__(self, packages: Collection[str]) -> None:
        super().__init__(sys.stderr)
        self.packages = packages
        self.libraries = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
        self.setFormatter(logging.Formatter(logging.BASIC_FORMAT))

    def emit(self, record: logging.LogRecord) -> None:
        is_users = record.name.partition(".")[0] in self.packages or not record.pathname.startswith(self.libraries)
        if is_users or record.levelno >= logging.WARNING:
            super().emit(record)
