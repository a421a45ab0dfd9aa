"""Parity of both trainers under each algorithm. One set of ranks serves all algorithms, since starting one is slow."""

import functools
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.support.parity import (
    TOLERANCE,
    PlainTrainer,
    assert_step_matches,
    largest_difference,
    make_groups,
    parity_job,
    slow,
    train,
)
from tests.support.ranks import ForkedRanks, RankError
from vime.rehearsal.on_device.plain_update import trained_tokens
from vime.runtime.sample import Sample, samples_of

pytestmark = pytest.mark.heavy

FUNCTIONS = str(Path(__file__).with_name("functions"))
MAX_RESPONSE_TOKENS = 14
REGULARIZED = {"kl_loss_coef": 0.1, "entropy_coef": 0.02}

LAYOUTS = {
    "fsdp, context": ("fsdp", "dense", 4, {"context": 2}),
    "megatron, context": ("megatron", "dense", 2, {"context": 2}),
}
FURTHER_LAYOUTS = {
    "fsdp, one rank": ("fsdp", "dense", 1, {}),
    "megatron, tensor": ("megatron", "dense", 2, {"tensor": 2}),
    "megatron, pipeline and context": ("megatron", "dense", 4, {"pipeline": 2, "context": 2}),
    "megatron, expert, tensor and context": ("megatron", "moe", 4, {"expert": 2, "tensor": 2, "context": 2}),
    "megatron, expert and data": ("megatron", "moe", 2, {"expert": 2}),
}


def job_on(models, layout, algorithm):
    backend, kind, num_ranks, parallel = (LAYOUTS | FURTHER_LAYOUTS)[layout]
    changes = {"train.backend": backend, "train.parallel": parallel, "algorithm": algorithm}
    changes |= {"rollout.max_response_tokens": MAX_RESPONSE_TOKENS, "python_path": [FUNCTIONS]}
    return parity_job(models[kind], num_ranks, changes)


def custom(function):
    return {"policy_loss": {"function": f"policy_losses.{function}"}}


def set_job(rank, job):
    rank.compiled = rank.compiled.model_copy(update={"job": job})


class ReusedRanks:
    """Ranks that go back to their first weights and optimizer state for each algorithm."""

    def __init__(self, ranks, job_for, start):
        self.ranks, self.job_for, self.start = ranks, job_for, start
        ranks.call("save", start)
        self.groups, self.gaps = stale_groups(PlainTrainer(ranks.compiled.job))

    def restart(self, algorithm):
        self.ranks.compiled = self.job_for(algorithm)
        self.ranks.call(set_job, self.ranks.compiled.job)
        self.ranks.call("load", self.start)

    def assert_parity(self, algorithm):
        self.restart(algorithm)
        job = self.ranks.compiled.job
        is_trained = torch.cat([trained_tokens(job, sample) for group in self.groups for sample in samples_of(group)])
        return assert_step_matches(self.ranks, PlainTrainer(job), self.groups, self.gaps[is_trained].abs().mean())

    def train(self, algorithm):
        self.restart(algorithm)
        return train(self.ranks, self.groups), self.ranks.weights()

    @functools.cached_property
    def weights_after_grpo(self):
        return self.train({})[1]


def stale_groups(plain):
    """Returns groups from an engine that is a little off, and by how much at each token. The longest are truncated."""
    groups, rng, gaps = make_groups(plain.job, seed=1), random.Random(0), []
    # The second update meets responses of the first with opposite rewards. Their ratios pass even the widest limits.
    groups[2] = [[replace(sample, reward=1 - sample.reward)] for [sample] in groups[0]]
    # It meets others with the same rewards, whose ratios have moved to the side that PPO clips.
    groups[3] = [[replace(sample)] for [sample] in groups[1]]
    for sample in (sample for group in groups for sample in samples_of(group)):
        noise = [rng.gauss(0, 0.4) for _ in sample.loss_mask]
        sample.rollout_log_probs = (plain.log_probs(plain.model, sample) - torch.tensor(noise)).tolist()
        gaps += noise
        if sample.response_length == MAX_RESPONSE_TOKENS:
            sample.status = Sample.Status.TRUNCATED
    return groups, torch.tensor(gaps)


