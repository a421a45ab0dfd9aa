"""The transformers engine, as a real server, through the runtime's own client."""

import asyncio
import collections
import dataclasses

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.models import make_model
from tests.support.vllm import PROMPT, check_updates_in_flight, serving
from vime.runtime.engines.pool import GENERATE, EnginePool
from vime.runtime.engines.transformers.attention import GROUPED_ATTENTION
from vime.runtime.engines.transformers.decoding import Batch, Sampling, Sequence, _draw
from vime.runtime.engines.transformers.scheduler import BatchScheduler
from vime.runtime.engines.transformers.server import Server
from vime.runtime.system.errors import JobError


@pytest.fixture(scope="module", params=[4, pytest.param(False, marks=pytest.mark.slow)], ids="overlap={}".format)
def servers(request, tmp_path_factory):
    changes = {
        "rollout.backend": "transformers",
        "rollout.engine_args.max_num_seqs": 6,
        "train.overlap": request.param,
        "env.OMP_NUM_THREADS": "1",
    }
    with serving(tmp_path_factory.mktemp("engine"), changes=changes) as servers:
        yield servers


@pytest.fixture
def model(servers):
    return servers.update_to_a_new_model()


@pytest.fixture
def endpoint(servers):
    return servers.endpoints[0]


def generate(endpoint, requests):
    async def run():
        async with EnginePool([endpoint]) as pool:
            return await asyncio.gather(*(pool.generate(*request) for request in requests))

    return asyncio.run(run())


@pytest.mark.heavy
def test_a_batch_of_uneven_prompts_gives_each_its_own_answer_and_the_models_log_probs(endpoint, model):
    sampling = {"max_tokens": 20, "temperature": 0.7, "stop_token_ids": [1, 2, 3, 4, 5]}
    requests = [(list(range(7, 8 + seed % 4 * 3)), sampling | {"seed": seed}) for seed in range(48)]
    completions, plain = generate(endpoint, requests), AutoModelForCausalLM.from_pretrained(model)
    assert {completion.is_truncated for completion in completions} == {True, False}
    for request, completion in zip(requests, completions, strict=True):
        assert generate(endpoint, [request])[0].tokens == completion.tokens
        logits = plain(torch.tensor([request[0] + completion.tokens])).logits[0, len(request[0]) - 1 : -1]
        expected = torch.distributions.Categorical(logits=logits / 0.7).log_prob(torch.tensor(completion.tokens))
        assert completion.log_probs == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.heavy
def test_requests_in_flight_go_on_with_the_new_weights(servers):
    check_updates_in_flight(servers, {"max_tokens": 300, "temperature": 0.7}, num_requests=8)


@pytest.mark.heavy
def test_only_a_job_that_runs_ahead_lets_a_late_request_join_a_batch(servers):
    async def late_request_ends_first(pool):
        long = asyncio.ensure_future(pool.generate(PROMPT, {"max_tokens": 350}))
        await asyncio.ensure_future(pool.generate(PROMPT, {"max_tokens": 2}))
        await pool.generate(PROMPT, {"max_tokens": 20})
        is_first = not long.done()
        await long
        return is_first

    assert servers.run(late_request_ends_first) == (servers.compiled.job.train.overlap > 1)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp("model"))
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation=GROUPED_ATTENTION)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "deepseek_v3"])
def test_linear_and_latent_attention_give_the_models_log_probs_as_a_batch_changes(tmp_path, family):
    folder, eager = make_model(tmp_path, family), {"experts_implementation": "eager"}
    batch = Batch(AutoModelForCausalLM.from_pretrained(folder, attn_implementation=GROUPED_ATTENTION, **eager), [])
    sequences, plain = (
        [sequence(seed, 4 + seed) for seed in range(8)],
        AutoModelForCausalLM.from_pretrained(folder, **eager),
    )
    for step in range(18):
        if step == 7:
            batch.drop_cache()
        batch.step(sequences[step : step + 2] if step % 2 == 0 else [])
    for each in sequences:
        logits = plain(torch.tensor([[*each.prompt, *each.tokens]])).logits[0, len(each.prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(logits)), each.tokens]
        assert (each.finish_reason, each.log_probs) == ("length", pytest.approx(expected.tolist(), abs=1e-5))


def sequence(seed, max_tokens=12, on_finish=lambda: None):
    return Sequence(tuple(range(7, 8 + seed % 4 * 3)), Sampling(max_tokens=max_tokens, seed=seed), on_finish)


def test_joining_a_batch_or_losing_the_cache_changes_no_token_and_the_cache_stays_short(network):
    batch, sequences, widths = Batch(network, []), [sequence(seed, 1 + seed % 13) for seed in range(60)], []
    for step in range(80):
        if step in (7, 8, 20):
            batch.drop_cache()
        batch.step(sequences[step : step + 2] if step % 2 == 0 else [])
        widths.append(batch.mask.size(1))
    assert max(widths) <= 2 * (10 + 13)
    for seed, together in enumerate(sequences):
        lonely = Batch(network, [alone := sequence(seed, 1 + seed % 13)])
        while lonely.sequences:
            lonely.step([])
        assert together.tokens == alone.tokens
        assert together.log_probs == pytest.approx(alone.log_probs, abs=1e-5)


def test_a_failed_step_fails_its_own_requests_and_no_later_one(network):
    async def main():
        scheduler, loop, finished = BatchScheduler(network, 4, True), asyncio.get_running_loop(), asyncio.Queue()
        good, bad = (sequence(0, 3, lambda: loop.call_soon_threadsafe(finished.put_nowait, None)) for _ in range(2))
        bad.prompt = (10**6,)
        running = asyncio.create_task(scheduler.run())
        for each in (bad, good):
            scheduler.add(each)
            await finished.get()
        running.cancel()
        return bad.finish_reason, good.finish_reason

    assert asyncio.run(main()) == ("error", "length")


@pytest.mark.heavy
def test_every_route_is_refused_without_the_secret(endpoint, model):
    routes = Server(AutoModelForCausalLM.from_pretrained(model), "", None).application().router.routes()
    stranger = dataclasses.replace(endpoint, secret="a guess")
    for route in routes:
        with pytest.raises(JobError, match="with 401"):
            stranger.call(route.resource.canonical, method=route.method)
    assert len(routes) > 10


@pytest.mark.heavy
def test_what_the_engine_cannot_do_is_refused(endpoint):
    with pytest.raises(JobError, match=r"(?s)400.*min_p"):
        endpoint.call(GENERATE, {"token_ids": [1], "sampling_params": {"max_tokens": 1, "min_p": 0.1}})
    endpoint.call("/start_weight_update", {})
    with pytest.raises(JobError, match="the update left out 25 weights"):
        endpoint.call("/finish_weight_update")


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"top_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_k": 1}, [0, 1, 0, 0]),
        ({"temperature": 0}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_their_shares(settings, shares):
    logits, sampling = torch.tensor([0.1, 0.4, 0.2, 0.3]).log(), Sampling(max_tokens=1, **settings)
    counts = collections.Counter(_draw(logits, sampling, (i + 0.5) / 700)[0] for i in range(700))
    assert [counts[token] / 700 for token in range(4)] == pytest.approx(shares)
