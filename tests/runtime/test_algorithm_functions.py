"""A user's advantage and policy loss, on the driver's and the trainers' code, without a model."""

import sys
from dataclasses import replace
from types import ModuleType

import numpy as np
import pytest
import torch

from tests.oracle.cases import BATCHES, assert_equal, by_vime, job_of
from vime.runtime.algorithm.losses import Loss
from vime.runtime.system.errors import JobError
from vime.spec.models.algorithm import CustomFunction
from vime.spec.models.defaults import with_values

BATCH = BATCHES["near"]


@pytest.fixture
def job_with(monkeypatch):
    """Makes a job whose `algorithm.KEY` is a function, under the name mine.part."""
    monkeypatch.setitem(sys.modules, "mine", module := ModuleType("mine"))

    def make(key, function, case="grpo"):
        module.part = function
        return with_values(job_of(case), {f"algorithm.{key}": CustomFunction(function="mine.part")})

    return make


def test_an_advantage_gets_the_rewards_after_the_length_penalty(job_with):
    job = job_with("advantage", lambda rewards: list((rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)), "dapo")
    assert_equal(by_vime(job, BATCH)[0], by_vime(job_of("dapo"), BATCH)[0], "near")


def test_a_flat_group_is_trained_on_if_its_advantages_are_not_zero(job_with):
    flat = replace(BATCH, rewards=np.ones_like(BATCH.rewards))
    results, _ = by_vime(job_with("advantage", lambda lengths: -lengths), flat)
    np.testing.assert_array_equal(results["advantages"], -flat.lengths[:, None] * flat.loss_mask)


def test_a_policy_loss_is_not_called_for_a_response_with_no_token_to_train_on(job_with):
    def gspo(log_probs, old_log_probs, advantages, loss_mask):
        ratio = (((log_probs - old_log_probs) * loss_mask).sum() / loss_mask.sum()).exp()
        return -torch.min(ratio * advantages, ratio.clamp(1 - 3e-4, 1 + 4e-4) * advantages)

    assert not BATCH.loss_mask[-1].any()
    assert_equal(by_vime(job_with("policy_loss", gspo), BATCH)[0], by_vime(job_of("gspo"), BATCH)[0], "near")


@pytest.mark.parametrize("weight", [0.0, 1.0], ids=["a filler", "plain zeros"])
def test_a_micro_batch_that_adds_nothing_still_has_a_backward_pass(job_with, weight):
    loss = Loss.of(job_with("policy_loss", lambda advantages: torch.zeros_like(advantages) / weight))
    log_probs = torch.full([2], -1.0, requires_grad=True)
    columns = {"advantages": torch.ones(2), "weights": torch.full([2], weight), "lengths": torch.tensor([2])}
    loss(log_probs, torch.zeros(2), columns)["loss"].sum().backward()
    assert log_probs.grad.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("key", "function", "problem"),
    [
        ("advantage", lambda rewards: rewards.mean(), "return one number for each of the 4 samples"),
        ("advantage", lambda rewards: None, "return one number for each of the 4 samples"),
        ("advantage", lambda rewards: rewards + np.nan, "return finite numbers"),
        ("advantage", lambda rewards: rewards[4], "failed on the rewards .*IndexError"),
        ("advantage", lambda scores: scores, "name its parameters from: rewards, lengths"),
        ("policy_loss", lambda log_probs: log_probs.mean(), r"gave the shape \[\] for a response of \d+ tokens"),
        ("policy_loss", lambda log_probs: log_probs[None], r"gave the shape \[1, \d+\]"),
        ("policy_loss", lambda log_probs: log_probs.tolist(), "gave a list"),
        ("policy_loss", lambda log_probs: log_probs.log(), "gave a loss that is not finite"),
        ("policy_loss", lambda log_probs: log_probs.detach(), "gave a loss without a gradient"),
        ("policy_loss", lambda logits: logits, "name its parameters from: log_probs"),
    ],
)
def test_a_bad_function_is_named(job_with, key, function, problem):
    with pytest.raises(JobError, match=rf"mine\.part .*{problem}"):
        by_vime(job_with(key, function), BATCH)
