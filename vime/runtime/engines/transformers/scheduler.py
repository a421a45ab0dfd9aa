"""Decides when waiting requests join the running batch, and pauses between two decoding steps."""

import asyncio
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vime.runtime.engines.transformers.decoding import Batch, Sequence

# A step's requests come in a burst. They start together, once none has come for this long.
QUIET_SECONDS = 0.02


class BatchScheduler:
    """Runs the decoding loop. With `is_continuous`, requests join a running batch, or else they wait for its end.

    Rounding depends on a batch's members, so only whole batches give the same last bits in every run.
    """

    def __init__(self, model: Any, max_num_seqs: int, is_continuous: bool) -> None:
        self.max_num_seqs, self.is_continuous = max_num_seqs, is_continuous
        self.batch = Batch(model, [])
        self.waiting: deque[Sequence] = deque()
        self.is_paused = False
        self._last_event = 0.0
        self._has_work = asyncio.Event()
        self._model_thread = ThreadPoolExecutor(1)

    async def on_model_thread(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs everything that touches the model or the cache, in order."""
        return await asyncio.get_running_loop().run_in_executor(self._model_thread, function, *args)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        self._last_event = time.monotonic()
        self._has_work.set()

    async def pause(self) -> None:
        """Returns when the current decoding step has ended and the cache is dropped."""
        self.is_paused = True
        await self.on_model_thread(self.batch.drop_cache)

    def resume(self) -> None:
        self.is_paused = False
        self._has_work.set()

    async def run(self) -> None:
        while True:
            if self.is_paused or not (self.batch.sequences or self.waiting):
                self._has_work.clear()
                await self._has_work.wait()
            elif (arrivals := self._admit()) or self.batch.sequences:
                await self.on_model_thread(self._step, arrivals)
                if not self.is_continuous:  # the next turns of the batch's last responses are on their way
                    self._last_event = time.monotonic()
            else:
                await asyncio.sleep(QUIET_SECONDS / 4)

    def _admit(self) -> list[Sequence]:
        if self.batch.sequences and not self.is_continuous:
            return []
        count = min(len(self.waiting), room := self.max_num_seqs - len(self.batch.sequences))
        if count < room and time.monotonic() - self._last_event < QUIET_SECONDS:
            return []
        # Each admission costs a forward pass and a copy of the cache, so a queue moves in parts of a batch.
        if count < min(len(self.waiting), self.max_num_seqs // 4):
            return []
        return [self.waiting.popleft() for _ in range(count)]

    def _step(self, arrivals: list[Sequence]) -> None:
        sequences = self.batch.sequences + arrivals
        try:
            self.batch.step(arrivals)
        except Exception:
            traceback.print_exc()
            self.batch.sequences = []
            self.batch.drop_cache()
            for sequence in sequences:
                sequence.finish_reason = sequence.finish_reason or "error"
                sequence.on_finish()
