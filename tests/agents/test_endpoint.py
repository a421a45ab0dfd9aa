"""The HTTP server, as OpenAI's own client sees it."""

import asyncio
import io
import json
import logging
from urllib.parse import urlsplit

import aiohttp
import openai
import psutil
import pytest

from tests.support.chat import ADD, call, converse, user
from vime.runtime.rollout.agents import endpoint as server_module
from vime.runtime.rollout.agents.endpoint import MAX_BODY_BYTES, ChatServer


def served(job, replies, agent):
    """Runs `async def agent(client, server, conversation)` as one episode."""

    async def talk(conversation):
        server = ChatServer("tiny")
        try:
            async with server.open(conversation) as caller:
                given = caller.endpoint
                async with openai.AsyncOpenAI(base_url=given.base_url, api_key=given.api_key, max_retries=0) as client:
                    await agent(client, server, conversation)
                assert not caller.failure.done()
        finally:
            await server.close()

    [episode], engines = converse(job, replies, talk)
    return episode, engines


def create(client, messages=None, **parameters):
    return client.chat.completions.create(model="any", messages=messages or [user("a")], **parameters)


def test_a_reply_is_the_same_with_and_without_streaming(job_with):
    strict = {"type": "function", "function": ADD["function"] | {"strict": True}}

    async def agent(client, *_):
        whole = await create(client, tools=[strict], n=2)
        parameters = {"model": "any", "messages": [user("a")], "tools": [strict], "n": 2}
        async with client.chat.completions.stream(**parameters, stream_options={"include_usage": True}) as stream:
            streamed = await stream.get_final_completion()
        for reply in whole, streamed:
            assert (reply.model, len(reply.choices), reply.usage.total_tokens) == ("tiny", 2, whole.usage.total_tokens)
            for choice in reply.choices:
                message = choice.message
                assert (choice.finish_reason, message.content, message.reasoning_content) == ("tool_calls", "好", "hm")
                calls = [(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls]
                assert calls == [("add", {"a": 1}), ("add", {})]
        ids = [each.id for reply in (whole, streamed) for choice in reply.choices for each in choice.message.tool_calls]
        assert len(set(ids)) == 8
        openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
        async for chunk in await create(client, tools=[ADD], stream=True):
            openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())

    reply = f"<think>\nhm\n</think>\n\n好\n{call('add', a=1)}\n{call('add')}"
    episode, _ = served(job_with(template="qwen3"), [reply], agent)
    assert len(episode) == 5


