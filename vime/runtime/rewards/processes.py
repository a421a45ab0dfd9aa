"""Runs a reward function in worker processes, where a timeout can kill it."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from vime.runtime.rewards.base import Score, Scorer
from vime.runtime.rewards.functions import FunctionScorer
from vime.runtime.sample import Sample
from vime.runtime.system.hooks import Hook
from vime.runtime.system.workers.pool import WorkerPool


class ProcessScorer(Scorer):
    """Calls a reward function in a pool of workers. `args` is what the function gets there."""

    def __init__(self, name: str, function: str, size: int, timeout: float | None, args: Any) -> None:
        self.name, self.timeout = name, timeout
        self._pool = WorkerPool(name, partial(_load, function, args), size, preload=type(args).__module__)

    async def score(self, origin: str, args: Any, sample: Sample) -> Score:
        async with self._pool.worker() as worker:
            reply: tuple[Score, dict[str, Any]] = await worker.call(origin, sample, self.timeout)
        score, fields = reply
        vars(sample).update(fields)  # the function may have changed them
        return score

    async def close(self) -> None:
        await self._pool.close()


def _load(function: str, args: Any) -> Callable[[str, Sample], tuple[Score, dict[str, Any]]]:
    scorer, loop = FunctionScorer(Hook.load("reward function", function)), asyncio.new_event_loop()
    return lambda origin, sample: (loop.run_until_complete(scorer.score(origin, args, sample)), vars(sample))
