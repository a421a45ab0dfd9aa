"""Every built-in part of an algorithm against the plain formulas of the reference implementation."""

import numpy as np
import pytest
import torch

from tests.oracle.cases import BATCHES, CASES, GROUP_SIZE, NUM_SAMPLES, assert_equal, by_vime, gradients, job_of
from vime.rehearsal.on_device import plain_update


def by_formulas(job, batch):
    samples = batch.samples()
    groups = [samples[start : start + GROUP_SIZE] for start in range(0, NUM_SAMPLES, GROUP_SIZE)]
    advantages = [value for group in groups for value in plain_update.advantages(job, group)]
    masks = torch.nn.utils.rnn.pad_sequence([plain_update.trained_tokens(job, each) for each in samples], True)
    weights = plain_update.token_weights(job, masks.sum(1).tolist())
    leaves = [torch.tensor(values, requires_grad=True) for values in (batch.log_probs, batch.entropy)]
    columns = [*leaves, *map(torch.tensor, (batch.old_log_probs, batch.rollout_log_probs, batch.reference_log_probs))]
    loss = 0
    for advantage, weight, mask, *rows in zip(advantages, weights, masks, *columns, strict=True):
        terms = plain_update.token_terms(job.algorithm, advantage, *(row[mask] for row in rows))
        loss += weight * terms["loss"].sum()
    return {"advantages": np.array(advantages)[:, None] * masks.numpy(), **gradients(loss, *leaves)}


@pytest.mark.parametrize("case", CASES)
def test_value_and_gradient_equal_the_plain_formulas(case):
    for name, batch in BATCHES.items():
        assert_equal(by_vime(job_of(case), batch)[0], by_formulas(job_of(case), batch), name)


@pytest.mark.parametrize("case", CASES)
def test_each_limit_is_reached_by_some_tokens_and_not_by_others(case):
    job = job_of(case)
    _, metrics = by_vime(job, BATCHES["far"])
    limits = {
        "clip_fraction_low": job.algorithm.policy_loss != "sapo" and job.algorithm.clip_low < 1,
        "clip_fraction_high": job.algorithm.policy_loss != "sapo",
        "dual_clip_fraction": job.algorithm.dual_clip,
        "correction_clip_fraction": job.algorithm.correction,
    }
    for name, is_set in limits.items():
        assert 0 < metrics[name] < 0.9 if is_set else not metrics.get(name), name
