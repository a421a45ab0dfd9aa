"""The OpenAI-compatible server that agents call. It listens on loopback, and each episode has a key of its own."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from aiohttp import web

from vime.runtime.rollout.agents.conversation import Conversation
from vime.runtime.rollout.agents.request import ApiError, ChatRequest
from vime.runtime.rollout.agents.responses import response_body

MAX_BODY_BYTES = 8 << 20
KEEP_ALIVE_SECONDS = 20.0
_CHAT, _MODELS = "/v1/chat/completions", "/v1/models"

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AgentEndpoint:
    """What an agent is given as `endpoint`."""

    base_url: str
    api_key: str = field(repr=False)
    model: str


@dataclass
class Caller:
    """An episode whose key is valid."""

    endpoint: AgentEndpoint
    conversation: Conversation
    failure: asyncio.Future[Exception]  # of the engines or of vime, which ends the job whatever the agent does
    handlers: set[asyncio.Task[Any]] = field(default_factory=set)
    _num_waiting: int = 0
    _own_seconds: float = 0.0
    _resumed_at: float = field(default_factory=time.monotonic)

    @property
    def own_seconds(self) -> float:
        """The time during which none of its calls has waited for the model."""
        return self._own_seconds + (0 if self._num_waiting else time.monotonic() - self._resumed_at)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._own_seconds = self.own_seconds
        self._num_waiting += 1
        try:
            yield
        finally:
            self._num_waiting -= 1
            self._resumed_at = time.monotonic()


class ChatServer:
    """The HTTP server that all episodes share. It starts with the first."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.unapplied: dict[str, Any] = {}  # each parameter that was not applied, with its first value
        self._callers: dict[str, Caller] = {}
        self._runner: web.AppRunner | None = None
        self._starting = asyncio.Lock()

    @asynccontextmanager
    async def open(self, conversation: Conversation) -> AsyncIterator[Caller]:
        """Gives an episode an API key. When the block ends, the key expires and its calls are cancelled."""
        async with self._starting:
            self._runner = self._runner or await self._start()
        (address, port), key = self._runner.addresses[0], f"vime-{secrets.token_hex(16)}"
        endpoint = AgentEndpoint(f"http://{address}:{port}/v1", key, self.model)
        self._callers[key] = caller = Caller(endpoint, conversation, asyncio.get_running_loop().create_future())
        try:
            yield caller
        finally:
            del self._callers[key]
            for handler in caller.handlers:
                handler.cancel()

    async def close(self) -> None:
        if runner := self._runner:
            self._runner = None
            await runner.cleanup()

    async def _start(self) -> web.AppRunner:
        application = web.Application(client_max_size=MAX_BODY_BYTES)
        application.router.add_route("*", "/{route:.*}", self._handle)
        # A call whose client has gone is cancelled, since its agent never sees that reply.
        runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        return runner

    async def _handle(self, http: web.Request) -> web.StreamResponse:
        if not (caller := self._callers.get(http.headers.get("Authorization", "").removeprefix("Bearer "))):
            return _refusal(ApiError("The API key is wrong, or its episode has ended", "invalid_api_key", status=401))
        handler = asyncio.current_task()
        assert handler
        caller.handlers.add(handler)
        try:
            return await self._route(http, caller)
        except ApiError as error:
            caller.conversation.refusal = error
            return _refusal(error)
        except ConnectionError:
            raise asyncio.CancelledError from None
        except Exception as error:
            if not caller.failure.done():
                caller.failure.set_result(error)
            raise asyncio.CancelledError from None
        finally:
            caller.handlers.discard(handler)

    async def _route(self, http: web.Request, caller: Caller) -> web.StreamResponse:
        model = {"id": self.model, "object": "model", "created": 0, "owned_by": "vime"}
        if (http.method, http.path) == ("POST", _CHAT):
            return await self._chat(http, caller)
        if (http.method, http.path) == ("GET", _MODELS):
            return web.json_response({"object": "list", "data": [model]})
        if (http.method, http.path) == ("GET", f"{_MODELS}/{self.model}"):
            return web.json_response(model)
        fix = f"vime has POST {_CHAT} and GET {_MODELS}, so make the agent use the Chat Completions API"
        raise ApiError(f"There is no {http.method} {http.path:.80}; {fix}", "unknown_url", status=404)

    async def _chat(self, http: web.Request, caller: Caller) -> web.StreamResponse:
        conversation, request = caller.conversation, ChatRequest.parse(await _body(http))
        self._warn_of_unapplied(request, conversation.session.sampling_params)
        context = await conversation.context_of(request)
        response = web.StreamResponse()
        response.content_type = "text/event-stream" if request.stream else "application/json"
        with caller.waiting():
            turns = await _keeping_alive(conversation.answer(request, context), http, response)
        await response.prepare(http)
        await response.write_eof(response_body(request, turns, self.model, conversation.template.tokenizer.decode))
        return response

    def _warn_of_unapplied(self, request: ChatRequest, sampling: dict[str, Any]) -> None:
        for name, value in request.unapplied(sampling).items():
            if name not in self.unapplied:
                self.unapplied[name] = value
                log.warning(
                    f"the agent sets {name:.60} to {value!r:.80}, which is not applied: "
                    "the spec alone decides how tokens are sampled (docs/agents.md)"
                )


async def _body(http: web.Request) -> bytes:
    try:
        if (http.content_length or 0) <= MAX_BODY_BYTES:
            return await http.read()
    except web.HTTPRequestEntityTooLarge:  # it did not state its length
        pass
    except web.RequestPayloadError as error:
        raise ApiError(f"The body cannot be read: {error}") from None
    raise ApiError(f"The body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB", "request_too_large", status=413)


async def _keeping_alive(work: Awaitable[T], http: web.Request, response: web.StreamResponse) -> T:
    """Sends newlines during a long wait, so that no client times out. JSON and event streams both allow them."""
    working = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([working], timeout=KEEP_ALIVE_SECONDS))[0]:
            await response.prepare(http)
            await response.write(b"\n")
        return working.result()
    finally:
        working.cancel()


def _refusal(error: ApiError) -> web.Response:
    return web.json_response(error.body, status=error.status)
