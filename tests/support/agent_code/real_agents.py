"""Agents on the `openai` client and on OpenAI's Agents SDK. The episodes of a group take them in turn."""

import asyncio
import json
import zlib

import agents
from openai import AsyncOpenAI, OpenAI

agents.set_tracing_disabled(True)  # or it would send traces to OpenAI
MAX_TURNS = 4


@agents.function_tool
def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


TOOLS = [{"type": "function", "function": {"name": "add", "strict": True, "parameters": add.params_json_schema}}]


def results_of(message):
    sums = {call.id: sum(json.loads(call.function.arguments).values()) for call in message.tool_calls or ()}
    results = [{"role": "tool", "tool_call_id": at, "content": str(each)} for at, each in sums.items()]
    return results or [{"role": "user", "content": "Go on."}]


def blocking_client(messages, endpoint, streams):
    completions = OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key).chat.completions
    for _ in range(MAX_TURNS - 1):
        parameters = {"model": endpoint.model, "messages": messages, "tools": TOOLS}
        if streams:
            with completions.stream(**parameters) as stream:
                reply = stream.get_final_completion()
        else:
            reply = completions.create(**parameters)
        messages += [reply.choices[0].message.model_dump(warnings=False), *results_of(reply.choices[0].message)]


async def async_client(messages, endpoint):
    async with AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:

        async def ask(history):
            reply = await client.chat.completions.create(model=endpoint.model, messages=history, tools=TOOLS)
            return [*history, reply.choices[0].message, *results_of(reply.choices[0].message)]

        history = await ask(messages)
        await asyncio.gather(ask(history), ask(history))  # two branches


def sdk_agent(endpoint):
    client = AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    return agents.Agent("adder", tools=[add], model=agents.OpenAIChatCompletionsModel(endpoint.model, client))


async def streamed_sdk(messages, endpoint):
    async for _ in agents.Runner.run_streamed(sdk_agent(endpoint), messages, max_turns=MAX_TURNS).stream_events():
        pass


KINDS = {
    "blocking": lambda *given: blocking_client(*given, streams=False),
    "blocking_stream": lambda *given: blocking_client(*given, streams=True),
    "async": async_client,
    "sdk": lambda messages, endpoint: agents.Runner.run_sync(sdk_agent(endpoint), messages, max_turns=MAX_TURNS),
    "sdk_stream": streamed_sdk,
}


def run(sample, endpoint):
    sample.metadata["kind"] = kind = sample.row.get("kind") or list(KINDS)[sample.index % len(KINDS)]
    try:
        if asyncio.iscoroutine(pending := KINDS[kind](sample.messages, endpoint)):
            asyncio.run(pending)
    except agents.MaxTurnsExceeded:
        return 0
    return None


def score(args, sample):
    return zlib.crc32(repr(sample.tokens).encode()) % 5
