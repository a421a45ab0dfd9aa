"""The processes' side: the fork server, a worker's keeper, and the worker."""

import contextlib
import importlib
import logging
import os
import pickle
import select
import signal
import socket
import struct
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import IO, Any, NamedTuple, NoReturn

from ..errors import JobError
from ..processes import adopt_orphans, describe_exit, end_descendants, exit_at_once

# Wraps vime's own work within a call, such as loading the tokenizer. A worker leaves it out of the timeout.
UNTIMED: ContextVar[Callable[[], contextlib.AbstractContextManager[Any]]] = ContextVar(
    "untimed", default=contextlib.nullcontext
)

HEADER = struct.Struct("<Q")  # a message's size
READY, PAUSE_CLOCK, RESUME_CLOCK = "ready", "pause", "resume"


class Setup(NamedTuple):
    """The first message to a worker: how to load its function."""

    load: Callable[[], Callable[[str, Any], Any]]
    import_path: list[str]


class Failure(NamedTuple):
    message: str
    traceback: str = ""

    @classmethod
    def of(cls, error: JobError) -> "Failure":
        return cls(str(error), "".join(traceback.format_exception(error.__context__ or error)))

    def logged(self, name: str) -> JobError:
        """In the driver: writes the traceback to the job's log, and returns the error to raise."""
        logging.getLogger(__name__).debug(f"{name} raised\n{self.traceback}")
        return JobError(self.message)


class Died(NamedTuple):
    how: str


def framed(message: Any) -> bytes:
    data = pickle.dumps(message)
    return HEADER.pack(len(data)) + data


def main() -> None:
    """Forks a keeper for each socket that the driver sends, until the driver closes its own."""
    control = socket.socket(fileno=int(sys.argv[1]))
    importlib.import_module(sys.argv[2])  # or each worker would import it
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the keepers
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            connection.set_inheritable(False)
            if not os.fork():
                control.close()
                _run_and_exit(_keep, connection)


def _run_and_exit(run: Callable[[socket.socket], None], connection: socket.socket) -> NoReturn:
    try:
        run(connection)
    except ConnectionError:  # the driver is gone
        pass
    except BaseException:
        traceback.print_exc()
        exit_at_once(1)
    exit_at_once(0)


def _keep(connection: socket.socket) -> None:
    """Runs a keeper: forks the worker, and kills all its descendants when it exits or the driver disconnects."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    adopt_orphans()  # so that not even a daemon escapes
    if not (worker := os.fork()):
        _run_and_exit(_work, connection)

    def kill_at_hangup() -> None:
        hangup = select.poll()
        hangup.register(connection, select.POLLRDHUP)
        hangup.poll()
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL)

    threading.Thread(target=kill_at_hangup, daemon=True).start()
    while (ended := os.wait())[0] != worker:
        pass
    end_descendants()
    connection.sendall(framed(Died(describe_exit(os.waitstatus_to_exitcode(ended[1])))))


def _work(connection: socket.socket) -> None:
    """Runs a worker: loads the function, and then answers one call after another."""
    os.setpgid(0, 0)  # a function that signals its own group must not reach the keepers
    logging.basicConfig(format="%(message)s")
    stream = connection.makefile("rb")
    if (setup := _receive(stream)) is None:
        return
    sys.path[:] = setup.import_path
    try:
        function = setup.load()
    except JobError as error:
        connection.sendall(framed(Failure(str(error))))
        return
    UNTIMED.set(partial(_untimed, connection))
    connection.sendall(framed(READY))
    while request := _receive(stream):
        reply = _reply(function, *request)
        for printed in (sys.stdout, sys.stderr):
            printed.flush()  # a worker ends by being killed
        connection.sendall(reply)


@contextlib.contextmanager
def _untimed(connection: socket.socket) -> Iterator[None]:
    connection.sendall(framed(PAUSE_CLOCK))
    try:
        yield
    finally:
        connection.sendall(framed(RESUME_CLOCK))


def _reply(function: Callable[[str, Any], Any], origin: str, sample: Any) -> bytes:
    try:
        result = function(origin, sample)
    except JobError as error:
        return framed(Failure.of(error))
    try:
        return framed(result)
    except Exception as error:  # pickle raises errors of many kinds
        return framed(Failure(f"a value on the sample of {origin} cannot be sent back from its worker: {error}"))


def _receive(stream: IO[bytes]) -> Any:
    header = stream.read(HEADER.size)
    return pickle.loads(stream.read(*HEADER.unpack(header))) if header else None
