"""The fsdp trainer, on real ranks, against the reference implementation."""

import math

import numpy as np
import pytest

from tests.support.models import make_model
from tests.support.parity import (
    PlainTrainer,
    assert_parity,
    assert_step_matches,
    largest_difference,
    make_groups,
    parity_job,
    slow,
    train,
)
from tests.support.ranks import ForkedRanks, RankError
from vime.runtime.system.errors import JobError

pytestmark = pytest.mark.heavy

ALL_OFFLOADS = {"optimizer": True, "parameters": True, "reference": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("qwen3"))


def test_two_updates_on_two_ranks_with_every_term_at_work(model, tmp_path):
    metrics = assert_parity(parity_job(model, 2, {"model.reference": make_model(tmp_path, seed=1)}))
    assert metrics["clip_fraction"] > 0
    assert metrics["kl"] > 0.1
    assert metrics["grad_norm"] > 1  # so the gradient was clipped


@pytest.mark.parametrize(
    ("num_ranks", "changes"),
    [
        slow(1, {}),
        (2, {"train.samples_per_update": 12, "algorithm": {}, "train.optimizer.clip_grad": 0}),
        slow(2, {"algorithm.loss_average": "token"}),
        (3, {"train.samples_per_update": 2, "rollout.prompts_per_step": 2, "rollout.samples_per_prompt": 2}),
        slow(2, {"train.parallel.context": 2}),
        (4, {"train.parallel.context": 4}),
        (4, {"train.parallel.context": 2, "train.recompute": "full"}),
        (2, {"train.offload": ALL_OFFLOADS}),
        slow(2, {"train.offload.parameters": True}),
    ],
    ids=[
        "one rank",
        "one update",
        "token average",
        "fewer samples than ranks",
        "ulysses",
        "ulysses wider than the KV heads",
        "ulysses, data parallelism and recompute",
        "all offloads",
        "parameter offload",
    ],
)
def test_settings(model, num_ranks, changes):
    assert_parity(parity_job(model, num_ranks, changes))


@pytest.mark.parametrize("num_flat_groups", [2, slow(4)])
def test_skipping_flat_groups_changes_no_weight_and_keeps_the_metrics_close(model, num_flat_groups):
    compiled = parity_job(model, 2, {"algorithm": {}, "train.samples_per_update": 12})
    plain, groups = PlainTrainer(compiled.job), make_groups(compiled.job, seed=1)
    for [sample] in (episode for group in groups[:num_flat_groups] for episode in group):
        sample.reward = 1.0
    with ForkedRanks(compiled) as ranks:
        assert_step_matches(ranks, plain, make_groups(compiled.job))
        before, expected, metrics = plain.weights(), plain.step(groups), train(ranks, groups)
        assert largest_difference(plain.weights(), before) > 1e-3  # Adam's momentum moves them regardless
        assert largest_difference(ranks.weights(), plain.weights()) < 1e-5
    assert metrics["grad_norm"] == pytest.approx(expected["grad_norm"], abs=1e-5)
    assert metrics["entropy"] == pytest.approx(expected["entropy"], rel=0.05)
    assert metrics["logprob_gap"] < 1e-5


@pytest.mark.parametrize("loss_average", ["sample", "token"])
def test_uneven_sample_counts(model, loss_average):
    assert_parity(parity_job(model, 2, {"algorithm.loss_average": loss_average}), max_samples_per_episode=3)


@pytest.mark.parametrize(
    ("family", "is_tied"),
    [
        *[("llama", True), ("qwen2", False), ("qwen3_moe", False), ("deepseek_v3", False), ("qwen3_5_moe", False)],
        *[slow("glm4_moe", False), slow("glm4_moe_lite", False), slow("qwen3_next", False), slow("qwen3_5", True)],
    ],
)
def test_model_families(tmp_path, family, is_tied):
    folder = make_model(tmp_path, family, tie_word_embeddings=is_tied, pad_token_id=5)
    assert_parity(parity_job(folder, 2, {"train.parallel.context": 2}))


