"""The draws of our Ascend sampler. test_vllm_ascend.py runs it inside vLLM-Ascend's."""

import asyncio
from contextlib import aclosing

import numpy as np
import pytest
import torch

from tests.ascend.npu import seeded
from tests.support.models import make_model
from tests.support.rollouts import ROWS, job_on
from vime.runtime.batching.sequence import sequences_of
from vime.runtime.devices.ascend.vllm import sampling
from vime.runtime.devices.ascend.vllm.sampling import BatchedSampler
from vime.runtime.driver.inputs import Inputs
from vime.runtime.engines.pool import Completion, EnginePool
from vime.runtime.rollout.buffer import Buffer
from vime.runtime.rollout.scheduler import Scheduler
from vime.runtime.transports.endpoint import Endpoint

QWEN_VOCABULARY = 151_936


def draw(probs, generators, num_rows=None, num_tokens=1, engine_seed=0):
    sampler, rows = BatchedSampler(engine_seed, pin_memory=False), probs.expand(num_rows or len(generators), -1)
    return torch.stack([sampler(rows, generators) for _ in range(num_tokens)], dim=1)


def assert_follows(tokens, probs):
    """Pearson's chi-squared test, within five standard deviations on either side."""
    counts, is_possible = torch.bincount(tokens.flatten(), minlength=len(probs)), probs > 0
    assert counts[~is_possible].sum() == 0
    expected, freedom = probs[is_possible].double() * tokens.numel(), int(is_possible.sum()) - 1
    statistic = ((counts[is_possible] - expected) ** 2 / expected).sum()
    assert abs(statistic - freedom) < 5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("vocab_size", [64, 67, 4097])
@pytest.mark.parametrize("is_seeded", [True, False])
def test_tokens_follow_their_probabilities(vocab_size, is_seeded):
    random = torch.Generator().manual_seed(0)
    probs = torch.zeros(vocab_size)  # as top-k leaves most of them
    probs[[*torch.randperm(vocab_size, generator=random)[:50], -1]] = torch.rand(51, generator=random) + 0.05
    probs /= probs.sum()
    assert_follows(draw(probs, seeded(range(200 * is_seeded)), num_rows=200, num_tokens=100), probs)


def test_neighbouring_seeds_and_positions_are_independent():
    tokens, pairs = draw(torch.full([8], 1 / 8), seeded(range(200)), num_tokens=100), torch.full([64], 1 / 64)
    assert_follows(8 * tokens[::2] + tokens[1::2], pairs)
    assert_follows(8 * tokens[:, ::2] + tokens[:, 1::2], pairs)
    assert_follows(8 * tokens[4::2, :-1] + tokens[:-4:2, 1:], pairs)


def test_a_token_far_below_float32s_precision_can_win_and_an_impossible_one_cannot():
    probs = torch.zeros(2, QWEN_VOCABULARY)
    probs[:, 0], probs[0, -1] = 1.0, 1e-12
    noise = torch.ones(2, 3, 64)
    noise[:, 2, (QWEN_VOCABULARY - 1) // 64**2] = 1e-13
    assert sampling._descend(probs, noise).tolist() == [QWEN_VOCABULARY - 1, 0]


def test_the_most_extreme_bits_give_tiny_and_finite_noise(monkeypatch):
    monkeypatch.setattr(sampling, "_split_mix", lambda *_: np.array([0, 2**64 - 1], np.uint64))
    largest, smallest = sampling._exponentials(np.zeros(1, np.uint64), 2)
    assert 0 < smallest < 1e-15 and 36 < largest < 37


def test_a_seed_gives_its_tokens_in_any_row_batch_and_engine():
    probs = torch.full([QWEN_VOCABULARY], 1 / QWEN_VOCABULARY)
    [alone] = draw(probs, seeded([-7]), num_tokens=4).tolist()
    among = draw(probs, seeded([2**63 - 1, -7]), num_rows=3, num_tokens=4, engine_seed=1).tolist()
    assert among[1] == alone
    assert len({token for row in among for token in row}) == 12


def test_workers_agree_on_requests_without_a_seed():
    first, second, other = (draw(torch.ones(500), {}, 8, engine_seed=seed).tolist() for seed in (0, 0, 1))
    assert first == second != other


class FreshEngine(EnginePool):
    """As one that has just started. Every token is equally likely, so a response shows only its random numbers."""

    def __init__(self, vocab_size):
        super().__init__([Endpoint("engine", "", 0, "")])
        self.sampler, self.probs = BatchedSampler(0, pin_memory=False), torch.ones(1, vocab_size)

    async def generate_on(self, engine, prompt, sampling):
        generators = seeded([sampling["seed"]] if "seed" in sampling else [])
        return Completion([self.sampler(self.probs, generators).item() for _ in range(8)], [-1.0] * 8, True)


def test_a_resumed_job_draws_what_the_unbroken_one_does_and_nothing_of_an_earlier_step(tmp_path):
    changes = {"rollout.prompts_per_step": 1, "rollout.max_response_tokens": 8, "train.steps": 4}
    job = job_on(make_model(tmp_path / "model"), tmp_path, changes, ROWS[:1])  # every step has the same prompt

    async def responses(resumed_from):
        async with aclosing(inputs := Inputs.load(job)):
            episodes = inputs.episodes_on(FreshEngine(len(inputs.tokenizer)))
            scheduler, groups = Scheduler(episodes, inputs.source, Buffer(job, resumed_from), resumed_from), []
            for _ in range(resumed_from, 4):
                await scheduler.fill()
                groups += scheduler.take()
        return [tuple(sequence.response) for sequence in sequences_of(groups)]

    unbroken, resumed = asyncio.run(responses(0)), asyncio.run(responses(2))
    assert len(set(unbroken)) == 4 * job.rollout.samples_per_prompt
    assert resumed == unbroken[len(unbroken) // 2 :]


def test_vllm_can_undo_a_draw():
    probs, generators = torch.ones(5000), seeded([3])
    first = draw(probs, generators)
    generators[0].set_offset(generators[0].get_offset() - 4)
    assert draw(probs, generators) == first != draw(probs, generators)
