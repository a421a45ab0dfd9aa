"""The engines' client against small HTTP servers that fail on request, and the checks of a reply."""

import asyncio
import contextlib

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from vime.runtime.engines import pool as pool_module
from vime.runtime.engines.pool import EnginePool
from vime.runtime.engines.replies import GENERATE, decode_reply, encode_choice
from vime.runtime.engines.router import Affinity
from vime.runtime.system.errors import CrashError, JobError
from vime.runtime.transports.endpoint import Endpoint

SAMPLING = {"max_tokens": 4, "seed": 2**63 - 1, "temperature": 0.7}
ENGINE = Endpoint("engine 0", "", 0, "")


class Engine:
    """Answers with each of `faults` once, and then correctly."""

    def __init__(self, *faults):
        self.faults, self.requests = list(faults), []
        self.ranks = []

    async def answer(self, request):
        self.ranks.append(request.headers.get("X-data-parallel-rank"))
        self.requests.append((request.path, await request.json() if request.can_read_body else None))
        fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, int):
            return web.Response(status=fault, text="out of order")
        if fault == "half a reply":
            await web.StreamResponse(headers={"Content-Length": "99"}).prepare(request)
        if fault in ("no reply", "half a reply"):
            request.transport.close()
        choice = encode_choice([7], [float("nan") if fault == "nan" else -1.0], "abort" if fault == "abort" else "stop")
        return web.json_response({"choices": [choice]})


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(pool_module, "BACKOFF_SECONDS", (0, 0, 0))


def run(engines, action=lambda pool: pool.generate([1, 2], SAMPLING), data_parallel=1):
    async def main():
        async with contextlib.AsyncExitStack() as stack:
            endpoints = []
            for index, engine in enumerate(engines):
                app = web.Application()
                app.router.add_post("/{route:.*}", engine.answer)
                server = await stack.enter_async_context(TestServer(app, host="127.0.0.1"))
                endpoints.append(Endpoint(f"engine {index}", server.host, server.port, ""))
            return await action(await stack.enter_async_context(EnginePool(endpoints, 2, data_parallel)))

    return asyncio.run(main())


FAULTS = [
    (500, "answered .* with 500: out of order"),
    (503, "answered .* with 503"),
    ("no reply", "did not answer"),
    ("half a reply", "did not answer"),
    ("abort", "aborted a request"),
]


@pytest.mark.parametrize("fault", [fault for fault, _ in FAULTS])
def test_a_failed_request_is_sent_again_with_its_seed(fault, caplog):
    engine = Engine(fault, fault, fault)
    assert run([engine]).tokens == [7]
    body = {"token_ids": [1, 2], "sampling_params": SAMPLING | {"n": 1, "logprobs": 0}}
    assert engine.requests == [(GENERATE, body)] * 4
    assert "(retries so far: 2): engine 0" in caplog.text
    assert "retried 3 times in all" in caplog.text


@pytest.mark.parametrize(("fault", "cause"), FAULTS)
def test_the_last_failure_names_the_engine_and_the_cause(fault, cause):
    engines = [Engine(*[fault] * 9), Engine(*[fault] * 9)]
    with pytest.raises(CrashError, match=f"failed 4 times. The last time, engine 1 {cause}"):
        run(engines)
    assert [len(engine.requests) for engine in engines] == [2, 2]


def test_a_retry_moves_its_episode_to_another_engine():
    engines, affinity = [Engine(), Engine(500)], Affinity(engine=1)

    async def two_turns(pool):
        for prompt in ([1], [1, 7, 2]):
            await pool.generate(prompt, SAMPLING, affinity)

    run(engines, two_turns)
    assert [[body["token_ids"] for _, body in engine.requests] for engine in engines] == [[[1], [1, 7, 2]], [[1]]]


