"""The transformers engine's HTTP server: vLLM's routes for generation, sleep and weight updates."""

import asyncio
import hmac
import json
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import torch
from aiohttp import web
from pydantic import ValidationError

from vime.runtime.engines.replies import GENERATE, encode_choice
from vime.runtime.engines.transformers.attention import GROUPED_ATTENTION
from vime.runtime.engines.transformers.decoding import Sampling, Sequence
from vime.runtime.engines.transformers.scheduler import BatchScheduler
from vime.runtime.models.checkpoint import checkpoint_views
from vime.runtime.models.config import read_config
from vime.runtime.models.loading import load_model, synced_tensors
from vime.runtime.transports.endpoint import SECRET_VARIABLE
from vime.runtime.transports.receiver import join_sender, receive_in_place
from vime.runtime.transports.vllm_api import sending
from vime.spec.families import Config, Family, family_of

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Server:
    def __init__(self, model: Any, secret: str, scheduler: BatchScheduler, family: Family | None = None) -> None:
        self.model, self.secret, self.scheduler = model, secret, scheduler
        self.weights = dict(view for item in synced_tensors(model, family).items() for view in checkpoint_views(*item))
        self.asleep: set[str] = set()
        self.not_yet_updated: set[str] | None = None  # during an update
        self.group: Any = None

    def application(self) -> web.Application:
        routes = {
            GENERATE: self.generate,
            "/pause": self.pause,
            "/resume": self.resume,
            "/reset_prefix_cache": self.acknowledge,  # /pause has dropped the only cache
            "/sleep": self.sleep,
            "/wake_up": self.wake_up,
            sending.CONNECT: self.join_trainer,
            sending.START: self.start_update,
            sending.UPDATE: self.update,
            sending.FINISH: self.finish_update,
        }
        app = web.Application(middlewares=[self.guard], client_max_size=64 << 20)
        app.add_routes([web.get("/health", self.acknowledge), *(web.post(*route) for route in routes.items())])
        app.cleanup_ctx.append(self._batching)
        return app

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, f"Bearer {self.secret}".encode()):
            raise web.HTTPUnauthorized(text="this engine needs its run's secret")
        try:
            return await handler(request)
        except (ValidationError, ValueError, KeyError) as error:
            raise web.HTTPBadRequest(text=f"{type(error).__name__}: {error}") from None

    async def acknowledge(self, request: web.Request) -> web.Response:
        return web.Response()

    async def generate(self, request: web.Request) -> web.Response:
        body, finished, loop = await request.json(), asyncio.Event(), asyncio.get_running_loop()
        prompt, sampling = tuple(body["token_ids"]), Sampling(**body["sampling_params"])
        if not prompt or not all(0 <= token < self.model.config.vocab_size for token in prompt):
            raise ValueError("the prompt is empty, or has a token that is not in the model's vocabulary")
        if self.asleep:
            raise web.HTTPConflict(text="the engine is asleep")
        sequence = Sequence(prompt, sampling, lambda: loop.call_soon_threadsafe(finished.set))
        self.scheduler.add(sequence)
        try:
            await finished.wait()
        except asyncio.CancelledError:
            sequence.finish_reason = "abort"  # the client has disconnected
            raise
        if sequence.finish_reason == "error":
            raise web.HTTPInternalServerError(text="generation failed; the engine's log says why")
        choice = encode_choice(sequence.tokens, sequence.log_probs, sequence.finish_reason)
        return web.json_response({"choices": [choice]})

    async def _batching(self, app: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(self.scheduler.run())
        yield
        task.cancel()

    async def pause(self, request: web.Request) -> web.Response:
        """As vLLM's `mode=keep`: requests in flight, and new ones, wait for /resume."""
        await self.scheduler.pause()
        return web.json_response({"status": "paused"})

    async def resume(self, request: web.Request) -> web.Response:
        self.scheduler.resume()
        return web.json_response({"status": "resumed"})

    async def sleep(self, request: web.Request) -> web.Response:
        self.asleep = {"weights", "kv_cache"}
        if request.query.get("level") == "2":
            # As on an NPU, the weights are gone until an update brings new ones.
            await self.scheduler.on_model_thread(lambda: [weight.zero_() for weight in self.weights.values()])
        return web.Response()

    async def wake_up(self, request: web.Request) -> web.Response:
        self.asleep -= set(request.query.getall("tags", self.asleep))
        return web.Response()

    async def join_trainer(self, request: web.Request) -> web.Response:
        self.group = await self.scheduler.on_model_thread(join_sender, (await request.json())["init_info"])
        return web.Response()

    async def start_update(self, request: web.Request) -> web.Response:
        if "weights" in self.asleep or self.not_yet_updated is not None:
            raise web.HTTPConflict(text="the weights are asleep, or an update is already under way")
        self.not_yet_updated = set(self.weights)
        return web.Response()

    async def update(self, request: web.Request) -> web.Response:
        if self.not_yet_updated is None:
            raise web.HTTPConflict(text="no update has been started")
        info = (await request.json())["update_info"]
        await self.scheduler.on_model_thread(receive_in_place, info, self.group, self.weights)
        self.not_yet_updated -= set(info["names"])
        return web.Response()

    async def finish_update(self, request: web.Request) -> web.Response:
        missing, self.not_yet_updated = self.not_yet_updated, None
        if missing:
            raise ValueError(f"the update left out {len(missing)} weights, such as {min(missing)}")
        return web.Response()


def serve(
    model: str, dtype: str, config_overrides: Config, host: str, port: int, max_num_seqs: int, is_continuous: bool
) -> None:
    kernels = {"attn_implementation": GROUPED_ATTENTION, "experts_implementation": "eager"}
    loaded = load_model(Path(model), getattr(torch, dtype), config_overrides, **kernels)
    scheduler = BatchScheduler(loaded.requires_grad_(False), max_num_seqs, is_continuous)
    server = Server(loaded, os.environ[SECRET_VARIABLE], scheduler, family_of(read_config(Path(model))))
    web.run_app(server.application(), host=host, port=port, backlog=4096, handler_cancellation=True)


if __name__ == "__main__":
    serve(**json.loads(sys.argv[1]))
