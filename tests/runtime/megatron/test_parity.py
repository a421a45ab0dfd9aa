"""The megatron trainer, on real ranks, against the reference implementation."""

import pytest
import torch

from tests.runtime.megatron.jobs import ALL_OFFLOADS, megatron_job
from tests.support.models import make_model
from tests.support.parity import PlainTrainer, assert_parity, make_groups, slow, train
from tests.support.ranks import ForkedRanks

pytestmark = pytest.mark.heavy


def case(kind, num_ranks, *marks, **parallel):
    name = ", ".join([f"{kind} on {num_ranks}", *(f"{key} {value}" for key, value in parallel.items())])
    return pytest.param(kind, num_ranks, parallel, id=name, marks=marks)


@pytest.mark.parametrize(
    ("kind", "num_ranks", "parallel"),
    [
        case("dense", 1, pytest.mark.slow),
        case("dense", 2),
        case("dense", 2, tensor=2, sequence=False),
        case("dense", 2, pytest.mark.slow, tensor=2),
        case("dense", 2, pytest.mark.slow, pipeline=2),
        case("dense", 2, pytest.mark.slow, context=2),
        case("tied", 3, pipeline=3, first_stage_layers=1, last_stage_layers=1),
        case("tied", 8, pytest.mark.slow, tensor=2, pipeline=2, context=2),
        case("moe", 2, pytest.mark.slow, expert=2),
        case("moe", 2, tensor=2),
        case("moe", 2, expert_tensor=2),
        case("moe", 8, tensor=2, pipeline=2, expert=2, expert_tensor=2),
        case("moe without normalised weights", 1),
        case("qwen2", 2, tensor=2),
        case("llama 3", 1),
        case("yarn", 2, context=2),
        case("deepseek", 4, tensor=2, pipeline=2, expert=2),
        case("moonlight", 2, context=2, expert=2),
        case("glm with yarn", 2, tensor=2, expert=2),
        case("deepseek", 1, pytest.mark.slow),
        case("moonlight", 4, pytest.mark.slow, tensor=2, expert=2, expert_tensor=2),
        case("glm", 4, pytest.mark.slow, pipeline=2, context=2, expert=2),
        case("odd vocabulary", 4, tensor=2, pipeline=2),
        case("dense", 4, pytest.mark.slow, tensor=4),
        case("dense", 3, pytest.mark.slow, context=3),
        case("tied", 4, pytest.mark.slow, pipeline=2, first_stage_layers=3),
        case("moe", 2, pytest.mark.slow, tensor=2, expert_tensor=2),
        case("moe", 8, pytest.mark.slow, tensor=2, context=2, expert=4),
    ],
)
def test_layouts(models, kind, num_ranks, parallel):
    assert_parity(megatron_job(models[kind], num_ranks, **parallel))


def test_every_term_is_at_work(models, tmp_path):
    changes = {"model.reference": make_model(tmp_path, seed=1)}
    metrics = assert_parity(megatron_job(models["dense"], 2, changes, tensor=2), max_samples_per_episode=3)
    assert metrics["clip_fraction"] > 0
    assert metrics["kl"] > 0.1
    assert metrics["grad_norm"] > 1  # so the gradient was clipped


FEW_SAMPLES = {"train.samples_per_update": 1, "rollout.prompts_per_step": 1, "rollout.samples_per_prompt": 2}
SETTINGS = {
    "full recompute and all offloads": {"train.recompute": "full", "train.offload": ALL_OFFLOADS},
    "selective recompute, no clipping and no reference": {
        "train.recompute": "selective",
        "train.optimizer.clip_grad": 0,
        "algorithm": {},
    },
    "a replica with only a filler": FEW_SAMPLES,
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings(models, name):
    assert_parity(megatron_job(models["moe"], 4, SETTINGS[name], context=2, expert=2))


def precisions(rank):
    trainer = rank.trainer
    state = (values for _, _, state in trainer.optimizer._shards() for values in state.values())
    gradients = (parameter.main_grad for parameter in trainer.policy.gpt.parameters())
    exported = (tensor for _, tensor in rank.export())
    return [{tensor.dtype for tensor in kind} for kind in (exported, gradients, state)]


@pytest.mark.parametrize("offload", [False, slow(True)], ids=["on the device", "offloaded"])
def test_bfloat16_stays_close(models, offload):
    changes = {"model.dtype": "bfloat16", "train.offload.optimizer": offload}
    compiled = megatron_job(models["tied"], 4, changes, tensor=2, pipeline=2)
    groups, plain = make_groups(compiled.job), PlainTrainer(compiled.job)
    expected = plain.step(groups)
    with ForkedRanks(compiled) as ranks:
        before = ranks.weights()
        metrics = train(ranks, groups)
        after = ranks.weights()
        assert ranks.call(precisions)[0] == [{torch.bfloat16}, {torch.float32}, {torch.float32}]
    assert 1e-4 < metrics["logprob_gap"] < 0.04
    assert metrics["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.03)
    assert metrics["loss"] == pytest.approx(expected["loss"], abs=1e-2)
    name = "model.layers.0.mlp.down_proj.weight"
    target = plain.weights()[name]
    assert abs(after[name] - target).mean() < abs(before[name] - target).mean() / 5