def test_an_engine_that_fails_every_request_fails_no_sample(caplog):
    engines = [Engine(*[500] * 99), Engine(), Engine()]
    replies = run(engines, lambda pool: asyncio.gather(*(pool.generate([i // 8], SAMPLING) for i in range(64))))
    assert len(replies) == len(engines[1].requests) + len(engines[2].requests) == 64
    assert f"retried {len(engines[0].requests)} times in all" in caplog.text
    assert len(caplog.records) <= 8


@pytest.mark.parametrize(("fault", "cause"), [(400, "with 400"), (401, "with 401"), ("nan", "not finite")])
def test_a_refused_request_or_an_untrainable_reply_is_not_retried(fault, cause):
    engines = [Engine(fault), Engine()]
    with pytest.raises(JobError, match=f"engine 0 .*{cause}") as raised:
        run(engines)
    assert not isinstance(raised.value, CrashError)
    assert [len(engine.requests) for engine in engines] == [1, 0]


def test_a_failed_pause_is_retried_and_the_version_follows_the_update():
    async def update(pool):
        async with pool.updating(3):
            during = pool.version
        return during, pool.version

    assert run([Engine(500)], update) == (0, 3)


def test_a_failed_update_is_not_retried_and_keeps_the_version():
    engine = Engine(None, None, None, 500)

    async def update(pool):
        with pytest.raises(CrashError, match="engine 0 answered /finish_weight_update with 500"):
            async with pool.updating(3):
                pass
        return pool.version

    assert run([engine], update) == 0
    assert engine.requests[-1][0] == "/finish_weight_update"


@pytest.mark.parametrize(
    ("choice", "count", "problem"),
    [
        (([1], [-1.0], "stop"), 2, "2 choices"),
        (([1], [-1.0], "repetition"), 1, "ended with 'repetition'"),
        (([], [], "stop"), 1, "0 tokens"),
        (([1] * 5, [-1.0] * 5, "stop"), 1, "5 tokens, where 1 to 4"),
        (([1, 2], [-1.0], "stop"), 1, "1 log-probabilities for 2 tokens"),
        (([1], [float("nan")], "stop"), 1, "not finite"),
        (([1], [None], "stop"), 1, "not finite"),
        (([1], [-9999.0], "stop"), 1, "log-probability -9999, which no working sampler"),
        (([1], [-87.3], "stop"), 1, "log-probability -87.3"),
        (([1], [2.5], "stop"), 1, "log-probability 2.5"),
    ],
)
def test_a_reply_that_cannot_be_trained_on_fails_the_job(choice, count, problem):
    with pytest.raises(JobError, match=f"engine 0 .*{problem}"):
        decode_reply(ENGINE, {"choices": [encode_choice(*choice)] * count}, 4)


def test_a_reply_keeps_every_bit_and_marks_a_certain_token():
    tokens, log_probs = list(range(0, 300_000, 300)), (-35 * np.random.default_rng(0).random(999, np.float32)).tolist()
    completion = decode_reply(ENGINE, {"choices": [encode_choice(tokens, [*log_probs, 0.0], "length")]}, 1000)
    assert (completion.tokens, completion.log_probs, completion.is_truncated) == (tokens, [*log_probs, -1e-30], True)


def test_data_parallel_ranks_are_routed_to_as_engines_are():
    async def two_samples_of_four_prompts(pool):
        await asyncio.gather(*(pool.generate([prompt], SAMPLING) for prompt in range(4) for _ in range(2)))

    run(engines := [Engine(), Engine()], two_samples_of_four_prompts, data_parallel=2)
    for engine in engines:
        places = {(rank, *body["token_ids"]) for rank, (_, body) in zip(engine.ranks, engine.requests, strict=True)}
        assert sorted(engine.ranks) == ["0", "0", "1", "1"] and len(places) == 2


def test_data_parallel_ranks_are_not_paused_while_they_sleep():
    """They would run the model on freed memory."""

    async def update_asleep_and_awake(pool):
        await pool.sleep()
        for part in ("weights", "kv_cache"):
            await pool.wake(part)
            async with pool.updating(1):
                pass

    run([engine := Engine()], update_asleep_and_awake, data_parallel=2)
    update = ["/start_weight_update", "/finish_weight_update"]
    asleep, awake = ["/sleep", "/wake_up", *update], ["/wake_up", "/pause", "/reset_prefix_cache", *update, "/resume"]
    assert [route for route, _ in engine.requests] == asleep + awake
    assert set(engine.ranks) == {None}
