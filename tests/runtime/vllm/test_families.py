"""Each family in real vLLM, against transformers: as vime exports it, and after updates."""

import json

import pytest
import torch

from tests.support.models import MOONLIGHT, make_model
from tests.support.specs import make_job
from tests.support.vllm import TOLERANCE, serving
from vime.runtime.models.checkpoint import Checkpoint
from vime.runtime.models.export import write_model
from vime.spec.families.limits import model_refusal

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

ONE_ENGINE = {"rollout.engine_args.max_num_seqs": 4}
EXPERTS = ONE_ENGINE | {
    "cluster.devices_per_node": 3,
    "train.devices": 1,
    "rollout.devices_per_engine": 2,
    "rollout.expert_parallel": True,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
MROPE = {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
# vLLM gives the norms of latent attention the model's epsilon of 1e-5, and transformers 1e-6.
LATENT_TOLERANCE = 5e-4


def case(name, changes=ONE_ENGINE, tolerance=TOLERANCE, **shape):
    return pytest.param({"model_type": name.split()[0]} | shape, changes, tolerance, id=name)


@pytest.mark.parametrize(
    ("shape", "changes", "tolerance"),
    [
        case("deepseek_v3 with yarn", EXPERTS, rope_scaling=YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}),
        case("deepseek_v3 as moonlight", tolerance=LATENT_TOLERANCE, **MOONLIGHT),
        case("glm4_moe with yarn", EXPERTS, rope_scaling=YARN),
        case("glm4_moe_lite", tolerance=LATENT_TOLERANCE),
        case("qwen3_next"),
        case("qwen3_5 tied", tie_word_embeddings=True),
        case("qwen3_5_moe", EXPERTS),
    ],
)
def test_an_engine_computes_what_transformers_does(tmp_path, shape, changes, tolerance):
    start, exported = make_model(tmp_path / "start", **shape), tmp_path / "exported"
    write_model(Checkpoint(start).trained(), make_job({"model.path": start}), None, exported)
    with serving(tmp_path, changes=changes | {"model.path": exported}, **shape) as servers:
        assert max(servers.gap_to(exported), servers.gap_to(start)) < tolerance
        for _ in range(2):
            servers.update(dict(Checkpoint(model := servers.new_model()).trained()))
            assert servers.gap_to(model) < tolerance
        assert servers.gap_to(servers.first_model) > 0.1


def test_lint_is_right_that_vllm_computes_another_yarn_for_qwen3_5(tmp_path):
    with serving(tmp_path, "qwen3_5", ONE_ENGINE, rope_parameters=MROPE | YARN) as servers:
        assert servers.gap_to(servers.first_model) > 100 * TOLERANCE
        config = json.loads((servers.first_model / "config.json").read_text())
        assert "vllm cannot compute yarn RoPE" in model_refusal(servers.compiled.job, config).message


def test_without_its_fix_the_cpus_rope_kernel_mixes_up_slices_of_heads(monkeypatch):
    from vllm.config import VllmConfig, set_current_vllm_config

    from vime.runtime.devices.cpu.vllm.families import RotaryEmbedding, rotate_parts_of_heads_in_torch

    with set_current_vllm_config(VllmConfig()):
        rope = RotaryEmbedding(32, 32, 64, 1e4, False, torch.float32)
    heads = torch.randn(5, 4, 64)

    def rotated(forward):
        return forward(torch.arange(5), heads.clone()[..., 32:], heads[:, :1, 32:].clone())[0]

    assert not torch.allclose(rotated(rope.forward_cpu), rotated(rope.forward_native), atol=0.1)
    monkeypatch.setattr(RotaryEmbedding, "forward_cpu", RotaryEmbedding.forward_cpu)  # to restore it
    rotate_parts_of_heads_in_torch()
    assert torch.equal(rotated(rope.forward_cpu), rotated(rope.forward_native))
