"""What the OpenAI-compatible endpoint costs the driver, and how many tokens an agent's episodes train on."""

import asyncio
import json
import random
import string
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib import metadata
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.figures import Figure
from benchmarks.runs import ADDITION
from vime.runtime.algorithm.columns import sequence_of
from vime.runtime.batching.packer import Packer
from vime.runtime.batching.prefix_tree import PrefixTree
from vime.runtime.batching.sequence import TrainSequence
from vime.runtime.driver.inputs import Inputs
from vime.runtime.engines.pool import Completion, EnginePool
from vime.runtime.rewards.base import Score
from vime.runtime.rollout.agents.conversation import Conversation
from vime.runtime.rollout.agents.endpoint import AgentEndpoint, ChatServer
from vime.runtime.rollout.agents.hook import conversation_hook
from vime.runtime.rollout.session import Task
from vime.runtime.system.processes import collect_rarely
from vime.runtime.transports.endpoint import Endpoint
from vime.spec.loading.loader import load

NUM_EPISODES, NUM_TURNS, REPLY_WORDS, RESULT_WORDS = 512, 20, 190, 190
_WORDS = [f" {word}" for word in ("the", "of", "and", "number", "is", "file", "line", "test", "value", "error")]
_TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in "abcd"]


def measure(folder: Path) -> Iterator[Figure]:
    agents = _Agents(edits=False)
    sequences = asyncio.run(_episodes(folder, agents, NUM_EPISODES))
    basis = f"{agents.engines.last_prompt_tokens:,} tokens in {2 * NUM_TURNS - 1} messages, {NUM_EPISODES} episodes"
    yield Figure.at_most(
        "The endpoint's CPU milliseconds for a call", 1e3 * agents.last_seconds / NUM_EPISODES, 5, basis
    )
    yield _tokens_figure("a 20-turn episode", sequences)
    yield _tokens_figure(
        "one whose agent edits a result every 5 turns", asyncio.run(_episodes(folder, _Agents(True), NUM_EPISODES))
    )


def _tokens_figure(what: str, sequences: list[TrainSequence]) -> Figure:
    shares = Packer(num_replicas=8, budget=32_768).pack(sequences)
    computed, distinct = sum(PrefixTree(b).length for share in shares for b in share), PrefixTree(sequences).length
    basis = f"{computed / 1e6:.2f} M, {distinct / 1e6:.2f} M"
    return Figure.at_most(f"Tokens trained for {what}, over the distinct ones", computed / distinct, 1.2, basis)


async def _episodes(folder: Path, agents: "_Agents", count: int) -> list[TrainSequence]:
    template = metadata.distribution("trl").locate_file("trl/chat_templates/qwen3.jinja")
    settings = {
        "model.chat_template": template,
        "rollout.max_response_tokens": 512,
        "rollout.max_context_tokens": 16384,
    }
    job = load(ADDITION, [f"{key}={value}" for key, value in (settings | {"output_root": folder}).items()]).job
    collect_rarely()  # as the driver does
    inputs = replace(Inputs.load(job), generate=conversation_hook(agents))
    agents.engines.tokenizer = inputs.tokenizer
    runner, task = inputs.episodes_on(agents.engines), Task("step 1", job.rollout)
    episodes = asyncio.gather(*(runner.run(task, inputs.source.draw(), index) for index in range(count)))
    await agents.talk(count)
    sequences = [sequence_of(sample) for episode, _ in await episodes for sample in episode]
    await inputs.aclose()
    return sequences


class _Engines(EnginePool):
    """Replies at once, with a thought and a tool call."""

    tokenizer: Any
    last_prompt_tokens = 0

    def __init__(self) -> None:
        super().__init__([Endpoint("the stand-in engine", "", 0, "")])
        self._replies: list[list[int]] = []

    async def generate_on(self, engine: Endpoint, prompt: list[int], sampling: Mapping[str, Any]) -> Completion:
        if len(self._replies) < 64:
            call = '<tool_call>\n{"name": "a", "arguments": {"path": "main.py"}}\n</tool_call>'
            text = f"<think>\n{_text(REPLY_WORDS - 30)}\n</think>\n\n{call}{self.tokenizer.eos_token}"
            self._replies.append(self.tokenizer.encode(text))
        self.last_prompt_tokens, tokens = len(prompt), random.choice(self._replies)
        return Completion(tokens, [-1.0] * len(tokens), is_truncated=False)


class _Agents:
    """Keeps all episodes open, while another process makes their calls. It times the last call of each."""

    name = "the benchmark's agents"
    last_seconds = 0.0

    def __init__(self, edits: bool) -> None:
        self.edits, self.engines, self.server = edits, _Engines(), ChatServer("model")
        self._endpoints, self._is_over = asyncio.Queue[AgentEndpoint](), asyncio.Event()

    async def run(self, conversation: Conversation) -> Score:
        async with self.server.open(conversation) as caller:
            self._endpoints.put_nowait(caller.endpoint)
            await self._is_over.wait()
        return Score(0)

    async def close(self) -> None:
        await self.server.close()

    async def talk(self, count: int) -> None:
        endpoints = [await self._endpoints.get() for _ in range(count)]
        with ProcessPoolExecutor(1, get_context("spawn")) as clients:
            for turn in range(1, NUM_TURNS + 1):
                start = time.process_time()
                await asyncio.wrap_future(clients.submit(_one_turn, endpoints, self.edits and turn % 5 == 0))
                self.last_seconds = time.process_time() - start
        self._is_over.set()


_histories: dict[str, list[dict[str, Any]]] = {}  # in the clients' process, by key


def _one_turn(endpoints: list[AgentEndpoint], edits: bool) -> None:
    async def call(http: aiohttp.ClientSession, endpoint: AgentEndpoint) -> None:
        question = "".join(random.choices(string.ascii_letters, k=8)) + _text(500)
        messages = _histories.setdefault(endpoint.api_key, [{"role": "user", "content": question}])
        if edits:
            messages[-5]["content"] = "(left out)"
        body, headers = {"messages": messages, "tools": _TOOLS}, {"Authorization": f"Bearer {endpoint.api_key}"}
        async with http.post(f"{endpoint.base_url}/chat/completions", json=body, headers=headers) as reply:
            message = json.loads(await reply.read())["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": _text(RESULT_WORDS)}
        messages += [message, result]

    async def call_all() -> None:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            await asyncio.gather(*(call(http, endpoint) for endpoint in endpoints))

    asyncio.run(call_all())


def _text(num_words: int) -> str:
    return "".join(random.choices(_WORDS, k=num_words))
