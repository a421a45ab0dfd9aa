"""One dense engine: the silent errors of vLLM that vime prevents, weight updates, and authentication."""

import asyncio
import dataclasses
import http.client
import re

import pytest

from tests.support.vllm import (
    PROMPT,
    SAMPLING,
    TOLERANCE,
    check_updates_in_flight,
    distributions,
    gap,
    serving,
    weights_of,
)
from vime.runtime.engines.pool import GENERATE
from vime.runtime.system.errors import JobError

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    changes = {
        "rollout.engine_args": {"max-num-seqs": 9, "max_num_batched_tokens": 200},
        "rollout.max_response_tokens": 100,
        "env.OMP_NUM_THREADS": "1",
    }
    with serving(tmp_path_factory.mktemp("dense"), changes=changes, tie_word_embeddings=True) as servers:
        yield servers


def test_log_probs_follow_the_weights_and_the_temperature(servers):
    old = servers.update_to_a_new_model()
    assert servers.gap_to(old) < TOLERANCE
    new = servers.update_to_a_new_model()
    assert servers.gap_to(new) < TOLERANCE
    assert servers.gap_to(old) > 0.1


@pytest.mark.parametrize("cut", [{"top_p": 0.7}, {"top_k": 5}])
def test_top_p_and_top_k_limit_the_draw_but_not_the_log_probs(servers, cut):
    model = servers.update_to_a_new_model()
    reply = servers.run(lambda pool: pool.generate(PROMPT, SAMPLING | cut | {"seed": 0}))
    assert gap(model, reply) < TOLERANCE
    for row, token in zip(distributions(model, reply.tokens), reply.tokens, strict=True):
        likelier = row[row > row[token]]
        assert likelier.exp().sum() < cut.get("top_p", 1)
        assert len(likelier) < cut.get("top_k", len(row))


def test_a_seed_gives_the_same_tokens_when_its_prompt_is_read_in_chunks(servers):
    requests = [([first, *PROMPT[1:]], SAMPLING | {"seed": first}) for first in range(10, 16)]
    together = servers.run(lambda pool: asyncio.gather(*(pool.generate(*request) for request in requests)))
    alone = [servers.run(lambda pool, request=request: pool.generate(*request)) for request in requests]
    assert [reply.tokens for reply in together] == [reply.tokens for reply in alone]


def test_no_choice_is_dropped(servers):
    sampling = SAMPLING | {"n": 8, "seed": 0, "stop_token_ids": list(range(0, 64, 3))}
    plain = servers.endpoints[0].call(GENERATE, {"token_ids": PROMPT, "sampling_params": sampling})
    assert len(plain["choices"]) < 8  # the trap: only those that end last come back

    def ask(pool):
        return asyncio.gather(*(pool.generate(PROMPT, sampling | {"seed": seed}) for seed in range(8)))

    replies = servers.run(ask)
    assert len({len(reply.tokens) for reply in replies}) > 1
    assert all(reply.is_truncated == bool(reply.tokens[-1] % 3) for reply in replies)
    assert servers.run(ask)[0].tokens == replies[0].tokens


def test_an_update_drops_the_prefix_cache(servers):
    engine = servers.endpoints[0]
    servers.gap_to(servers.update_to_a_new_model())
    model = servers.new_model()
    engine.call("/pause?clear_cache=false")
    engine.call("/start_weight_update", {})
    servers.send(weights_of(model))
    engine.call("/finish_weight_update")
    engine.call("/resume")
    assert servers.gap_to(model) > 0.1  # the trap
    assert servers.gap_to(servers.update_to_a_new_model()) < TOLERANCE


def test_part_of_a_fused_layer_cannot_be_left_out(servers):
    weights = weights_of(servers.new_model())
    del weights["model.layers.1.self_attn.k_proj.weight"]
    servers.update(weights, checked=False)  # the trap: vLLM finds nothing wrong
    with pytest.raises(JobError, match=r"lack 1 of its tensors, first model\.layers\.1\.self_attn\.k_proj"):
        servers.update(weights)
    engine = servers.endpoints[0]
    assert engine.call("/is_paused", method="GET") == {"is_paused": True}
    engine.call("/finish_weight_update")
    assert servers.gap_to(servers.update_to_a_new_model()) < TOLERANCE


def test_a_request_during_an_update_gets_the_new_weights(servers):
    model = servers.new_model()

    async def action(pool):
        async with pool.updating(1):
            request = asyncio.ensure_future(pool.generate(PROMPT, SAMPLING))
            await asyncio.wait([request], timeout=0.5)
            assert not request.done()
            servers.send(weights_of(model))
        return await request

    assert gap(model, servers.run(action)) < TOLERANCE


def test_requests_in_flight_go_on_with_the_new_weights(servers):
    check_updates_in_flight(servers, SAMPLING | {"max_tokens": 100}, num_requests=12)


def test_engine_args_reach_vllm_and_bound_the_cache(servers):
    assert re.search(r"Maximum concurrency for 250 tokens per request: 10\.", servers.hosts[0].log.read_text())


def status_of(engine, method, route, headers):
    connection = http.client.HTTPConnection(engine.address, engine.port, timeout=60)
    try:
        connection.request(method, route, headers=headers)
        return connection.getresponse().status
    finally:
        connection.close()


def test_every_route_needs_the_secret(servers):
    engine = servers.endpoints[0]
    paths = engine.call("/openapi.json", method="GET")["paths"]
    assert {"/health", "/update_weights", "/collective_rpc", "/sleep", GENERATE} <= set(paths)
    routes = [(method.upper(), path) for path, methods in paths.items() for method in methods]
    routes += [("GET", "/docs"), ("GET", "/metrics"), ("GET", "/unknown"), ("OPTIONS", "/health")]
    near_misses = [dataclasses.replace(engine, secret=s).headers for s in (engine.secret[:-1], engine.secret + "x")]
    for headers in ({}, *near_misses):
        assert {route for route in routes if status_of(engine, *route, headers) != 401} == set()
    assert status_of(engine, "GET", "/health", engine.headers) == 200
