"""The driver's side: hands each sample to an idle worker, and replaces one that has failed."""

import asyncio
import contextlib
import logging
import pickle
import socket
import subprocess
import sys
from typing import Any

from vime.runtime.rewards.base import Score, Scorer
from vime.runtime.rewards.processes.server import HEADER, PAUSE_CLOCK, READY, RESUME_CLOCK, Died, Failure, Start, framed
from vime.runtime.sample import Sample
from vime.runtime.system.errors import JobError

_SERVER = "from vime.runtime.rewards.processes.server import main; main()"

log = logging.getLogger(__name__)


class _Worker:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    async def receive(self) -> Any:
        try:
            (size,) = HEADER.unpack(await self.reader.readexactly(HEADER.size))
            return pickle.loads(await self.reader.readexactly(size))
        except (EOFError, ConnectionError):
            return Died("was killed")

    async def reply_within(self, seconds: float | None) -> Any:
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
        """Returns when the keeper has done so."""
        self.hang_up()
        with contextlib.suppress(OSError):
            await self.reader.read()
        self.writer.transport.abort()


class ProcessScorer(Scorer):
    """Workers start when they are needed. `args` is what the function gets in them."""

    def __init__(self, name: str, function: str, size: int, timeout: float | None, args: Any) -> None:
        self.name, self.function, self.timeout, self.args = name, function, timeout, args
        self._slots = asyncio.Semaphore(size)
        self._server: subprocess.Popen[bytes] | None = None
        self._workers: set[_Worker] = set()
        self._idle: list[_Worker] = []

    async def score(self, origin: str, args: Any, sample: Sample) -> Score:
        try:
            request = framed((origin, sample))
        except Exception as error:  # pickle raises errors of many kinds
            fix = "keep only plain data in its metadata, or set `processes: 0`"
            raise JobError(f"the sample of {origin} cannot be sent to {self.name} ({error}); {fix}") from None
        async with self._slots:
            worker = self._idle.pop() if self._idle else await self._new_worker()
            reply = await self._call(worker, request)
        if isinstance(reply, Died):
            raise JobError(f"{self.name} failed on {origin}: its process {reply.how}")
        if isinstance(reply, Failure):
            log.debug(f"{self.name} raised\n{reply.traceback}")
            raise JobError(reply.message)
        score: Score = reply[0]
        vars(sample).update(reply[1])  # the function may have changed it
        return score

    async def _call(self, worker: _Worker, request: bytes) -> Any:
        reply: Any = Died("")
        try:
            worker.writer.write(request)
            reply = await worker.reply_within(self.timeout)
        except TimeoutError:
            reply = Died(f"was killed at the timeout of {self.timeout:g} s")
        finally:  # also when the episode is cancelled, which leaves the call running
            if isinstance(reply, Died):
                await self._end(worker)
            else:
                self._idle.append(worker)
        return reply

    async def _new_worker(self) -> _Worker:
        """Returns a worker that has imported the function, which does not count towards the timeout."""
        if self._server is None or self._server.poll() is not None:
            self._start_server()
        ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(BrokenPipeError):  # a dead server shows as a dead worker
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        self._workers.add(worker := _Worker(*await asyncio.open_unix_connection(sock=ours)))
        worker.writer.write(framed(Start(self.function, sys.path, self.args)))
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
            command = [sys.executable, "-P", "-c", _SERVER, str(theirs.fileno()), type(self.args).__module__]
            self._server = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], process_group=0
            )

    async def _end(self, worker: _Worker) -> None:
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
