"""Pauses engines in the middle of their requests, as a weight update would."""

import asyncio
import time

from vime.runtime.engines.pool import Completion, EnginePool
from vime.runtime.system.errors import JobError
from vime.runtime.system.heartbeat import report_progress
from vime.runtime.transports.endpoint import Endpoint

_REQUESTS = 8  # for each engine
_PAUSE_AFTER = (1 / 3, 1 / 6, 1 / 12)  # shares of the time that the requests take undisturbed


async def generate_across_a_pause(
    engines: EnginePool, prompt: list[int], sampling: dict[str, float]
) -> list[Completion]:
    """Returns the responses that a pause interrupted. The engines drop their KV caches, and must recompute them."""

    def start() -> dict[Endpoint, list[asyncio.Task[Completion]]]:
        return {
            engine: [
                asyncio.create_task(engines.generate_on(engine, prompt, sampling | {"ignore_eos": True}))
                for _ in range(_REQUESTS)
            ]
            for engine in engines.replicas
        }

    for _ in range(2):  # the first round warms up
        report_progress("generating before a pause")
        began = time.monotonic()
        await _finish(start())
        seconds = time.monotonic() - began
    for share in _PAUSE_AFTER:  # a later try is for a pause that came too late
        requests = start()
        await asyncio.sleep(share * seconds)
        report_progress("pausing the engines")
        async with engines.paused():
            await asyncio.sleep(2 * seconds + 1)
            held = {engine: [task for task in tasks if not task.done()] for engine, tasks in requests.items()}
        report_progress("generating after a pause")
        await _finish(requests)
        if all(held.values()):
            return await _finish(held)
    name = next(engine.name for engine, tasks in held.items() if not tasks)
    raise JobError(f"{name} went on generating while it was paused")


async def _finish(requests: dict[Endpoint, list[asyncio.Task[Completion]]]) -> list[Completion]:
    return await asyncio.gather(*(task for tasks in requests.values() for task in tasks))
