"""LoRA on both trainers, against peft."""

import asyncio
import gc

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.runtime.megatron.jobs import ALL_OFFLOADS, assert_refused, resumed_and_unbroken
from tests.support.lora import PeftTrainer
from tests.support.models import make_model
from tests.support.parity import (
    assert_step_matches,
    largest_difference,
    make_groups,
    parity_job,
    scored,
    slow,
    train,
)
from tests.support.ranks import ForkedRanks
from vime.cli.main import main
from vime.runtime.output.checkpoints.manifest import Manifest
from vime.runtime.output.checkpoints.settings import learning_settings
from vime.runtime.output.checkpoints.store import TRAINER
from vime.runtime.output.paths import Output
from vime.spec.planning import memory

pytestmark = pytest.mark.heavy

RECOMPUTED = {"train.recompute": "full"}
BFLOAT16 = {"model.dtype": "bfloat16"}
TOKENS = torch.arange(3, 40)[None]


def lora_job(model, backend, num_ranks=1, changes=None, **parallel):
    keys = {"train.backend": backend, "train.parallel": parallel, "train.lora": {"rank": 4, "alpha": 12}}
    return parity_job(model, num_ranks, keys | (changes or {}))


@pytest.mark.parametrize(
    ("backend", "kind", "num_ranks", "parallel", "changes"),
    [
        ("fsdp", "dense", 2, {"context": 2}, RECOMPUTED),
        ("megatron", "tied", 4, {"tensor": 2, "pipeline": 2}, RECOMPUTED),
        ("megatron", "deepseek", 2, {"tensor": 2, "expert": 2}, {}),
        slow("fsdp", "tied", 1, {}, {}),
        slow("fsdp", "dense", 3, {}, {"train.offload": ALL_OFFLOADS}),
        slow("fsdp", "qwen3.5", 2, {}, {}),
        slow("fsdp", "moonlight", 2, {}, {}),
        slow("megatron", "dense", 2, {"tensor": 2, "sequence": False}, {"train.lora.targets": ["v_proj", "up_proj"]}),
        slow("megatron", "dense", 4, {"tensor": 4}, {}),
        slow("megatron", "qwen2", 4, {"context": 2}, {"train.offload": ALL_OFFLOADS}),
        slow("megatron", "moe", 2, {"expert": 2}, {}),
        slow("megatron", "glm", 2, {"tensor": 2}, {"train.recompute": "selective"}),
    ],
)
def test_parity_with_peft(models, backend, kind, num_ranks, parallel, changes):
    compiled = lora_job(models[kind], backend, num_ranks, changes, **parallel)
    plain = PeftTrainer(compiled.job)
    with ForkedRanks(compiled) as ranks:
        assert_step_matches(ranks, plain, make_groups(compiled.job))
        assert assert_step_matches(ranks, plain, make_groups(compiled.job, seed=1))["kl"] > 1e-4
        assert ranks.call(has_a_second_model) == [False] * num_ranks


def has_a_second_model(rank):
    return rank.trainer.reference is not None


@pytest.mark.parametrize("backend", [slow("fsdp"), slow("megatron")])
def test_another_reference_is_a_second_model(models, tmp_path, backend):
    compiled = lora_job(models["dense"], backend, 1, {"model.reference": make_model(tmp_path, seed=1)})
    with ForkedRanks(compiled) as ranks:
        assert assert_step_matches(ranks, PeftTrainer(compiled.job), make_groups(compiled.job))["kl"] > 0.1
        assert ranks.call(has_a_second_model) == [True]


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits


def files_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("backend", "kind", "parallel"),
    [("megatron", "moe", {"pipeline": 2}), ("fsdp", "qwen3.5", {}), slow("megatron", "dense", {"tensor": 2})],
)
def test_a_checkpoint_has_only_adapters_and_gives_a_merged_model_and_one_for_peft(
    models, tmp_path, backend, kind, parallel
):
    compiled = lora_job(models[kind], backend, 2, {"output_root": tmp_path}, **parallel)
    output = Output.of(compiled.job)
    with ForkedRanks(compiled) as ranks:
        train(ranks, make_groups(compiled.job))
        ranks.call("save", saved := output.checkpoint(1) / TRAINER)
        ranks.call("write_model", output.model)
    assert all(
        ".lora_" in key
        for key in FileSystemReader(saved).read_metadata().state_dict_metadata.keys() - {"optimizer.num_steps"}
    )

    whole_model = AutoModelForImageTextToText if kind == "qwen3.5" else AutoModelForCausalLM
    start, merged = (
        whole_model.from_pretrained(each, experts_implementation="eager") for each in (models[kind], output.model)
    )
    assert (logits(start) - logits(merged)).abs().max() > 1e-2
    assert (logits(PeftModel.from_pretrained(start, output.model / "adapter")) - logits(merged)).abs().max() < 1e-5

    Manifest(step=1, settings=learning_settings(compiled.job)).seal(output.checkpoint(1))
    output.job_file.write_text(compiled.to_json())
    exported = tmp_path / "exported"
    assert main(["export", str(output.root), "-o", str(exported)]) == 0
    assert files_of(exported).keys() == files_of(output.model).keys()
    for name in ("model-00001.safetensors", "adapter/adapter_model.safetensors"):
        torch.testing.assert_close(load_file(exported / name), load_file(output.model / name), rtol=0, atol=1e-7)


