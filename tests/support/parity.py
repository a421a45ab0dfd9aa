"""The check that a trainer equals the reference implementation."""

import asyncio
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

from tests.support.ranks import ForkedRanks
from tests.support.specs import make_job_file
from vime.rehearsal.on_device import plain_update
from vime.runtime.algorithm.columns import sequence_of
from vime.runtime.algorithm.step import train_step
from vime.runtime.sample import Sample, samples_of

TOLERANCE = 1e-5
# Two updates that use every term. At Adam's usual epsilon, a gradient that is 0 but for rounding moves its
# weight by a whole step in a direction that the rounding chooses, in any two implementations.
PARITY_JOB = {
    "rollout.prompts_per_step": 4,
    "rollout.samples_per_prompt": 3,
    "rollout.temperature": 0.8,
    "train.samples_per_update": 6,
    "train.max_tokens_per_device": 40,
    "train.optimizer": {"lr": 2e-3, "eps": 1e-4, "weight_decay": 0.1, "clip_grad": 1.0},
    "algorithm": {"kl_loss_coef": 0.1, "entropy_coef": 0.02},
    "env.OMP_NUM_THREADS": "1",
}


def slow(*values):
    """A further case of a parametrized test."""
    return pytest.param(*values, marks=pytest.mark.slow)


def parity_job(model, num_ranks, changes=None):
    devices = {"cluster.devices_per_node": num_ranks + 1, "train.devices": num_ranks}
    return make_job_file(PARITY_JOB | {"model.path": model} | devices | (changes or {}))


def make_groups(job, seed=0, max_samples_per_episode=1):
    """Uneven lengths, varied rewards and some masked tokens."""
    rng = random.Random(seed)

    def tokens(low, high):
        return [rng.randrange(64) for _ in range(rng.randint(low, high))]

    def sample(prompt):
        response = tokens(1, 14)
        mask = [1] + [int(rng.random() > 0.2) for _ in response[1:]]
        return Sample(tokens=prompt + response, response_length=len(response), loss_mask=mask, reward=rng.random())

    def episode(prompt):
        return [
            sample(prompt),
            *(sample(tokens(1, 9)) for _ in range(rng.randrange(max_samples_per_episode))),
        ]

    prompts = [tokens(1, 12) for _ in range(job.rollout.prompts_per_step)]
    return [[episode(prompt) for _ in range(job.rollout.samples_per_prompt)] for prompt in prompts]


class PlainTrainer(plain_update.PlainTrainer):
    def __init__(self, job, weights=None, reference=None):
        """`weights` and `reference` are Hugging Face folders, for jobs that name another format."""
        model, reference = (
            AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, experts_implementation="eager")
            for path in (weights or job.model.weights, reference or job.model.reference)
        )
        model.get_input_embeddings().padding_idx = None  # the trainers give that token a gradient too
        super().__init__(job, model, reference)

    def step(self, groups):
        """Trains on `groups`. A sample without an engine's log-probabilities gets those of a correct engine."""
        num_threads = torch.get_num_threads()
        torch.set_num_threads(1)  # on so small a model, further threads only wait for each other
        try:
            for sample in (sample for group in groups for sample in samples_of(group)):
                sample.rollout_log_probs = sample.rollout_log_probs or self.log_probs(self.model, sample).tolist()
            return super().step(groups)
        finally:
            torch.set_num_threads(num_threads)

    def weights(self):
        """Under the names that transformers itself saves, with each expert apart."""
        if self.model.config.model_type.startswith("qwen3_5"):
            return _as_qwen3_5_is_sent(self.model)
        with tempfile.TemporaryDirectory() as folder:
            self.model.save_pretrained(folder)
            return load_file(Path(folder, "model.safetensors"))


def _as_qwen3_5_is_sent(model):
    weights = {}
    for name, parameter in model.named_parameters():
        name, array = name.replace("model.", "model.language_model."), parameter.detach().numpy().copy()
        if name.endswith("experts.gate_up_proj"):
            for part, stack in zip(("gate", "up"), np.split(array, 2, axis=1), strict=True):
                weights |= {name.replace("gate_up_proj", f"{at}.{part}_proj.weight"): m for at, m in enumerate(stack)}
        elif name.endswith("experts.down_proj"):
            weights |= {name.replace("down_proj", f"{at}.down_proj.weight"): m for at, m in enumerate(array)}
        else:
            weights[name] = array
    return weights


def largest_difference(weights, other):
    assert weights.keys() == other.keys()
    return max(float(np.abs(weights[name] - other[name]).max()) for name in weights)


def scored(groups):
    return [[list(map(sequence_of, episode)) for episode in group] for group in groups]


def train(ranks, groups):
    return asyncio.run(train_step(ranks, ranks.compiled, scored(groups), ranks.compiled.job.train.optimizer.lr))


def assert_step_matches(ranks, plain, groups, logprob_gap=0):
    """One step on both sides: log-probabilities, loss terms, gradient norm and weights."""
    before = plain.weights()
    expected = plain.step(groups)
    metrics = train(ranks, groups)
    assert abs(metrics["logprob_gap"] - logprob_gap) < TOLERANCE
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=TOLERANCE, abs=TOLERANCE)
    assert largest_difference(plain.weights(), before) > 100 * TOLERANCE
    assert largest_difference(ranks.weights(), plain.weights()) < TOLERANCE
    return metrics


def assert_parity(compiled, max_samples_per_episode=1):
    groups = make_groups(compiled.job, max_samples_per_episode=max_samples_per_episode)
    with ForkedRanks(compiled) as ranks:
        return assert_step_matches(ranks, PlainTrainer(compiled.job), groups)
