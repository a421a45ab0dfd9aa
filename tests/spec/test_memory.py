import json
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.lint import DENSE, MOE
from tests.support.specs import make_job
from vime.spec.families.presets import PRESETS, find_preset
from vime.spec.job_file import JobFile
from vime.spec.models.architecture import Architecture
from vime.spec.models.hardware import GIB
from vime.spec.planning import memory

PUBLISHED_COUNTS = {
    "Qwen/Qwen3-0.6B": 596_049_920,
    "Qwen/Qwen3-1.7B": 1_720_574_976,
    "/models/Qwen3-4B/": 4_022_468_096,
    "Qwen/Qwen3-8B-Base": 8_190_735_360,
    "Qwen/Qwen3-14B": 14_768_307_200,
    "Qwen/Qwen3-32B": 32_762_123_264,
    "Qwen/Qwen3-30B-A3B-Thinking-2507": 30_532_122_624,
    "Qwen/Qwen3-235B-A22B": 235_093_634_560,
    "Qwen/Qwen2.5-0.5B": 494_032_768,
    "Qwen/Qwen2.5-1.5B": 1_543_714_304,
    "Qwen/Qwen2.5-3B": 3_085_938_688,
    "Qwen/Qwen2.5-7B": 7_615_616_512,
    "Qwen/Qwen2.5-14B": 14_770_033_664,
    "Qwen/Qwen2.5-32B": 32_763_876_352,
    "Qwen/Qwen2.5-72B-Instruct": 72_706_203_648,
    "meta-llama/Meta-Llama-3-8B": 8_030_261_248,
    "meta-llama/Llama-3.2-1B": 1_235_814_400,
    "meta-llama/Llama-3.2-3B": 3_212_749_824,
    "meta-llama/Llama-3.3-70B-Instruct": 70_553_706_496,
    # The language model alone, without a vision tower and multi-token prediction.
    "Qwen/Qwen3.5-0.8B": 752_393_024,
    "Qwen/Qwen3.5-2B-Base": 1_881_825_088,
    "Qwen/Qwen3.5-4B": 4_205_751_296,
    "Qwen/Qwen3.5-9B": 8_953_803_264,
}


@pytest.mark.parametrize(("path", "count"), PUBLISHED_COUNTS.items())
def test_a_preset_has_its_published_parameter_count(path, count):
    assert memory.count_parameters(Architecture.from_config(find_preset(path).config)).total == count


@pytest.mark.parametrize(
    "keys",
    [
        {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        {"model_type": "mistral", "head_dim": 24},
        {"model_type": "qwen2"},
        {"model_type": "qwen3"},
        {"model_type": "qwen3_moe", "num_experts": 6, "moe_intermediate_size": 20},
        {"model_type": "qwen3_moe", "num_experts": 6, "decoder_sparse_step": 2, "mlp_only_layers": [0, 3]},
    ],
)
def test_counts_agree_with_transformers_through_the_config_it_saves(keys):
    sizes = {"num_hidden_layers": 6, "hidden_size": 64, "intermediate_size": 80, "vocab_size": 99}
    config = AutoConfig.for_model(**keys, **sizes, num_attention_heads=4, num_key_value_heads=2)
    with torch.device("meta"):
        expected = AutoModelForCausalLM.from_config(config).num_parameters()
    shape = Architecture.from_config(config.to_dict())
    assert memory.count_parameters(shape).total == expected
    stages = sum(memory.count_parameters(shape, range(at, at + 2)).total for at in (0, 2, 4))
    assert stages == expected + shape.tie_word_embeddings * 99 * 64  # the last stage has its own copy


def test_shapes_are_compared_field_by_field():
    small, long, wide = (
        Architecture.from_config(PRESETS[name].config) for name in ("qwen3-0.6b", "qwen3-0.6b-base", "qwen3-1.7b")
    )
    assert small.differences(long) == {}
    assert small.differences(wide) == {"hidden_size": (1024, 2048), "intermediate_size": (3072, 6144)}


def estimate(phase, changes, base=MOE):
    job = make_job(changes, base)
    return phase(job, job.model.shape)


def test_estimates_agree_with_the_published_measurements():
    """Those of docs/memory.md, without the one to which the activations' overhead was fitted."""
    colocated = {
        "placement": "colocated",
        "train.max_tokens_per_device": 8192,
        "rollout.max_response_tokens": 2048,
    }
    peak = estimate(memory.training, colocated).total / GIB
    host = estimate(memory.host, colocated | {"cluster.nodes": None}).total / 8e9
    engine = estimate(memory.generating, {}).parts["engine weights"] / GIB

    assert [peak, host] == pytest.approx([29.22, 102], rel=0.11)
    assert engine == pytest.approx(14.25, rel=0.002)


@pytest.mark.parametrize(("tensor", "context", "expert"), [(4, 1, 8), (2, 2, 4), (1, 1, 2)])
def test_megatron_state_is_6_bytes_a_held_parameter_and_12_an_owned_one(tensor, context, expert):
    parallel = {"tensor": tensor, "context": context, "expert": expert}
    phase = estimate(memory.training, {"train.parallel": parallel, "train.offload": {}})
    experts = 48 * 128 * 3 * 2048 * 768
    dense = 30_532_122_624 - experts
    expected = dense / tensor * (6 + 12 * tensor / 8) + experts / expert * (6 + 12 * expert / 8)
    assert phase.state == pytest.approx(expected, rel=0.005)  # norms and routers are not split


def test_fsdp_shards_16_bytes_a_parameter_and_4_of_the_reference():
    changes = {"train.backend": "fsdp", "train.parallel": {}, "algorithm.kl_loss_coef": 0.1}
    assert estimate(memory.training, changes, DENSE).state == 4_022_468_096 * 20 // 4
    offloaded = changes | {"train.offload": {"optimizer": True, "reference": True}}
    assert estimate(memory.training, offloaded, DENSE).state == 0
    with_pinned_rounding = 4_022_468_096 * (20 + 8 / 3)
    assert estimate(memory.host, offloaded, DENSE).state == pytest.approx(with_pinned_rounding, abs=2)


def test_layers_that_megatron_is_told_not_to_recompute_are_counted_whole():
    def activations(recompute, **arguments):
        changes = {"train.recompute": recompute, "train.backend_args": arguments}
        return estimate(memory.training, changes, DENSE).parts["activations"]

    full, layer = activations("full"), activations("none") / 36
    one_input = (full - layer) / 36
    assert activations("full", recompute_method="block", recompute_num_layers=36) == full
    assert activations("full", recompute_method="block", recompute_num_layers=12) == pytest.approx(
        25 * layer + 12 * one_input
    )
    assert activations("full", recompute_num_layers=4) == pytest.approx(4 * layer + 9 * one_input)


@pytest.mark.parametrize("backend", ["megatron", "fsdp"])
def test_a_checkpoints_size_is_that_of_a_real_ones_tensors(backend):
    jobs = Path(__file__).parents[1] / "stored/52ffd45/jobs"
    job = JobFile.read(jobs / f"runs/{backend}/job.json").job
    shape = Architecture.model_validate(json.loads((jobs / "model/config.json").read_text()))
    entries = FileSystemReader(jobs / f"runs/{backend}/checkpoints/step-2/trainer").read_metadata().state_dict_metadata
    written = sum(e.size.numel() * e.properties.dtype.itemsize for e in entries.values() if hasattr(e, "size"))
    assert memory.checkpoint_bytes(job, memory.count_parameters(shape).total) == pytest.approx(written, rel=0.01)
