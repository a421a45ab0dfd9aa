"""The driver's side of GRPO, and the loss's parts, on values that can be worked out by hand."""

import asyncio
import math

import numpy as np
import pytest
import torch

from benchmarks.in_process import StandInTrainer
from tests.support.parity import scored
from tests.support.specs import make_job, make_job_file
from vime.runtime.algorithm import columns
from vime.runtime.algorithm.advantages import normalized
from vime.runtime.algorithm.losses import Loss, PpoLoss
from vime.runtime.algorithm.schedule import learning_rate
from vime.runtime.algorithm.step import train_step
from vime.runtime.algorithm.updates import Algorithm
from vime.runtime.sample import Sample
from vime.runtime.system.errors import JobError
from vime.runtime.trainers import log_probs
from vime.spec.models.training import Optimizer


def test_advantages_use_the_sample_deviation_and_a_flat_group_gets_exactly_zero():
    assert normalized(np.array([1.0, 0, 0, 0]), np.ones(4)) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert normalized(np.full(3, 0.1), np.ones(3)).tolist() == [0, 0, 0]


def test_an_episodes_samples_share_one_samples_weight_and_a_removed_one_has_none():
    def sample(length, **fields):
        return Sample(tokens=[9] + [1] * length, response_length=length, reward=length, **fields)

    group = [[sample(1), sample(3)], [sample(2), sample(5, remove_sample=True)]]
    [update] = Algorithm.of(make_job({"algorithm.entropy_coef": 0.1})).plan(scored([group]))
    assert [sequence.column("weights").tolist() for sequence in update] == [
        [1 / 8],
        [1 / 8] * 3,
        [1 / 4] * 2,
        [0] * 5,
    ]


def test_a_new_column_is_one_entry_and_reaches_the_trainer_only_if_the_loss_names_it(monkeypatch):
    class Recording(StandInTrainer):
        async def update(self, shares, lr):
            self.sequence = shares[0][0][0]
            return await super().update(shares, lr)

    def sent(values):
        sample = Sample(tokens=[9, 1, 2], response_length=2, reward=1, metadata={"from_tool": values})
        asyncio.run(train_step(trainer := Recording(), make_job_file(), scored([[[sample]]]), lr=1))
        return trainer.sequence.columns

    monkeypatch.setitem(columns.FROM_SAMPLE, "from_tool", lambda sample: np.array(sample.metadata["from_tool"]))
    assert sent([0, 1]).keys() == {"advantages", "weights"}
    monkeypatch.setattr(PpoLoss, "columns", (*PpoLoss.columns, "from_tool"))
    assert sent([0, 1])["from_tool"].tolist() == [0, 1]
    with pytest.raises(JobError, match="1 values of from_tool for 2 response tokens"):
        sent([1])


def test_overlap_refuses_a_sample_without_the_engines_log_probabilities():
    groups = scored([[[Sample(tokens=[9, 1], response_length=1, reward=1)]]])
    with pytest.raises(
        JobError, match=r"correction, which train\.overlap turns on, needs every sample's rollout_log_probs"
    ):
        asyncio.run(train_step(StandInTrainer(), make_job_file({"train.overlap": 2}), groups, lr=1))


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]),
        ("cosine", [0.5, 1, 1, 0.75, 0.25]),
    ],
)
def test_schedules(schedule, rates):
    optimizer = Optimizer(lr=1, schedule=schedule, warmup_steps=2)
    assert [learning_rate(optimizer, step, 5) for step in range(1, 6)] == pytest.approx(rates)


@pytest.mark.parametrize(
    ("estimator", "log_ratio", "kl"),
    [
        ("k1", 1, -1),
        ("k2", 1, 0.5),
        ("k3", 3, math.exp(3) - 4),
        ("low_var_kl", 1, math.e - 2),
        ("low_var_kl", 500, 10),
    ],
)
def test_kl_estimators_and_their_gradients_are_finite(estimator, log_ratio, kl):
    ours = torch.tensor([-float(log_ratio)], requires_grad=True)
    loss, zero = Loss.of(make_job({"algorithm": {"kl_loss_coef": 1, "kl_type": estimator}})), torch.zeros(1)
    terms = loss(ours, zero, {"advantages": zero, "reference_log_probs": zero})
    terms["loss"].backward()
    assert terms["kl"].item() == terms["loss"].item() == pytest.approx(kl)
    assert ours.grad.isfinite()


def test_with_overlap_a_token_is_weighted_by_its_importance_ratio_up_to_two():
    ours = torch.tensor([0.1, 0.3, 0.9]).log().requires_grad_()
    columns = {"advantages": torch.ones(3), "rollout_log_probs": torch.full([3], 0.2).log()}
    Loss.of(make_job({"train.overlap": True}))(ours, torch.zeros(3), columns)["loss"].sum().backward()
    assert ours.grad.tolist() == pytest.approx([-0.5, -1.5, -2])


def test_chunked_log_probs_and_entropy_equal_whole_logits_with_their_gradients(monkeypatch):
    monkeypatch.setattr(log_probs, "LOGITS_PER_CHUNK", 150)
    torch.manual_seed(0)
    hidden, weight = torch.randn(10, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    targets, mix = torch.randint(50, [10]), torch.randn(2, 10)
    whole = torch.distributions.Categorical(logits=hidden @ weight.T / 0.7)
    expected = torch.stack([whole.log_prob(targets), whole.entropy()])
    chunked = torch.stack(log_probs.token_log_probs(hidden, weight, targets, 0.7))
    torch.testing.assert_close(chunked, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad((side * mix).sum(), [hidden, weight]) for side in (chunked, expected))
    )


def test_a_rank_with_nothing_to_score_gets_a_gradient_of_zeros_without_an_empty_product(monkeypatch):
    monkeypatch.delattr(torch, "mm")
    hidden, weight = torch.zeros(0, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    log_probs.token_log_probs(hidden, weight, torch.zeros(0, dtype=torch.long), 1)[0].sum().backward()
    assert weight.grad.equal(torch.zeros(50, 8))