@pytest.mark.parametrize(("backend", "parallel"), [("megatron", {"tensor": 2}), slow("fsdp", {})])
def test_a_resumed_job_goes_on_bit_for_bit_and_another_layout_loads_its_checkpoint(models, tmp_path, backend, parallel):
    compiled = lora_job(models["dense"], backend, 2, **parallel)
    resumed, unbroken = resumed_and_unbroken(compiled, tmp_path)
    assert largest_difference(resumed, unbroken) == 0
    with ForkedRanks(lora_job(models["dense"], backend, 3)) as ranks:
        ranks.call("load", tmp_path)
        train(ranks, make_groups(compiled.job, seed=1))
        assert largest_difference(ranks.weights(), unbroken) < 1e-5


def log_probs_of(ranks):
    batch = [episode[0] for episode in scored(make_groups(ranks.compiled.job, seed=2))[0]]
    return asyncio.run(ranks.log_probs([[batch]] * 2, False))[0][1][0]


@pytest.mark.parametrize(("backend", "parallel"), [("fsdp", {}), slow("megatron", {"tensor": 2})])
def test_in_bfloat16_the_trainer_computes_exactly_with_the_weights_that_engines_get(
    models, tmp_path, backend, parallel
):
    """At this rate, merging rounds most of the adapters' product away. A separate branch would still count it."""
    changes = BFLOAT16 | {"train.optimizer.lr": 2e-4}
    compiled = lora_job(models["dense"], backend, 2, changes, **parallel)
    with ForkedRanks(compiled) as ranks:
        start, before = ranks.weights(), log_probs_of(ranks)
        train(ranks, make_groups(compiled.job))
        end, after = ranks.weights(), log_probs_of(ranks)
        ranks.call("write_model", tmp_path)
    name = "model.layers.0.mlp.up_proj.weight"
    assert 0.05 < np.mean(start[name] != end[name]) < 0.95
    with ForkedRanks(lora_job(tmp_path, backend, 2, changes | {"train.lora": None}, **parallel)) as ranks:
        assert np.array_equal(log_probs_of(ranks), after)
    assert not np.array_equal(before, after)


def bytes_of_state():
    """The storage of every tensor that is alive in the process."""
    gc.unfreeze()
    gc.collect()
    tensors = [each for each in gc.get_objects() if isinstance(each, torch.Tensor) and not each.is_meta]
    tensors = [getattr(each, "_local_tensor", each) for each in tensors]
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


def measure_before_each_step(rank):
    register_optimizer_step_pre_hook(lambda *_: setattr(rank, "num_bytes", bytes_of_state()))


def measured(rank):
    return rank.num_bytes


@pytest.mark.parametrize("backend", ["fsdp", slow("megatron")])
def test_the_trainers_state_is_as_planned_and_under_40_percent_of_full_trainings(tmp_path, backend):
    folder = make_model(tmp_path, hidden_size=256, intermediate_size=768, num_attention_heads=8, num_hidden_layers=4)
    changes = BFLOAT16 | {"model.architecture": str(folder / "config.json"), "train.samples_per_update": 12}
    sizes = []
    for lora in ({"rank": 8}, None):
        compiled = lora_job(folder, backend, 1, changes | {"train.lora": lora, "algorithm": {}})
        with ForkedRanks(compiled) as ranks:
            ranks.call(measure_before_each_step)
            train(ranks, make_groups(compiled.job))
            sizes += ranks.call(measured)
        assert sizes[-1] == pytest.approx(memory.training(compiled.job, compiled.job.model.shape).state, rel=0.05)
    assert sizes[0] < 0.4 * sizes[1]


def leave_the_embedding_without_a_gradient(rank):
    original = torch.Tensor.requires_grad_
    torch.Tensor.requires_grad_ = lambda tensor, *flag: original(tensor, *flag) if flag else tensor


@pytest.mark.slow
def test_recomputed_layers_need_an_input_with_a_gradient(models):
    compiled = lora_job(models["dense"], "megatron", 1, RECOMPUTED)
    with ForkedRanks(compiled, leave_the_embedding_without_a_gradient) as ranks:
        assert train(ranks, make_groups(compiled.job))["grad_norm"] == 0


def test_a_target_that_the_real_model_lacks_is_refused(models):
    assert_refused(
        lora_job(models["dense"], "fsdp", 1, {"train.lora.targets": ["linear_qkv"]}), ".*no linear layer linear_qkv"
    )