def test_the_usual_parameters_are_honoured(job_with):
    usages = []

    async def agent(client, *_):
        [cut] = (reply := await create(client, max_completion_tokens=2, logprobs=True)).choices
        usages.append((reply.usage.prompt_tokens, reply.usage.completion_tokens))
        assert (cut.message.content, cut.finish_reason) == ("~^", "length")
        assert [(each.token, each.logprob) for each in cut.logprobs.content] == [("~", -1), ("^", -1)]
        [stopped] = (await create(client, stop=["^"])).choices
        assert (stopped.message.content, stopped.finish_reason) == ("~", "stop")
        [plain] = (await create(client, tools=[ADD], tool_choice="none")).choices
        assert (plain.message.content, plain.message.tool_calls) == (f"~^{call('add')}", None)
        await create(client, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
        assert [model.id async for model in client.models.list()] == [(await client.models.retrieve("tiny")).id]

    _, engines = served(job_with(template="qwen3"), [f"~^{call('add')}"], agent)
    assert usages == [(len(engines.prompts[0]), 2)]
    assert engines.tokenizer.decode(engines.prompts[-1]).endswith("</think>\n\n")


def test_a_parameter_that_would_change_the_sampling_is_named_once_and_not_applied(job_with, caplog):
    changing = {"temperature": 0, "seed": 7, "tool_choice": "required", "response_format": {"type": "json_object"}}

    async def agent(client, *_):
        await create(client, temperature=0.8, top_p=1, frequency_penalty=0, user="me", seed=None, store=False)
        assert not caplog.messages
        for _ in range(2):
            await create(client, **changing, extra_body={"from_the_future": 1})

    with caplog.at_level(logging.WARNING):
        _, engines = served(job_with({"rollout.temperature": 0.8}), ["b"], agent)
    assert sorted(message.split()[3] for message in caplog.messages) == sorted([*changing, "from_the_future"])
    assert {request["temperature"] for request in engines.requests} == {0.8}
    assert len({request["seed"] for request in engines.requests}) == 3


@pytest.mark.parametrize("streams", [False, True])
def test_a_full_context_is_the_error_of_the_api(job_with, streams):
    async def agent(client, *_):
        with pytest.raises(openai.BadRequestError, match="maximum context length is 4096 tokens") as raised:
            await create(client, [user("~" * 60_000)], stream=streams)
        assert raised.value.code == "context_length_exceeded"
        await create(client)

    [sample], _ = served(job_with(), ["2"], agent)
    assert (sample.reward, sample.status.value) == (1, "completed")


def body(**fields):
    return json.dumps({"messages": [user("a")]} | fields)


async def of_unstated_length():
    for _ in range(9):
        yield b" " * (1 << 20)


def test_bad_calls_get_errors_at_once_while_another_waits_for_the_model(job_with):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    bad_bodies = {
        "Invalid JSON": ["{", "", b"\xff", body(messages=[user("\ud83d")]), "[" * 100_000],
        "object": ["[]", "null"],
        "messages": ["{}", *(body(messages=each) for each in ([], "a", [{"content": "a"}], [3]))],
        "only text": [body(messages=[image])],
        "the role 'robot'": [body(messages=[{"role": "robot", "content": "a"}])],
        "not a function": [body(tools=[{"type": "web_search"}])],
        "max_tokens": [body(max_tokens=0)],
        "stop": [body(stop=[""]), body(stop=5)],
        "n:": [body(n=10**6)],
        "template refuses": [body(chat_template_kwargs={"conversation": 1})],
    }
    release = asyncio.Event()

    async def held(prompt):
        await release.wait()
        return "2"

    async def agent(client, server, conversation):
        waiting, url = asyncio.create_task(create(client)), f"{client.base_url}chat/completions"
        async with aiohttp.ClientSession() as http:

            async def refusal(data, key, url=url):
                headers = {"Authorization": f"Bearer {key}"} if key else {}
                async with http.post(url, data=data, headers=headers) as reply:
                    error = (await reply.json())["error"]
                    return reply.status, error["code"], error["message"]

            async with server.open(conversation) as other:
                key = other.endpoint.api_key
                for text, bodies in bad_bodies.items():
                    for each in bodies:
                        status, _, message = await refusal(each, key)
                        assert status == 400 and text in message, (message, each)
                too_large = (413, "request_too_large", "The body is larger than the limit of 8 MiB")
                for large in io.BytesIO(b" " * (MAX_BODY_BYTES + 1)), of_unstated_length():
                    assert await refusal(large, key) == too_large
                assert "Chat Completions API" in (await refusal(body(), key, f"{client.base_url}responses"))[2]
            for wrong in key, "sk-wrong", None:
                assert (await refusal(body(), wrong))[:2] == (401, "invalid_api_key")
        assert not waiting.done() and not other.failure.done()
        release.set()
        assert (await waiting).choices[0].message.content == "2"

    [sample], _ = served(job_with(), [held], agent)
    assert (sample.reward, sample.counts["turns"]) == (1, 1)


def test_it_listens_only_on_loopback(job_with):
    async def agent(client, *_):
        listening = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
        assert [each.ip for each in listening if each.port == urlsplit(str(client.base_url)).port] == ["127.0.0.1"]

    served(job_with(), ["b"], agent)


@pytest.mark.parametrize("streams", [False, True])
def test_newlines_keep_a_long_call_alive_and_do_not_spoil_its_reply(job_with, monkeypatch, streams):
    monkeypatch.setattr(server_module, "KEEP_ALIVE_SECONDS", 0.01)
    release = asyncio.Event()

    async def held(prompt):
        await release.wait()
        await asyncio.sleep(0.05)
        return "b"

    async def agent(client, *_):
        completions = client.chat.completions.with_streaming_response
        async with completions.create(model="any", messages=[user("a")], stream=streams) as response:
            release.set()  # the reply's first bytes have come before the model's
            reply = await response.parse()
            parts = [chunk.choices[0].delta async for chunk in reply] if streams else [reply.choices[0].message]
        assert "".join(part.content or "" for part in parts) == "b"

    served(job_with(), [held], agent)


def test_a_call_that_its_client_gave_up_is_cancelled_and_not_trained_on(job_with):
    has_started, is_cancelled = asyncio.Event(), asyncio.Event()

    async def never(prompt):
        has_started.set()
        try:
            await asyncio.Event().wait()
        finally:
            is_cancelled.set()

    async def agent(client, *_):
        abandoned = asyncio.create_task(create(client))
        await has_started.wait()
        abandoned.cancel()
        await is_cancelled.wait()
        await create(client)

    [sample], _ = served(job_with(), [never, "b"], agent)
    assert sample.counts["turns"] == 1
