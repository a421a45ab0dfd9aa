"""Whole jobs on the production libraries, with only the device changed."""

import pytest
from safetensors.numpy import load_file

from tests.support.parity import largest_difference

pytestmark = pytest.mark.heavy

PRODUCTION = {"train.backend": "megatron", "rollout.backend": "vllm"}
VLLM = {"rollout.backend": "vllm"}
LORA = {"train.lora.rank": 4, "train.optimizer.lr": 0.01, "algorithm.kl_loss_coef": 0.01}
TWO_ENGINES = {"cluster.devices_per_node": 4, "train.parallel.tensor": 2}
COLOCATED = {"placement": "colocated"}
ONE_WIDE_ENGINE = {"rollout.devices_per_engine": 2}


def case(family, changes, name, is_slow=True):
    return pytest.param(family, changes, id=name, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        case(
            "qwen3",
            PRODUCTION | COLOCATED | {"train.parallel.tensor": 2},
            "dense, colocated, two engines",
            False,
        ),
        case("qwen3", PRODUCTION | TWO_ENGINES, "dense, decoupled, two engines"),
        case(
            "qwen3_moe",
            PRODUCTION | ONE_WIDE_ENGINE | {"cluster.devices_per_node": 4, "train.parallel.expert": 2},
            "moe, decoupled",
        ),
        case(
            "qwen3_moe",
            PRODUCTION | COLOCATED | ONE_WIDE_ENGINE | {"train.parallel.pipeline": 2},
            "moe, colocated",
        ),
        case("qwen3_moe", {"train.backend": "megatron"}, "megatron and transformers"),
        case("qwen3_moe", {"rollout.backend": "vllm"}, "fsdp and vllm"),
        case("deepseek_v3", PRODUCTION | COLOCATED | {"train.parallel.expert": 2}, "deepseek on megatron", False),
        case("qwen3_5_moe", VLLM | COLOCATED, "qwen3.5 with experts"),
        case("qwen3_5", VLLM, "qwen3.5"),
        case("qwen3_next", VLLM, "qwen3-next"),
        case("deepseek_v3", VLLM, "deepseek on fsdp"),
        case("glm4_moe", VLLM, "glm on fsdp"),
        case(
            "glm4_moe",
            PRODUCTION | {"cluster.devices_per_node": 3, "train.devices": 2, "train.parallel.expert": 2},
            "glm on megatron",
        ),
        case("glm4_moe_lite", VLLM, "glm-4.7-flash"),
        case("qwen3", PRODUCTION | COLOCATED | LORA | {"train.parallel.tensor": 2}, "lora on megatron"),
        case("qwen3_5_moe", VLLM | LORA, "lora on fsdp"),
    ],
)
def test_the_weights_change_and_the_engines_follow(workspace, family, changes):
    job = workspace(changes, family=family)
    job.start().assert_succeeds()
    assert [line["step"] for line in job.metrics] == [1, 2, 3]
    assert max(line["logprob_gap"] for line in job.metrics) < 1e-4
    trained = load_file(job.output / "model/model-00001.safetensors")
    assert largest_difference(trained, load_file(job.inputs / "model/model.safetensors")) > 1e-3
    assert job.processes() == []
