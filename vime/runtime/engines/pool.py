"""The HTTP client for all of a job's engines, whichever server they run."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self, TypeVar

import aiohttp
from pydantic_core import to_json

from vime.runtime.engines.replies import GENERATE, Completion, decode_reply
from vime.runtime.engines.router import Affinity, Request, Router
from vime.runtime.system.errors import CrashError
from vime.runtime.transports.endpoint import Endpoint
from vime.runtime.transports.vllm_api import sending
from vime.spec.backends.engine_args import DEFAULT_MAX_NUM_SEQS

__all__ = ["GENERATE", "Completion", "EnginePool"]

BACKOFF_SECONDS = (0.5, 2.0, 8.0)  # the wait before each retry

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataParallelRank(Endpoint):
    """Sends requests to one rank of an engine. vLLM's own choice would ignore which rank has a prompt's cache."""

    rank: int

    @classmethod
    def of(cls, engine: Endpoint, rank: int) -> Self:
        return cls(f"{engine.name} (data-parallel rank {rank})", engine.address, engine.port, engine.secret, rank)

    @property
    def headers(self) -> dict[str, str]:
        return super().headers | {"X-data-parallel-rank": str(self.rank)}


class EnginePool:
    """Generates on the engines, and pauses, sleeps and wakes them. Use it in an `async with` block.

    Requests are routed among `replicas`: the engines, or with `data_parallel` their ranks. Each has a KV cache, and
    runs `capacity` requests at once. All other calls go to `endpoints`, and an engine passes them to all its ranks.
    """

    def __init__(
        self, endpoints: Sequence[Endpoint], capacity: int = DEFAULT_MAX_NUM_SEQS, data_parallel: int = 1
    ) -> None:
        self.endpoints = list(endpoints)
        self.replicas = self.endpoints
        if data_parallel > 1:
            self.replicas = [DataParallelRank.of(engine, rank) for engine in endpoints for rank in range(data_parallel)]
        self._is_data_parallel, self._is_asleep = data_parallel > 1, False
        self.version = 0  # the training step whose weights the engines hold
        self.num_retries = 0
        # A single replica gets every request at once, since no other could take one.
        self._router = Router(len(self.replicas), capacity if len(self.replicas) > 1 else sys.maxsize)

    async def __aenter__(self) -> Self:
        # No time limit: the supervisor detects stalls. The caller limits the requests in flight.
        # Idle connections are dropped soon, before a server or a firewall closes one during a request.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        self._session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()
        if self.num_retries > 1:
            log.warning(f"requests to the engines were retried {self.num_retries} times in all")

    async def generate(
        self, prompt: list[int], sampling: Mapping[str, Any], affinity: Affinity | None = None, is_urgent: bool = False
    ) -> Completion:
        """Generates one response. `sampling` has vLLM's names, and an episode's calls share one `affinity`."""
        started = asyncio.Event()
        request = Request(hash(tuple(prompt)), affinity or Affinity(), started.set)
        self._router.submit(request, is_urgent)

        async def attempt() -> Completion:
            version = self.version
            return replace(await self.generate_on(self.replicas[request.engine], prompt, sampling), version=version)

        def reroute() -> None:
            self._router.reroute(request)
            self._router.dispatch()

        try:
            await asyncio.sleep(0)  # requests that arrive together are placed together
            self._router.dispatch()
            await started.wait()
            return await self.retry(attempt, reroute)
        finally:
            self._router.finish(request)
            self._router.dispatch()

    async def generate_on(self, engine: Endpoint, prompt: list[int], sampling: Mapping[str, Any]) -> Completion:
        """Sends one request to one replica, without routing or retries."""
        # With n above 1, vLLM would silently drop choices.
        body = {"token_ids": prompt, "sampling_params": {**sampling, "n": 1, "logprobs": 0}}
        return decode_reply(engine, await self._post(engine, GENERATE, body), sampling["max_tokens"])

    async def retry(self, attempt: Callable[[], Awaitable[T]], before_retry: Callable[[], None] = lambda: None) -> T:
        """Retries after a 5xx status, a lost connection or an abort. Any other error would only come again."""
        for seconds in BACKOFF_SECONDS:
            try:
                return await attempt()
            except CrashError as error:
                self.num_retries += 1
                if self.num_retries.bit_count() == 1:  # 1, 2, 4...: an engine can fail hundreds of requests at once
                    log.warning(f"retrying a failed request (retries so far: {self.num_retries}): {error}")
            await asyncio.sleep(seconds)
            before_retry()
        try:
            return await attempt()
        except CrashError as error:
            raise CrashError(f"a request failed {len(BACKOFF_SECONDS) + 1} times. The last time, {error}") from None

    async def sleep(self) -> None:
        """Frees the engines' weights and KV cache. A full weight update must follow."""
        await self._set_state("/sleep?level=2")
        self._is_asleep = True

    async def wake(self, part: Literal["weights", "kv_cache"]) -> None:
        await self._set_state(f"/wake_up?tags={part}")
        self._is_asleep &= part != "kv_cache"

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Suspends the requests in flight and drops the KV caches, which the engines recompute afterwards.

        After a failure the engines stay paused.
        """
        await self._set_state("/pause?mode=keep&clear_cache=true")
        await self._set_state("/reset_prefix_cache")
        yield
        await self._set_state("/resume")

    @asynccontextmanager
    async def updating(self, version: int) -> AsyncIterator[None]:
        """Wraps the sending of weights. After a failure the engines stay paused: their weights are a mixture."""
        # Data-parallel ranks agree on a pause by running the model, which must wait for its weights and cache.
        # Sleeping has already ended the requests and dropped the caches.
        async with nullcontext() if self._is_asleep and self._is_data_parallel else self.paused():
            # These two are not retried: an engine refuses the same one twice.
            await asyncio.gather(*(self._post(each, sending.START, sending.START_BODY) for each in self.endpoints))
            yield
            await asyncio.gather(*(self._post(each, sending.FINISH, None) for each in self.endpoints))
            self.version = version

    async def _set_state(self, route: str) -> None:
        """Posts to every engine, on a route that is safe to repeat."""
        await asyncio.gather(*(self.retry(partial(self._post, engine, route, None)) for engine in self.endpoints))

    async def _post(self, engine: Endpoint, route: str, body: Any) -> Any:
        data = None if body is None else to_json(body)  # several times faster than json.dumps on a long prompt
        try:
            async with self._session.post(engine.url + route, data=data, headers=engine.headers) as reply:
                return engine.parse(route, reply.status, await reply.read())
        except aiohttp.ClientError as error:
            raise engine.unreachable(route, error) from None
