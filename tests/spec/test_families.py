"""What vime derives from a family's config.json, against what transformers builds from it."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.lint import CPU, DENSE, findings_for
from tests.support.models import MOONLIGHT, OWN_SHAPES, make_model
from tests.support.specs import make_job
from vime.compile.render import render
from vime.runtime.models.checkpoint import trained_shapes
from vime.spec.families import FAMILIES
from vime.spec.families.overrides import overridden
from vime.spec.families.presets import PRESETS, find_preset
from vime.spec.families.tensors import all_weights, cache_bytes, stored_name
from vime.spec.job_file import JobFile
from vime.spec.models.architecture import Architecture
from vime.spec.planning import memory

REAL_SIZES = ["qwen3-next-80b-a3b-instruct", "qwen3.5-27b", "qwen3.5-397b-a17b", "deepseek-v3", "moonlight-16b-a3b"]
REAL_SIZES += ["glm-4.5", "glm-4.5-air", "glm-4.7-flash"]


def shape_of(preset):
    return Architecture.from_config(PRESETS[preset].config)


@pytest.mark.parametrize(
    "keys",
    [*({"model_type": name} for name in OWN_SHAPES), MOONLIGHT, {"model_type": "qwen3_5", "tie_word_embeddings": True}],
)
def test_the_listed_tensors_are_those_of_a_checkpoint(tmp_path, keys):
    shape = Architecture.from_config(json.loads((make_model(tmp_path, **keys) / "config.json").read_text()))
    listed = {stored_name(shape.family, weight.name): list(weight.shape) for weight in all_weights(shape)}
    assert listed == trained_shapes(tmp_path)


@pytest.mark.parametrize("preset", REAL_SIZES)
def test_a_presets_count_is_that_of_transformers_model(preset):
    """Only what the preset writes goes to transformers, so the family's defaults are compared too."""
    keys = {"q_lora_rank": None} | PRESETS[preset].config
    if FAMILIES[keys["model_type"]].router == "sigmoid" and "num_experts" in keys:
        keys["n_routed_experts"] = keys.pop("num_experts")
    keys["model_type"] += "_text" * FAMILIES[keys["model_type"]].has_vision_tower
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(keys))))
    assert memory.count_parameters(shape_of(preset)).total == model.num_parameters()


@pytest.mark.parametrize("preset", REAL_SIZES)
def test_a_shape_survives_job_json(preset, tmp_path):
    job = make_job({"model.architecture": preset}, CPU)
    (tmp_path / "job.json").write_text(JobFile.of(job).to_json())
    assert JobFile.read(tmp_path / "job.json").job.model.shape == shape_of(preset)


def test_a_conversion_to_bf16_has_its_models_preset():
    assert find_preset("/models/DeepSeek-V3-bf16") is PRESETS["deepseek-v3"]
    assert find_preset("/models/Qwen3.5-35B-A3B-FP8") is None


def test_the_cache_holds_latent_vectors_or_recurrent_states():
    assert cache_bytes(shape_of("deepseek-v3"), 1000, 16, 2) == 1000 * 61 * (512 + 64) * 2
    states = 30 * (32 * 128 * 128 * 4 + 3 * (2 * 16 + 32) * 128 * 2)
    assert cache_bytes(shape_of("qwen3.5-35b-a3b"), 1000, 4, 2) == 1000 * 10 * 2 * 256 * 2 + states // 4


def test_overrides_reach_the_language_model_and_keep_its_rope(tmp_path):
    config = json.loads((make_model(tmp_path, "qwen3_5") / "config.json").read_text())
    changed = overridden(config, {"rope_scaling": {"rope_type": "yarn", "factor": 2}, "use_sliding_window": False})
    rope, before = (each["text_config"]["rope_parameters"] for each in (changed, config))
    assert rope == before | {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 512}
    assert changed["text_config"]["layer_types"] == ["linear_attention", "full_attention"]
    assert changed["vision_config"] == config["vision_config"]


def test_upstream_is_not_given_flags_for_a_shape_that_they_cannot_describe():
    changes = {"runtime": "upstream", "model.path": "/models/Moonlight-16B-A3B-Instruct"}
    changes |= {"lint.ignore": ["trainer-memory"], "train.offload.optimizer": True, "train.parallel.expert": 4}
    (found,) = findings_for(changes, DENSE)
    assert (found.rule, "in upstream.args" in found.hint) == ("upstream-model", True)
    changes["upstream.args"] = ["--num-layers", "27"]
    assert findings_for(changes, DENSE) == []
    assert render(make_job(changes, DENSE))["train.sh"].count("--num-layers") == 1
