"""Real vLLM engines with a sender beside them, and transformers to say what they should answer."""

import asyncio
import contextlib
import itertools
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.engines import running_engines
from tests.support.models import make_model
from tests.support.ranks import ThreadedSenders, free_port
from tests.support.specs import make_job_file
from vime.runtime.engines.pool import EnginePool
from vime.runtime.models.checkpoint import Checkpoint
from vime.runtime.system.environment import SCRATCH_VARIABLE

# Longer than a block of the KV cache, so that the prefix cache has something to keep.
PROMPT = [3 + index * 7 % 61 for index in range(150)]
SAMPLING = {"max_tokens": 8, "temperature": 0.7, "ignore_eos": True}
TOLERANCE = 2e-5


def vllm_job(folder, model_type="qwen3", changes=None, **shape):
    job = {
        "output_root": folder,
        "model.path": make_model(folder / "model", model_type, **shape),
        "data.max_prompt_tokens": len(PROMPT),
        "rollout.backend": "vllm",
        "stall_timeout": 400,
    }
    compiled = make_job_file(job | (changes or {}))
    names = ("weight_sync", "engine_rendezvous", "engine_handshake")
    ports = compiled.layout.ports.model_copy(update={name: free_port() for name in names})
    return compiled.model_copy(update={"layout": compiled.layout.model_copy(update={"ports": ports})})


@contextlib.contextmanager
def serving(folder, model_type="qwen3", changes=None, **shape):
    compiled = vllm_job(folder, model_type, changes, **shape)
    seeds = itertools.count(1)

    def new_model():
        seed = next(seeds)
        return make_model(folder / f"model-{seed}", model_type, seed, **shape)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        (scratch := folder / "scratch").mkdir()
        patch.setenv(SCRATCH_VARIABLE, str(scratch))  # for rendezvous files, as under a supervisor
        with running_engines(compiled) as hosts:
            yield Servers(compiled, hosts, new_model)


class Servers:
    def __init__(self, compiled, hosts, new_model):
        self.compiled, self.hosts, self.new_model = compiled, hosts, new_model
        self.endpoints = [host.endpoint for host in hosts if not host.node_rank]
        self.first_model = Path(compiled.job.model.path)
        self.senders = ThreadedSenders(compiled, self.endpoints, bucket_bytes=20_000)  # several to a layer

    def run(self, action, endpoints=None):
        """The result of an async function of a pool."""

        async def with_pool():
            ranks = self.compiled.job.rollout.data_parallel
            async with EnginePool(endpoints or self.endpoints, data_parallel=ranks) as pool:
                return await action(pool)

        return asyncio.run(with_pool())

    def send(self, weights, checked=True):
        self.senders.send(weights, checked)

    def update(self, weights, checked=True):
        async def action(pool):
            async with pool.updating(1):
                self.send(weights, checked)

        self.run(action)

    def update_to_a_new_model(self):
        model = self.new_model()
        self.update(weights_of(model))
        return model

    def gap_to(self, model):
        """The largest difference from transformers, over a few responses from each engine and data-parallel rank."""

        async def action(pool):
            calls = itertools.product(pool.replicas, range(3))
            return await asyncio.gather(*(pool.generate_on(each, PROMPT, SAMPLING | {"seed": i}) for each, i in calls))

        return max(gap(model, reply) for reply in self.run(action))


def weights_of(model):
    return {name: tensor.clone() for name, tensor in Checkpoint(model).trained()}


def distributions(model, response):
    """The log-probabilities that each token of a response to PROMPT was drawn from."""
    network = AutoModelForCausalLM.from_pretrained(model, experts_implementation="eager")
    with torch.no_grad():
        logits = network(torch.tensor([PROMPT + response])).logits[0, len(PROMPT) - 1 : -1]
    return torch.log_softmax(logits / SAMPLING["temperature"], dim=-1)


def gap(model, reply):
    expected = distributions(model, reply.tokens)[range(len(reply.tokens)), reply.tokens]
    return (torch.tensor(reply.log_probs) - expected).abs().max().item()


def across_an_update(servers, model, sampling, num_requests):
    """Long responses, with an update to `model` as soon as a short one that started with them has ended."""

    async def action(pool):
        requests = [pool.generate(PROMPT, sampling | {"seed": seed}) for seed in range(num_requests)]
        short = asyncio.ensure_future(pool.generate(PROMPT, sampling | {"max_tokens": 10, "seed": 0}))
        replies = asyncio.gather(*requests)
        await short
        async with pool.updating(1):
            servers.send(weights_of(model))
        return await replies

    return servers.run(action)


def tokens_before_update(old, new, reply):
    """Counts the tokens that `old` drew. Fails unless `new` drew all later ones, with a cache of its own."""

    def matches(model):
        expected = distributions(model, reply.tokens)[range(len(reply.tokens)), reply.tokens]
        return ((torch.tensor(reply.log_probs) - expected).abs() < TOLERANCE).tolist()

    count = [*matches(old), False].index(False)
    assert all(matches(new)[count:])
    return count


def check_updates_in_flight(servers, sampling, num_requests):
    """For either engine. `num_requests` is more than it runs at once."""
    old, new = servers.update_to_a_new_model(), servers.new_model()
    replies = across_an_update(servers, new, sampling, num_requests)
    counts = [tokens_before_update(old, new, reply) for reply in replies]
    assert {len(reply.tokens) for reply in replies} == {sampling["max_tokens"]}
    assert sum(0 < count < sampling["max_tokens"] for count in counts) > 1  # were running
    assert 0 in counts  # was waiting

    async def undisturbed(pool):
        return await asyncio.gather(*(pool.generate(PROMPT, sampling | {"seed": seed}) for seed in range(3)))

    interrupted = across_an_update(servers, new, sampling, 3)
    assert [reply.tokens for reply in interrupted] == [reply.tokens for reply in servers.run(undisturbed)]
