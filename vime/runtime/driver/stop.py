"""How the driver notices a stop request, even while many blocking hooks wait to run, and how that ends its waits."""

import asyncio
import contextvars
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

from vime.runtime.rollout.session import CALLING_SESSION
from vime.runtime.system.errors import JobStopped

POLL_SECONDS = 0.02
TURN_SECONDS = 0.25  # after a stop request, episodes and the driver take turns of this length

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


@dataclass(frozen=True)
class Stop:
    """Lets a stop request interrupt the driver's waits."""

    request: asyncio.Event
    patience: float  # seconds

    async def cancels(self, work: Awaitable[T]) -> T:
        """Returns the work's result. At a stop request, cancels the work and raises JobStopped."""
        return await self._race(work, patience=0)

    async def cancels_after_patience(self, work: Awaitable[T]) -> T:
        """The same, but after a stop request the work still has `patience` to finish."""
        return await self._race(work, self.patience)

    async def _race(self, work: Awaitable[T], patience: float) -> T:
        working, stopping = asyncio.ensure_future(work), asyncio.ensure_future(self.request.wait())
        try:
            await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
            if patience:
                await asyncio.wait([working], timeout=patience)
            if working.done() and (patience or not self.request.is_set()):
                return working.result()
            raise JobStopped
        finally:
            stopping.cancel()
            working.cancel()


class StoppableLoop(asyncio.SelectorEventLoop):
    """Sets `stop_request` once `stop_file` exists.

    A loop runs every callback that is ready before any new one, so a stop would wait for each blocking hook in its
    queue. From the stop on, the episodes therefore take turns with the rest of the driver, which goes first and
    usually cancels them. They are not simply held back: with train.overlap, a stop waits a while for their samples.
    """

    def __init__(self, stop_file: Path) -> None:
        super().__init__()
        self.stop_request, self._stop_file = asyncio.Event(), stop_file
        self._looked_at = self._drivers_turn_until = -math.inf
        self._episodes_seconds = 0.0  # for which they have kept the loop busy since the driver's last turn
        self._poll()

    def call_soon(
        self, callback: Callable[[*Ts], object], *args: *Ts, context: contextvars.Context | None = None
    ) -> asyncio.Handle:
        """Makes an episode's callbacks give way to a stop. The tasks that a hook creates count as its episode's."""
        if context is not None and CALLING_SESSION in context:
            return super().call_soon(self._run_in_turn, callback, args, context, context=context)
        return super().call_soon(callback, *args, context=context)

    def _run_in_turn(
        self, callback: Callable[..., object], args: tuple[Any, ...], context: contextvars.Context
    ) -> None:
        self._look_for_stop()
        if not self.stop_request.is_set():
            callback(*args)
        elif (start := self.time()) < self._drivers_turn_until:
            self.call_at(self._drivers_turn_until, self._run_in_turn, callback, args, context, context=context)
        else:
            callback(*args)
            self._episodes_seconds += self.time() - start
            if self._episodes_seconds > TURN_SECONDS:
                self._begin_drivers_turn()

    def _begin_drivers_turn(self) -> None:
        self._drivers_turn_until, self._episodes_seconds = self.time() + TURN_SECONDS, 0.0

    def _poll(self) -> None:
        self._look_for_stop()
        if not self.stop_request.is_set():
            self.call_later(POLL_SECONDS, self._poll)

    def _look_for_stop(self) -> None:
        if not self.stop_request.is_set() and (now := self.time()) - self._looked_at > POLL_SECONDS / 2:
            self._looked_at = now
            if self._stop_file.exists():
                self.stop_request.set()
                self._begin_drivers_turn()
