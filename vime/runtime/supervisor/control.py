"""How an operator reaches a supervisor: signals, stop.sh and --detach."""

import contextlib
import os
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable

from ..system.errors import JobError
from ..system.processes import is_alive
from .config import NodeConfig

_CAUSES: dict[int, str] = {
    signal.SIGTERM: "was asked to stop (stop.sh or SIGTERM)",
    signal.SIGINT: "was interrupted (Ctrl-C or SIGINT)",
    signal.SIGHUP: "lost its terminal (SIGHUP)",
}


class StopRequest:
    """Records stop signals. SIGTERM and SIGHUP ask to save and stop, even if repeated. SIGINT asks to stop now."""

    def __init__(self, node: str) -> None:
        self.node = node
        self.reason: str | None = None
        self.is_urgent = False
        for number in _CAUSES:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # start.sh holds it back until here

    def _on_signal(self, number: int, _frame: object) -> None:
        self.is_urgent |= number == signal.SIGINT
        self.reason = self.reason or f"{self.node} {_CAUSES[number]}"


def _socket_name(config: NodeConfig) -> str:
    """Names an abstract socket, which leaves no file behind and gives a caller the listener's process id."""
    return f"\0vime:{config.ports['supervisor']}:{config.job['name']}:{config.node}"[:107]


def _peer(connection: socket.socket) -> tuple[int, int]:
    """The ids of the process at the other end, and of its user."""
    pid, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, user


class StopSocket:
    """The socket through which stop.sh finds this process and gets its messages. It also refuses a second start."""

    def __init__(self, config: NodeConfig) -> None:
        self._listener = socket.socket(socket.AF_UNIX)
        self._callers: list[socket.socket] = []
        try:
            self._listener.bind(_socket_name(config))
        except OSError:
            self._listener.close()
            raise JobError(f"{config.job['name']} is already running on {config.node}; its stop.sh stops it") from None
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)

    def send(self, line: str) -> None:
        """Sends a line to every stop.sh without blocking. One that has exited, or does not read, misses it."""
        with contextlib.suppress(OSError):
            while True:
                caller = self._listener.accept()[0]
                if os.geteuid() == (user := _peer(caller)[1]) or user == 0:
                    self._callers.append(caller)
                else:
                    caller.close()
        for caller in self._callers:
            with contextlib.suppress(OSError):
                caller.send(line.encode(errors="replace"), socket.MSG_DONTWAIT)

    def close(self) -> None:
        for each in (self._listener, *self._callers):
            each.close()


def stop(config: NodeConfig, is_urgent: bool = False) -> str:
    """Signals the node's supervisor, and prints its messages until it has exited."""
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(_socket_name(config))
        except ConnectionRefusedError:
            return f"{config.job['name']} is not running on {config.node}"
        pid, user = _peer(connection)
        if pid == 0:
            raise JobError("the job runs in a container that this shell cannot see into; stop that container")
        try:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGINT if is_urgent else signal.SIGTERM)
        except PermissionError:
            raise JobError(f"the job belongs to user {user}; run stop.sh as that user") from None
        with contextlib.suppress(OSError), connection.makefile(encoding="utf-8", errors="replace") as lines:
            print(f"waiting for {config.job['name']} to stop on {config.node}", file=sys.stderr, flush=True)
            for line in lines:
                print(line, end="", file=sys.stderr, flush=True)
    while is_alive(pid):
        time.sleep(0.1)
    return f"{config.job['name']} has stopped on {config.node}"


def detach() -> Callable[[], None]:
    """Forks into the background. The parent exits when the child calls the result, so the user sees a refusal."""
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        is_started = os.read(reader, 1)
        os._exit(0 if is_started else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) & 0xFF)
    os.close(reader)
    os.setsid()

    def release() -> None:
        sys.stdout.flush()
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in range(3):
            os.dup2(nowhere, descriptor)
        with contextlib.suppress(BrokenPipeError):
            os.write(writer, b"!")

    return release
