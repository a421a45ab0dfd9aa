"""The megatron trainer under MindSpeed's real patches and layers, with its NPU calls done on the CPU.

MindSpeed is on no package index, so `make test` leaves this out. Given a checkout of the image's commit:

    PYTHONPATH=path/to/MindSpeed pytest tests/ascend/mindspeed_check.py
"""

import functools
import sys

import pytest
import torch
from torch.nn.functional import rms_norm, silu

from tests.ascend.npu import MockedPackages, make_npu_tensors_on_the_cpu, npu_fusion_attention
from tests.runtime.megatron.jobs import ALL_OFFLOADS, megatron_job
from tests.support.models import make_model
from tests.support.parity import PlainGrpo, assert_step_matches, make_groups, train
from tests.support.ranks import ForkedRanks, RankError
from vime.runtime.devices.cpu.device import CpuDevice
from vime.runtime.devices.cpu.megatron import torch_patches

TRITON_KERNELS = [
    "mindspeed.ops.triton",
    "megatron.core.inference.contexts.attention_context.triton.tensor_ops",
]


def grouped_matmul(inputs, weights, bias, group_list, split_item, group_type, group_list_type):
    sizes = group_list.tolist()
    if group_type == 2:  # the weights' gradient: the groups lie along the inner dimension
        pairs = zip(inputs[0].split(sizes, dim=1), weights[0].split(sizes), strict=True)
        return [torch.stack([left @ right for left, right in pairs])]
    return [torch.cat([part @ weight for part, weight in zip(inputs[0].split(sizes), weights, strict=True)])]


def swiglu(hidden, dim):
    gate, up = hidden.chunk(2, dim)
    return silu(gate) * up


def replace_npu_calls():
    sys.meta_path.insert(0, MockedPackages("torch_npu", "torchair", "acl", "scipy", *TRITON_KERNELS))
    import torch_npu

    torch.npu = torch_npu.npu
    torch.npu.current_device = lambda: torch.device("cpu")
    torch_npu.npu_fusion_attention = npu_fusion_attention
    torch_npu.npu_grouped_matmul = grouped_matmul
    torch_npu.npu_swiglu = swiglu
    torch_npu.npu_rms_norm = lambda x, weight, epsilon: (rms_norm(x, weight.shape, weight, epsilon), None)
    make_npu_tensors_on_the_cpu()
    torch_patches.apply()  # in place of torch-npu's transfer_to_npu


def use_mindspeed(rank):
    sys.argv = ["default_worker.py", "--node-ip-address=127.0.0.1"]
    replace_npu_calls()
    from vime.runtime.devices.ascend.megatron import prepare

    @functools.cache
    def prepare_once():
        adapter = prepare(rank.compiled.job)
        from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
        from megatron.core.tensor_parallel import random
        from megatron.core.transformer.moe import token_dispatcher

        from vime.runtime.devices.cpu.megatron import core_patches

        random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)
        token_dispatcher.maybe_move_tensor_to_cpu = core_patches._to_host
        HybridDeviceOptimizer._get_sub_optimizer_param_groups = core_patches._offload_from_stand_in
        return adapter

    CpuDevice.prepare_megatron = lambda device: prepare_once()


def layer_modules(rank):
    return {type(module).__module__ for module in rank.trainer.policy.gpt.modules()}


@pytest.mark.parametrize(
    ("model_type", "num_ranks", "parallel", "changes"),
    [
        ("qwen3", 1, {}, {"train.offload": ALL_OFFLOADS}),
        ("qwen3", 4, {"tensor": 2, "pipeline": 2}, {"train.recompute": "full"}),
        ("qwen3", 3, {"context": 3}, {}),
        ("qwen3_moe", 2, {"tensor": 2, "expert": 2}, {}),
        ("qwen3_moe", 2, {"tensor": 2, "expert_tensor": 2}, {}),
    ],
)
def test_a_step_equals_the_plain_one_and_a_checkpoint_loads(tmp_path, model_type, num_ranks, parallel, changes):
    compiled = megatron_job(make_model(tmp_path / "model", model_type), num_ranks, changes, **parallel)
    with ForkedRanks(compiled, use_mindspeed) as ranks:
        assert any(name.startswith("mindspeed.te.") for name in ranks.call(layer_modules)[0])
        ranks.call("save", tmp_path / "checkpoint")
        ranks.call("load", tmp_path / "checkpoint")
        assert_step_matches(ranks, PlainGrpo(compiled.job), make_groups(compiled.job))


def test_a_mixture_trains_in_bf16_while_taking_turns_with_engines(tmp_path):
    changes = {"model.dtype": "bfloat16"}
    compiled = megatron_job(make_model(tmp_path, "qwen3_moe"), 2, changes, expert=2)
    with ForkedRanks(compiled, use_mindspeed) as ranks:
        before = ranks.weights()
        for residency in ("nothing", "everything"):
            ranks.call("keep_on_device", residency)
        train(ranks, make_groups(compiled.job))
        changes = [abs(after - before[name]).max() for name, after in ranks.weights().items()]
    assert 0 < max(changes) < 0.02  # two updates at a rate of 0.002


def import_what_the_sender_needs_of_vllm(rank):
    import vllm.config.parallel
    import vllm.distributed.weight_transfer.base

    return vllm.__name__


def test_vllm_can_be_imported_after_mindspeed(tmp_path):
    with ForkedRanks(megatron_job(make_model(tmp_path)), use_mindspeed) as ranks:
        assert ranks.call(import_what_the_sender_needs_of_vllm) == ["vllm"]


def test_a_switch_that_would_do_nothing_is_refused(tmp_path):
    compiled = megatron_job(make_model(tmp_path), 1, {"train.backend_args": {"use_ascend_mc2": True}})
    with pytest.raises(RankError, match=r"JobError: .*use_ascend_mc2"), ForkedRanks(compiled, use_mindspeed):
        pass
