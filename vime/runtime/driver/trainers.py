"""The driver's handle on all ranks of the trainer."""

import asyncio
from collections.abc import Awaitable, Iterable
from pathlib import Path
from typing import Any

import ray

from vime.runtime.batching.sequence import BatchesByReplica, Floats, UpdateResult
from vime.runtime.driver.actors import Actor
from vime.runtime.output.checkpoints.store import TRAINER
from vime.runtime.system.errors import CrashError
from vime.runtime.trainers.base import Residency
from vime.runtime.transports.endpoint import Endpoint
from vime.spec.job_file import JobFile


class TrainerGroup:
    def __init__(self, compiled: JobFile) -> None:
        self.compiled = compiled
        slots = enumerate(compiled.layout.trainer)
        self.actors = [Actor(f"trainer rank {rank}", compiled, slot.node, num_devices=1) for rank, slot in slots]
        self.replicas: list[int] = []

    async def create(self) -> None:
        """Starts the processes, which use no device memory yet."""
        rank_class = "vime.runtime.trainers.rank:TrainerRank"
        await _all(actor.create(rank_class, self.compiled, rank) for rank, actor in enumerate(self.actors))

    async def start(self, checkpoint: Path | None) -> None:
        self.replicas = await self._call("start", self.actors[0].address)
        if checkpoint:
            await self._call("load", checkpoint / TRAINER)

    async def connect(self, engines: list[Endpoint]) -> None:
        await self._call("connect", engines)

    async def log_probs(self, by_replica: BatchesByReplica, reference: bool) -> list[tuple[int, list[Floats]]]:
        return await self._call_by_replica("log_probs", by_replica, reference)

    async def update(self, by_replica: BatchesByReplica, lr: float) -> list[tuple[int, UpdateResult]]:
        return await self._call_by_replica("update", by_replica, lr)

    async def send_weights(self) -> None:
        await self._call("send_weights")

    async def keep_on_device(self, what: Residency) -> None:
        await self._call("keep_on_device", what)

    async def save(self, checkpoint: Path) -> list[dict[Path, int]]:
        """Has each rank write its part of a checkpoint, and returns their checksums."""
        return await self._call("save", checkpoint / TRAINER)

    async def write_model(self, folder: Path) -> None:
        await self._call("write_model", folder)

    async def peak_memory(self) -> int:
        """The highest peak of any rank since the last call."""
        return int(max(await self._call("peak_memory")))

    async def _call(self, method: str, *args: Any) -> list[Any]:
        """Calls a method of TrainerRank on every rank."""
        return await _all(actor.call(method, *args) for actor in self.actors)

    async def _call_by_replica(self, method: str, by_replica: BatchesByReplica, argument: Any) -> list[tuple[int, Any]]:
        stored = [ray.put(batches) for batches in by_replica]  # once, however many ranks a replica has
        ranks = zip(self.actors, self.replicas, strict=True)
        results = await _all(actor.call(method, stored[replica], argument) for actor, replica in ranks)
        return list(zip(self.replicas, results, strict=True))


async def _all(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    """Gathers the ranks' results. One failure breaks the others' collectives, so it raises the original error."""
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
