"""The driver's handle on all ranks of the trainer."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any

from vime.runtime.algorithm.batch import Floats, UpdateResult
from vime.runtime.algorithm.step import Shares
from vime.runtime.errors import CrashError
from vime.runtime.placement import Actor
from vime.spec.job_file import JobFile


class TrainerGroup:
    def __init__(self, compiled: JobFile) -> None:
        self.compiled = compiled
        slots = enumerate(compiled.layout.trainer)
        self.actors = [Actor(f"trainer rank {rank}", compiled, slot.node, num_devices=1) for rank, slot in slots]
        self.replicas: list[int] = []

    async def create(self) -> None:
        """Starts the processes, which take nothing of their devices yet."""
        rank_class = "vime.runtime.trainers.rank:TrainerRank"
        await _all(actor.create(rank_class, self.compiled, rank) for rank, actor in enumerate(self.actors))

    async def start(self) -> None:
        self.replicas = await self.call("start", self.actors[0].address)

    async def call(self, method: str, *args: Any) -> list[Any]:
        """A method of TrainerRank, on every rank."""
        return await _all(actor.call(method, *args) for actor in self.actors)

    async def log_probs(self, shares: Shares, reference: bool) -> list[tuple[int, list[Floats]]]:
        return await self._by_replica("log_probs", shares, reference)

    async def update(self, shares: Shares, lr: float) -> list[tuple[int, UpdateResult]]:
        return await self._by_replica("update", shares, lr)

    async def _by_replica(self, method: str, shares: Shares, argument: Any) -> list[tuple[int, Any]]:
        ranks = zip(self.actors, self.replicas, strict=True)
        results = await _all(actor.call(method, shares[replica], argument) for actor, replica in ranks)
        return list(zip(self.replicas, results, strict=True))


async def _all(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    """When one rank fails, the others' collectives do too. The error that is raised is the one that began it."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    except CrashError as first:
        await asyncio.wait(tasks, timeout=2)
        errors = [error for task in tasks if task.done() and (error := task.exception())]
        raise next((e for e in errors if type(e) is not CrashError), first) from None
    finally:
        for task in tasks:
            task.cancel()