@pytest.fixture(scope="module", params=[*LAYOUTS, *map(slow, FURTHER_LAYOUTS)])
def reused(request, models, tmp_path_factory):
    job_for = functools.partial(job_on, models, request.param)
    # The first job has what ranks load only as they start: the reference model, and python_path.
    with ForkedRanks(job_for(REGULARIZED | custom("gspo"))) as ranks, pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(FUNCTIONS)  # for the driver; any earlier, and the ranks would inherit it
        yield ReusedRanks(ranks, job_for, tmp_path_factory.mktemp("start"))


@pytest.mark.parametrize("name", ["grpo", "dapo", "gspo", "dr_grpo", "rloo", "cispo", "sapo"])
def test_a_preset_matches_the_reference_and_differs_from_grpo(reused, name):
    grpo, metrics = reused.weights_after_grpo, reused.assert_parity({"name": name})
    difference = largest_difference(reused.ranks.weights(), grpo)
    assert difference == 0 if name == "grpo" else difference > 100 * TOLERANCE
    # Only the second update can clip, so 0.5 would be all of its tokens. SAPO has a gate in place of clipping.
    assert metrics["clip_fraction"] == 0 if name == "sapo" else 0 < metrics["clip_fraction"] < 0.45


SETTINGS = {
    "dual clip": {"dual_clip": 3},
    "token mask": {"correction": {"mode": "mask", "low": 0.7, "high": 1.5}},
    "sequence truncation": {"correction": {"level": "sequence", "low": 0.5}},
    "gspo with a sequence mask and every other term": REGULARIZED
    | {"name": "gspo", "dual_clip": 1.5, "correction": {"level": "sequence", "mode": "mask", "high": 3}},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_dual_clip_or_a_correction_matches_the_reference(reused, name):
    metrics = reused.assert_parity(SETTINGS[name])
    for key, metric in {"dual_clip": "dual_clip_fraction", "correction": "correction_clip_fraction"}.items():
        assert 0 < metrics[metric] < 0.9 if key in SETTINGS[name] else metric not in metrics


def test_overlong_filtering_matches_the_reference(reused):
    grpo = reused.weights_after_grpo
    reused.assert_parity({"overlong": {"penalty": 0, "mask": True}})
    assert largest_difference(reused.ranks.weights(), grpo) > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("function", "built_in"),
    [("gspo", {"name": "gspo"}), ("corrected_ppo_with_entropy", {"correction": True, "entropy_coef": 0.02})],
    ids=["gspo", "ppo"],
)
def test_a_users_policy_loss_equals_the_built_in_one(reused, function, built_in):
    masked = {"overlong": {"mask": True}}  # so one response has no token to train on
    expected, expected_weights = reused.train(masked | built_in)
    metrics, weights = reused.train(masked | custom(function))
    for name in ("loss", "grad_norm", "entropy"):
        assert metrics[name] == pytest.approx(expected[name], rel=TOLERANCE, abs=TOLERANCE)
    assert largest_difference(weights, expected_weights) < TOLERANCE


@pytest.mark.parametrize(
    ("layout", "function", "problem"),
    [
        ("megatron, context", "not_a_number", "a loss that is not finite"),
        slow("megatron, context", "averaged", r"the shape \[\]"),
        slow("fsdp, context", "not_a_number", "a loss that is not finite"),
        slow("fsdp, context", "averaged", r"the shape \[\]"),
    ],
)
def test_a_rank_names_the_policy_loss_that_gave_a_bad_result(models, monkeypatch, layout, function, problem):
    monkeypatch.syspath_prepend(FUNCTIONS)
    compiled = job_on(models, layout, custom(function))
    with ForkedRanks(compiled) as ranks, pytest.raises(RankError, match=rf"policy_losses\.{function} gave {problem}"):
        train(ranks, make_groups(compiled.job))
