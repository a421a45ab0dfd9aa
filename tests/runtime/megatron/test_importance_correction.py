"""Parity of both trainers under `train.overlap`, on samples that older weights generated."""

import pytest
import torch

from tests.support.parity import TOLERANCE, PlainTrainer, assert_step_matches, make_groups, parity_job, slow, train
from tests.support.ranks import ForkedRanks
from vime.runtime.algorithm.losses import ImportanceCorrection
from vime.runtime.sample import samples_of

pytestmark = pytest.mark.heavy

CAP = 2


def overlap_job(model, backend, num_ranks, parallel):
    return parity_job(model, num_ranks, {"train.overlap": True, "train.backend": backend, "train.parallel": parallel})


def stale_groups(plain):
    """Returns groups whose importance ratios lie on both sides of the cap, and their `logprob_gap`."""
    groups, generator, trained = make_groups(plain.job), torch.Generator().manual_seed(0), []
    for sample in (sample for group in groups for sample in samples_of(group)):
        log_ratios = torch.randn(sample.response_length, generator=generator)
        sample.rollout_log_probs = (plain.log_probs(plain.model, sample) - log_ratios).tolist()
        trained.append(log_ratios[torch.tensor(sample.loss_mask) == 1])
    ratios = torch.cat(trained).exp()
    assert min((ratios < 1 / CAP).sum(), ((ratios > 1) & (ratios < CAP)).sum(), (ratios > CAP).sum()) >= 10
    return groups, float(ratios.log().abs().mean())


@pytest.mark.parametrize(
    ("backend", "num_ranks", "parallel"),
    [
        ("fsdp", 4, {"context": 2}),
        ("megatron", 4, {"context": 2, "tensor": 2, "sequence": True}),
        slow("fsdp", 1, {}),
        slow("megatron", 4, {"pipeline": 2}),
    ],
)
def test_two_updates_match_the_reference(models, backend, num_ranks, parallel):
    compiled = overlap_job(models["dense"], backend, num_ranks, parallel)
    plain = PlainTrainer(compiled.job)
    with ForkedRanks(compiled) as ranks:
        assert assert_step_matches(ranks, plain, *stale_groups(plain))["clip_fraction"] > 0


# Wrong weights for a token, from the log-probabilities of the current policy, the old policy and the engine.
MISTAKES = {
    "no correction": lambda current, old, engine: 1,
    "no cap": lambda current, old, engine: (old - engine).exp(),
    "a floor too": lambda current, old, engine: (old - engine).exp().clamp(1 / CAP, CAP),
    "the inverse ratio": lambda current, old, engine: (engine - old).exp().clamp(max=CAP),
    "the current policy's ratio": lambda current, old, engine: (current.detach() - engine).exp().clamp(max=CAP),
}


def plant(rank, mistake, original=ImportanceCorrection.__call__):
    def correct(self, tokens):
        weight = MISTAKES[mistake](tokens["log_probs"], tokens["old_log_probs"], tokens["rollout_log_probs"])
        return {"loss": tokens["loss"] * weight}

    ImportanceCorrection.__call__ = correct if mistake else original


@pytest.mark.parametrize("backend", ["fsdp", "megatron"])
def test_a_wrong_correction_is_caught(models, tmp_path, backend):
    compiled = overlap_job(models["dense"], backend, 1, {})
    plain = PlainTrainer(compiled.job)
    groups, _ = stale_groups(plain)
    expected = plain.step(groups)["grad_norm"]
    with ForkedRanks(compiled) as ranks:
        ranks.call("save", tmp_path)
        for mistake in MISTAKES:
            ranks.call(plant, mistake)
            assert train(ranks, groups)["grad_norm"] != pytest.approx(expected, rel=100 * TOLERANCE), mistake
            ranks.call("load", tmp_path)
        ranks.call(plant, None)  # the control: nothing but the mistakes made the difference
        assert train(ranks, groups)["grad_norm"] == pytest.approx(expected, rel=TOLERANCE)