@pytest.mark.parametrize("changes", [{}, {"train.offload.parameters": True, "train.recompute": "full"}])
def test_one_rank_keeps_tied_weights_tied_and_saves_for_any_layout(tmp_path, changes):
    """One rank in float32 trains without FSDP's wrappers."""
    folder = make_model(tmp_path / "model", tie_word_embeddings=True)
    compiled = parity_job(folder, 1, changes)
    plain = PlainTrainer(compiled.job)
    with ForkedRanks(compiled) as ranks:
        assert_step_matches(ranks, plain, make_groups(compiled.job))
        ranks.call("save", tmp_path / "saved")
    with ForkedRanks(parity_job(folder, 1 if changes else 2)) as ranks:
        ranks.call("load", tmp_path / "saved")
        assert_step_matches(ranks, plain, make_groups(compiled.job, seed=1))


def test_bfloat16_stays_close(model):
    compiled = parity_job(model, 2, {"model.dtype": "bfloat16", "train.samples_per_update": 12})
    groups = make_groups(compiled.job)
    expected = PlainTrainer(compiled.job).step(groups)
    with ForkedRanks(compiled) as ranks:
        metrics = train(ranks, groups)
    assert 1e-4 < metrics["logprob_gap"] < 0.03
    assert metrics["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.02)
    assert metrics["loss"] == pytest.approx(expected["loss"], abs=2e-3)


def test_a_checkpoint_resumes_under_another_layout(model, tmp_path):
    compiled = parity_job(model, 2)
    plain = PlainTrainer(compiled.job)
    with ForkedRanks(compiled) as ranks:
        assert_step_matches(ranks, plain, make_groups(compiled.job))
        ranks.call("save", tmp_path)
    with ForkedRanks(parity_job(model, 3, {"train.offload.parameters": True})) as ranks:
        ranks.call("load", tmp_path)
        assert_step_matches(ranks, plain, make_groups(compiled.job, seed=1))


def bytes_on_device(rank):
    trainer = rank.trainer
    moments = [state["exp_avg"] for state in trainer.optimizer.state.values()]
    kinds = (trainer.parameters.values(), moments, trainer.reference.parameters())
    return [sum(tensor.to_local().untyped_storage().nbytes() for tensor in kind) > 0 for kind in kinds]


def test_taking_turns_on_the_device_frees_memory_and_changes_nothing(model, tmp_path):
    compiled = parity_job(model, 2)
    plain = PlainTrainer(compiled.job)
    with ForkedRanks(compiled) as ranks:
        assert_step_matches(ranks, plain, make_groups(compiled.job))
        weights, files = ranks.weights(), ranks.saved_files(tmp_path / "everything")
        ranks.call("keep_on_device", "weights")
        assert ranks.saved_files(tmp_path / "weights") == files
        assert ranks.call(bytes_on_device)[0] == [True, False, False]
        assert largest_difference(ranks.weights(), weights) == 0
        ranks.call("keep_on_device", "nothing")
        assert ranks.saved_files(tmp_path / "nothing") == files
        assert ranks.call(bytes_on_device)[0] == [False, False, False]
        ranks.call("keep_on_device", "everything")
        assert_step_matches(ranks, plain, make_groups(compiled.job, seed=1))


def test_a_gradient_that_is_not_finite_leaves_the_weights_alone(model):
    compiled = parity_job(model, 2)
    groups = make_groups(compiled.job)
    groups[0][0][0].reward = math.nan
    with ForkedRanks(compiled) as ranks:
        before = ranks.weights()
        with pytest.raises(JobError, match="not finite"):
            train(ranks, groups)
        assert all(np.array_equal(before[name], array) for name, array in ranks.weights().items())


def test_weights_of_another_shape_are_refused(model, tmp_path):
    compiled = parity_job(model, 1, {"model.weights": make_model(tmp_path, intermediate_size=32)})
    with (
        pytest.raises(RankError, match=r"JobError: .* has no \S+ of shape \[96, 64\]"),
        ForkedRanks(compiled),
    ):
        pass


def test_an_unknown_backend_argument_is_refused(model):
    compiled = parity_job(model, 1, {"train.backend_args": {"rms_norm_ep": 1e-5}})
    with pytest.raises(RankError, match="did you mean rms_norm_eps, in model"), ForkedRanks(compiled):
        pass
