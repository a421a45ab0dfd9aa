"""Ways in which Megatron and Bridge give wrong numbers without an error.

Each test takes one fix away, and shows that a job which test_parity.py passes then fails. When one of these
tests fails, the library has been mended and the fix can go.
"""

import pytest
import torch
import torch.distributed as dist

from tests.runtime.megatron.jobs import megatron_job, resumed_and_unbroken
from tests.support.models import MOONLIGHT, make_model
from tests.support.parity import TOLERANCE, PlainTrainer, assert_parity, largest_difference, make_groups, slow, train
from tests.support.ranks import ForkedRanks

pytestmark = pytest.mark.heavy


def trainer_modules(rank):
    from vime.runtime.devices import device_of

    device_of(rank.compiled, "local").prepare_megatron()
    from vime.runtime.trainers.megatron import optimizer, provider

    return provider, optimizer


def leave_yarn_unscaled(rank):
    provider, _ = trainer_modules(rank)
    settings = provider.architecture_settings
    provider.architecture_settings = lambda *args: settings(*args) | {"yarn_rotary_scaling_factor": 1.0}


def leave_the_router_to_bridge(rank):
    provider, _ = trainer_modules(rank)
    settings, rate = provider.architecture_settings, "moe_router_bias_update_rate"
    provider.architecture_settings = lambda *args: {k: v for k, v in settings(*args).items() if k != rate}


def give_the_latent_norms_the_models_epsilon(rank):
    trainer_modules(rank)
    from vime.runtime.trainers.megatron import layers

    layers.LATENT_NORM_EPS = 1e-2


def number_a_packs_tokens_from_0(rank):
    trainer_modules(rank)
    from vime.runtime.trainers.megatron.rope import Rope

    angles = Rope.angles
    Rope.angles = lambda rope, positions: angles(rope, torch.arange(len(positions)))


def scatter_strided_slices(rank):
    trainer_modules(rank)
    from vime.runtime.devices.cpu.megatron.torch_patches import gloo_scatter

    dist.scatter = gloo_scatter


def use_sequential_experts(rank):
    trainer_modules(rank)[0].MEGATRON_REQUIRED["moe_grouped_gemm"] = False


def skip_initialisation(rank):
    trainer_modules(rank)[0].MEGATRON_REQUIRED["perform_initialization"] = False


def leave_decay_to_megatron(rank):
    trainer_modules(rank)[1].exempt_from_decay = lambda groups: None


def leave_experts_unmarked(rank):
    trainer_modules(rank)[1].mark_experts = lambda model: None


def load_steps_as_megatron_does(rank):
    optimizer = rank.trainer.optimizer.megatron
    optimizer.load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize(
    ("without_fix", "kind", "num_ranks", "parallel", "symptom"),
    [
        (number_a_packs_tokens_from_0, "moonlight", 1, {}, "logprob_gap"),
        slow(leave_yarn_unscaled, "yarn", 1, {}, "logprob_gap"),
        slow(scatter_strided_slices, "dense", 2, {"tensor": 2}, "logprob_gap"),
        slow(use_sequential_experts, "moe", 2, {"expert": 2}, "logprob_gap"),
        slow(skip_initialisation, "dense", 2, {"tensor": 2}, "grad_norm"),
        (leave_experts_unmarked, "moe", 2, {"tensor": 2}, "grad_norm"),
    ],
)
def test_a_metric_goes_wrong(models, without_fix, kind, num_ranks, parallel, symptom):
    compiled = megatron_job(models[kind], num_ranks, **parallel)
    groups = make_groups(compiled.job)
    expected = PlainTrainer(compiled.job).step(groups) | {"logprob_gap": 0}
    with ForkedRanks(compiled, without_fix) as ranks:
        assert abs(train(ranks, groups)[symptom] - expected[symptom]) > 100 * TOLERANCE


def test_the_routers_bias_moves(models):
    compiled, name = megatron_job(models["moonlight"]), "model.layers.1.mlp.gate.e_score_correction_bias"
    with ForkedRanks(compiled, leave_the_router_to_bridge) as ranks:
        before = ranks.weights()[name]
        train(ranks, make_groups(compiled.job))
        assert abs(ranks.weights()[name] - before).max() > 10 * TOLERANCE


@pytest.mark.slow
def test_the_latent_norms_take_the_models_epsilon(tmp_path):
    folder = make_model(tmp_path, **MOONLIGHT | {"rms_norm_eps": 1e-2})
    assert_parity(compiled := megatron_job(folder))
    PlainTrainer(compiled.job).step(groups := make_groups(compiled.job))
    with ForkedRanks(compiled, give_the_latent_norms_the_models_epsilon) as ranks:
        assert train(ranks, groups)["logprob_gap"] > 100 * TOLERANCE


def test_norms_decay(models):
    compiled = megatron_job(models["dense"])
    groups, plain = make_groups(compiled.job), PlainTrainer(compiled.job)
    plain.step(groups)
    with ForkedRanks(compiled, leave_decay_to_megatron) as ranks:
        train(ranks, groups)
        norm = ranks.weights()["model.norm.weight"]
    assert (plain.weights()["model.norm.weight"] - norm).min() > 10 * TOLERANCE


def test_resumed_parameters_share_one_step_count(models, tmp_path):
    compiled = megatron_job(models["dense"])
    assert largest_difference(*resumed_and_unbroken(compiled, tmp_path / "ours")) == 0
    weights = resumed_and_unbroken(compiled, tmp_path / "theirs", load_steps_as_megatron_does)
    assert largest_difference(*weights) > 10 * TOLERANCE
