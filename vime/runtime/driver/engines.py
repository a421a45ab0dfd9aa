"""Starts and monitors the engines' Ray actors, one on each node of each engine. Requests go through EnginePool."""

import asyncio
import secrets

from vime.runtime.driver.actors import Actor, ActorDied
from vime.runtime.transports.endpoint import Endpoint
from vime.spec.job_file import JobFile
from vime.spec.planning.layout import EngineLayout

_HOST = "vime.runtime.engines.host:EngineHost"
_PEERS_FAIL_WITHIN_SECONDS = 2


class EngineGroup:
    def __init__(self, compiled: JobFile) -> None:
        self.compiled = compiled
        # When colocated, Ray reserves the devices for the trainer's ranks.
        reserves = not compiled.job.is_colocated
        self.actors = {
            engine: [Actor(f"engine {engine.index}", compiled, p.node, len(p.devices) * reserves) for p in engine.parts]
            for engine in compiled.layout.engines
        }
        self._watches: list[asyncio.Task[None]] = []

    async def start(self) -> list[Endpoint]:
        """Returns once every engine is healthy. Each process is watched from its start, since others wait for it."""
        secret = secrets.token_hex(32)
        endpoints: dict[EngineLayout, Endpoint] = {}
        all_healthy = asyncio.get_running_loop().create_future()

        async def run(engine: EngineLayout, node_rank: int) -> None:
            first, actor = self.actors[engine][0], self.actors[engine][node_rank]
            creating = actor.create(_HOST, self.compiled, engine, secret, node_rank, first.address)
            # Both calls go out at once, so that the engine loads while the driver's thread reads the data.
            _, endpoint = await asyncio.gather(creating, actor.call("start"))
            if actor is first:
                endpoints[engine] = endpoint
                if len(endpoints) == len(self.actors):
                    all_healthy.set_result(None)
            await actor.call("watch")

        hosts = ((engine, node_rank) for engine, actors in self.actors.items() for node_rank in range(len(actors)))
        self._watches = [asyncio.create_task(run(*host)) for host in hosts]
        await asyncio.wait([all_healthy, *self._watches], return_when=asyncio.FIRST_COMPLETED)
        if not all_healthy.done():
            await self.watch()
        return [endpoints[engine] for engine in self.actors]

    async def watch(self) -> None:
        """Raises when a process of an engine dies, with the end of its log."""
        failed, _ = await asyncio.wait(self._watches, return_when=asyncio.FIRST_COMPLETED)
        if len(self._watches) > len(self.actors):
            # Ray may report a lost node only after the engine's other nodes have failed without it.
            later, _ = await asyncio.wait(self._watches, timeout=_PEERS_FAIL_WITHIN_SECONDS)
            failed = {task for task in later if isinstance(task.exception(), ActorDied)} or failed
        await min(failed, key=self._watches.index)
