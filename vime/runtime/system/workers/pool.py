"""The driver's side: lends out idle workers, and replaces one that has failed."""

import asyncio
import contextlib
import pickle
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from ..errors import JobError
from . import server
from .server import HEADER, PAUSE_CLOCK, READY, RESUME_CLOCK, Died, Failure, Setup, framed

_SERVER = f"from {server.__name__} import main; main()"


class Worker:
    def __init__(self, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.name, self.reader, self.writer = name, reader, writer
        self.is_reusable = True  # or else it is killed when it is given back

    async def call(self, origin: str, sample: Any, timeout: float | None = None) -> Any:
        """Returns what the worker's function returns for `(origin, sample)`, or raises JobError."""
        try:
            request = framed((origin, sample))
        except Exception as error:  # pickle raises errors of many kinds
            fix = "keep only plain data in its metadata"
            raise JobError(f"the sample of {origin} cannot be sent to {self.name} ({error}); {fix}") from None
        self.is_reusable = False  # a cancelled episode leaves the call running
        self.writer.write(request)
        try:
            reply = await self._reply_within(timeout)
        except TimeoutError:
            reply = Died(f"was killed at the timeout of {timeout:g} s")
        if isinstance(reply, Died):
            raise JobError(f"{self.name} failed on {origin}: its process {reply.how}")
        self.is_reusable = True
        if isinstance(reply, Failure):
            raise reply.logged(self.name)
        return reply

    async def receive(self) -> Any:
        try:
            (size,) = HEADER.unpack(await self.reader.readexactly(HEADER.size))
            data = await self.reader.readexactly(size)
        except (EOFError, ConnectionError):
            return Died("was killed")
        try:
            return pickle.loads(data)
        except Exception as error:  # pickle raises errors of many kinds
            return Failure(f"{self.name} left a value on its sample that cannot be read back: {error}")

    async def _reply_within(self, seconds: float | None) -> Any:
        """Raises TimeoutError. The time between a worker's pause and resume does not count."""
        clock, num_pauses = asyncio.get_running_loop().time, 0
        while True:
            start = clock()
            message = await asyncio.wait_for(self.receive(), None if num_pauses else seconds)
            if message not in (PAUSE_CLOCK, RESUME_CLOCK):
                return message
            if seconds is not None and not num_pauses:
                seconds -= clock() - start
            num_pauses += 1 if message == PAUSE_CLOCK else -1

    def hang_up(self) -> None:
        """Tells the keeper to kill everything below it."""
        with contextlib.suppress(OSError):
            self.writer.transport.get_extra_info("socket").shutdown(socket.SHUT_WR)

    async def end(self) -> None:
        """Kills the worker and all that it has started, and waits until they are gone."""
        self.hang_up()
        with contextlib.suppress(OSError):
            await self.reader.read()
        self.writer.transport.abort()


class WorkerPool:
    """Up to `size` workers, which start when they are needed.

    Each calls `load()` once, for the function that it runs. The fork server imports the module `preload` for all.
    """

    def __init__(
        self,
        name: str,
        load: Callable[[], Callable[[str, Any], Any]],
        size: int,
        preload: str,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.name, self.load, self.preload, self.env = name, load, preload, env
        self._slots = asyncio.Semaphore(size)
        self._server: subprocess.Popen[bytes] | None = None
        self._workers: set[Worker] = set()
        self._idle: list[Worker] = []

    @contextlib.asynccontextmanager
    async def worker(self) -> AsyncIterator[Worker]:
        """Lends a worker that has loaded its function, so that loading counts towards no timeout."""
        async with self._slots:
            worker = self._idle.pop() if self._idle else await self._new_worker()
            try:
                yield worker
            finally:
                if worker.is_reusable:
                    self._idle.append(worker)
                else:
                    await self._end(worker)

    async def _new_worker(self) -> Worker:
        if self._server is None or self._server.poll() is not None:
            self._start_server()
        ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(BrokenPipeError):  # a dead server shows as a dead worker
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        self._workers.add(worker := Worker(self.name, *await asyncio.open_unix_connection(sock=ours)))
        worker.writer.write(framed(Setup(self.load, sys.path)))
        reply = None
        try:
            reply = await worker.receive()
        finally:
            if reply != READY:
                await self._end(worker)
        if reply != READY:
            raise JobError(reply.message if isinstance(reply, Failure) else f"importing {self.name} {reply.how}")
        return worker

    def _start_server(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            # A new interpreter: a fork would inherit the locks of Ray's threads. Ctrl-C does not reach its group.
            command = [sys.executable, "-P", "-c", _SERVER, str(theirs.fileno()), self.preload]
            self._server = subprocess.Popen(
                command, env=self.env, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], process_group=0
            )

    async def _end(self, worker: Worker) -> None:
        self._workers.discard(worker)
        await worker.end()

    async def close(self) -> None:
        idle, self._idle = self._idle, []
        for worker in self._workers.difference(idle):  # its call is still reading, and does the rest
            worker.hang_up()
        await asyncio.gather(*map(self._end, idle))
        if self._server:
            self._control.close()
            self._server.kill()
            self._server.wait()
            self._server = None
