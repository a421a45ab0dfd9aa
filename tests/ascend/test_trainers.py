"""Both trainers on the shipped Ascend layer, with the stand-in NPU under it."""

import pytest

from tests.ascend import trainer_cases
from tests.ascend.stand_in.ranks import npu_job, npu_ranks, use_stand_ins
from tests.runtime.megatron.jobs import ALL_OFFLOADS
from tests.support.models import make_model
from tests.support.parity import slow
from tests.support.ranks import RankError

pytestmark = pytest.mark.heavy

OFFLOADED = {"train.offload": ALL_OFFLOADS}
RECOMPUTED = {"train.recompute": "full"}
UNFUSED = {"train.fused_kernels": False}
LORA = {"train.lora": {"rank": 4, "alpha": 12}}
BFLOAT16 = {"model.dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("backend", "kind", "num_ranks", "parallel", "changes"),
    [
        ("fsdp", "qwen3", 2, {"context": 2}, RECOMPUTED),
        ("fsdp", "qwen3", 1, {}, UNFUSED),
        ("fsdp", "qwen3_moe", 1, {}, OFFLOADED),
        slow("fsdp", "qwen3_moe", 1, {}, UNFUSED),
        ("megatron", "qwen3", 1, {}, OFFLOADED),
        ("megatron", "qwen3", 2, {"pipeline": 2}, UNFUSED),
        ("megatron", "qwen3_moe", 2, {"tensor": 2, "expert": 2}, RECOMPUTED),
        ("fsdp", "qwen3_5_moe", 2, {"context": 2}, RECOMPUTED),
        ("megatron", "deepseek_v3", 2, {"tensor": 2, "expert": 2}, LORA),
        slow("fsdp", "qwen3_next", 1, {}, OFFLOADED),
        slow("fsdp", "deepseek_v3", 2, {}, OFFLOADED),
        slow("fsdp", "glm4_moe", 2, {}, LORA | OFFLOADED),
        slow("fsdp", "qwen3", 2, {}, LORA | RECOMPUTED),
        slow("megatron", "deepseek_v3", 2, {"pipeline": 2}, OFFLOADED),
        slow("megatron", "glm4_moe", 2, {"expert": 2}, {}),
        slow("megatron", "qwen3", 2, {"tensor": 2}, LORA | OFFLOADED | RECOMPUTED),
        slow("megatron", "qwen3_moe", 1, {}, UNFUSED),
        slow("fsdp", "qwen3_moe", 2, {}, RECOMPUTED),
        slow("fsdp", "llama", 1, {}, {}),
        slow("fsdp", "qwen2", 1, {}, {}),
        slow("megatron", "qwen2", 2, {"pipeline": 2}, {}),
        slow("megatron", "llama", 2, {"context": 2}, {}),
        slow("megatron", "qwen3_moe", 2, {"expert": 2}, UNFUSED),
        slow("megatron", "qwen3_moe", 2, {"tensor": 2, "expert_tensor": 2}, {}),
    ],
)
def test_parity(tiny_models, tmp_path, backend, kind, num_ranks, parallel, changes):
    with npu_ranks(npu_job(tiny_models[kind], backend, num_ranks, changes, **parallel)) as ranks:
        trainer_cases.assert_parity_through_offloading_and_a_checkpoint(ranks, tmp_path)
        trainer_cases.assert_kernels_follow_the_spec(ranks, kind)


def test_fsdp_trains_a_mixture_in_bfloat16(tiny_models):
    with npu_ranks(npu_job(tiny_models["qwen3_moe"], "fsdp", 1, BFLOAT16)) as ranks:
        trainer_cases.assert_trains_in_bfloat16(ranks)


@pytest.mark.parametrize(
    ("backend", "kind", "offload"),
    [
        ("fsdp", "qwen3", {}),
        ("megatron", "qwen3", {"optimizer": True}),
        slow("megatron", "qwen3_moe", {"optimizer": True}),
    ],
)
def test_a_trainer_never_holds_a_second_copy_of_its_state(tmp_path, backend, kind, offload):
    model = make_model(
        tmp_path, kind, hidden_size=512, intermediate_size=1024, num_hidden_layers=12, moe_intermediate_size=256
    )
    with npu_ranks(npu_job(model, backend, 1, BFLOAT16 | {"train.offload": offload, "algorithm": {}})) as ranks:
        trainer_cases.assert_peak_memory_is_the_planned_state(ranks)


def keep_mindspeeds_experts(rank):
    use_stand_ins(rank)
    trainer_cases.keep_mindspeeds_experts(rank)


@pytest.mark.parametrize("changes", [{}, slow(UNFUSED)])
def test_megatron_trains_a_mixture_in_bfloat16_and_idle_experts_get_no_gradient(tiny_models, changes):
    compiled = npu_job(tiny_models["qwen3_moe"], "megatron", 2, BFLOAT16 | changes, expert=2)
    with npu_ranks(compiled, keep_mindspeeds_experts) as ranks:
        trainer_cases.assert_trains_in_bfloat16(ranks)
        trainer_cases.assert_idle_experts_get_no_gradient(ranks)


def test_megatrons_own_switches_turn_single_kernels_off(tiny_models):
    switches = dict.fromkeys(("apply_rope_fusion", "moe_permute_fusion", "bias_activation_fusion"), False)
    with npu_ranks(npu_job(tiny_models["qwen3_moe"], "megatron", 1, {"train.backend_args": switches})) as ranks:
        trainer_cases.update_on_fillers(ranks, 0.0)
        assert trainer_cases.kernels_used(ranks) == {"npu_fusion_attention", "npu_rms_norm", "npu_grouped_matmul"}


def test_a_switch_that_would_do_nothing_is_refused(tiny_models):
    switches = {"use_ascend_mc2": True, "moe_permute_fusion": True}
    compiled = npu_job(tiny_models["qwen3"], "megatron", 1, {"train.backend_args": switches})
    with pytest.raises(RankError, match="has moe_permute_fusion, use_ascend_mc2, which would do"), npu_ranks(compiled):
        pass
