"""The megatron trainer under MindSpeed's real patches and layers, on the stand-in NPU.

MindSpeed is on no package index, so `make test` leaves this out. Given a checkout of the image's commit:

    PYTHONPATH=path/to/MindSpeed pytest tests/ascend/mindspeed_check.py
"""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.ascend import trainer_cases
from tests.ascend.npu import MockedPackages
from tests.ascend.stand_in.ranks import npu_job, npu_ranks, use_npu
from tests.ascend.stand_in.torch_npu import transfer_to_npu
from tests.runtime.megatron.jobs import ALL_OFFLOADS
from tests.support.ranks import RankError

# MindSpeed imports these, for features that vime does not use.
UNUSED = [
    *("torch_npu", "torchair", "acl", "scipy", "mindspeed.ops.triton"),
    "megatron.core.inference.contexts.attention_context.triton.tensor_ops",
]


def use_mindspeed(rank):
    sys.argv = ["default_worker.py", "--node-ip-address=127.0.0.1"]
    use_npu(rank)
    transfer_to_npu()
    sys.meta_path.insert(0, MockedPackages(*UNUSED))
    # What MindSpeed uses of torch-npu beside the device and its kernels.
    torch.npu.default_generators = [torch.default_generator] * torch.npu.device_count()
    torch.npu._lazy_call = lambda call: call()
    torch.npu.mstx = SimpleNamespace(range_start=lambda *_: None, range_end=lambda *_: None)
    sys.modules["torch_npu"].unsupported_dtype = []
    importlib.import_module("torch_npu._C")._distributed_c10d.ProcessGroupHCCL.Options = object


def layer_modules(rank):
    return {type(module).__module__ for module in rank.trainer.policy.gpt.modules()}


@pytest.mark.parametrize(
    ("kind", "num_ranks", "parallel", "changes"),
    [
        ("qwen3", 1, {}, {"train.offload": ALL_OFFLOADS}),
        ("qwen3", 4, {"tensor": 2, "pipeline": 2}, {"train.recompute": "full"}),
        ("llama", 3, {"context": 3}, {}),
        ("qwen3", 1, {}, {"train.fused_kernels": False}),
        ("qwen3_moe", 2, {"tensor": 2, "expert": 2}, {}),
        ("qwen3_moe", 2, {"expert": 2}, {"train.fused_kernels": False}),
        ("qwen3_moe", 2, {"tensor": 2, "expert_tensor": 2}, {}),
        ("deepseek_v3", 2, {"tensor": 2, "expert": 2}, {}),
        ("glm4_moe", 2, {"pipeline": 2}, {}),
        ("qwen3", 2, {"tensor": 2}, {"train.lora": {"rank": 4}, "train.recompute": "full"}),
        ("deepseek_v3", 2, {"tensor": 2}, {"train.lora": {"rank": 4}}),
    ],
)
def test_parity(tiny_models, tmp_path, kind, num_ranks, parallel, changes):
    with npu_ranks(npu_job(tiny_models[kind], "megatron", num_ranks, changes, **parallel), use_mindspeed) as ranks:
        assert any(name.startswith("mindspeed.te.") for name in ranks.call(layer_modules)[0])
        trainer_cases.assert_parity_through_offloading_and_a_checkpoint(ranks, tmp_path)
        trainer_cases.assert_kernels_follow_the_spec(ranks, kind)


def keep_mindspeeds_experts(rank):
    use_mindspeed(rank)
    trainer_cases.keep_mindspeeds_experts(rank)


def test_a_mixture_trains_in_bfloat16_and_idle_experts_get_no_gradient(tiny_models):
    compiled = npu_job(tiny_models["qwen3_moe"], "megatron", 2, {"model.dtype": "bfloat16"}, expert=2)
    with npu_ranks(compiled, keep_mindspeeds_experts) as ranks:
        trainer_cases.assert_trains_in_bfloat16(ranks)
        trainer_cases.assert_idle_experts_get_no_gradient(ranks)


def import_what_the_sender_needs_of_vllm(rank):
    import vllm.config.parallel
    import vllm.distributed.weight_transfer.base

    return vllm.__name__


def test_vllm_can_be_imported_after_mindspeed(tiny_models):
    with npu_ranks(npu_job(tiny_models["qwen3"], "megatron"), use_mindspeed) as ranks:
        assert ranks.call(import_what_the_sender_needs_of_vllm) == ["vllm"]


def test_a_switch_that_would_do_nothing_is_refused(tiny_models):
    compiled = npu_job(tiny_models["qwen3"], "megatron", 1, {"train.backend_args": {"use_ascend_mc2": True}})
    with pytest.raises(RankError, match=r"JobError: .*use_ascend_mc2"), npu_ranks(compiled, use_mindspeed):
        pass
