"""What a trainer must do on the stand-in NPU. Our stand-in for MindSpeed and the real one both run these."""

import asyncio
import math
from pathlib import Path

import numpy as np
import torch

from tests.ascend.stand_in.ranks import kernel_calls
from tests.support.lora import PeftTrainer
from tests.support.parity import PlainTrainer, assert_step_matches, largest_difference, make_groups, train
from vime.runtime.algorithm.losses import Loss
from vime.runtime.batching.sequence import TrainSequence
from vime.runtime.models.config import shape_of
from vime.spec.planning import memory

DENSE_KERNELS = {"npu_fusion_attention", "npu_rms_norm", "npu_swiglu", "npu_rotary_mul"}
EXPERT_KERNELS = {"npu_moe_token_permute", "npu_moe_token_unpermute", "npu_grouped_matmul"}


def take_turns_with_engines(ranks):
    """Returns the weights that the engines would get."""
    ranks.call("keep_on_device", "weights")
    weights = ranks.weights()
    ranks.call("keep_on_device", "nothing")
    ranks.call("keep_on_device", "everything")
    return weights


def update_on_fillers(ranks, lr):
    """Returns the gradient's norm."""
    token = np.zeros(1, int)
    weightless = TrainSequence(token, token, dict.fromkeys(Loss.of(ranks.compiled.job).columns, 0))
    return asyncio.run(ranks.update([[[weightless]]] * len(ranks.replicas), lr))[0][1].grad_norm


def device_bytes_to_save(rank, folder):
    before = torch.ops.stand_in.num_bytes_ever_allocated()
    rank.save(folder)
    return torch.ops.stand_in.num_bytes_ever_allocated() - before


def assert_parity_through_offloading_and_a_checkpoint(ranks, folder):
    """The second step needs the weights and the optimizer's state that the first one left."""
    job = ranks.compiled.job
    plain = (PeftTrainer if job.train.lora else PlainTrainer)(job)
    take_turns_with_engines(ranks)
    assert_step_matches(ranks, plain, make_groups(job))
    ranks.call("keep_on_device", "nothing")
    assert ranks.call(device_bytes_to_save, folder) == [0] * len(ranks.replicas)
    saved = take_turns_with_engines(ranks)
    assert update_on_fillers(ranks, 0.1) == 0  # momentum still moves the weights, for `load` to undo
    assert largest_difference(ranks.weights(), saved) > 1e-3
    ranks.call("load", folder)
    take_turns_with_engines(ranks)
    assert_step_matches(ranks, plain, make_groups(job, seed=1))


def kernels_used(ranks):
    return set().union(*ranks.call(kernel_calls))


def assert_kernels_follow_the_spec(ranks, kind):
    fused = DENSE_KERNELS if kind in ("qwen3", "qwen2", "llama") else DENSE_KERNELS | EXPERT_KERNELS
    fused = fused - {"npu_rotary_mul"} if kind == "deepseek_v3" else fused  # latent attention's RoPE is not fused
    assert kernels_used(ranks) == (fused if ranks.compiled.job.train.fused_kernels else {"npu_fusion_attention"})


def assert_trains_in_bfloat16(ranks):
    before = take_turns_with_engines(ranks)
    assert train(ranks, make_groups(ranks.compiled.job))["grad_norm"] > 0
    changes = [np.abs(after - before[name]).max() for name, after in ranks.weights().items()]
    assert 0 < np.max(changes) < 0.02  # two updates at a rate of 0.002


def most_device_bytes(rank):
    return torch.ops.stand_in.most_bytes_in_use()


def assert_peak_memory_is_the_planned_state(ranks):
    """From the start to the end of an update. Its one token has next to no activations."""
    job = ranks.compiled.job
    state = memory.training(job, shape_of(Path(job.model.path), {})).state
    update_on_fillers(ranks, 0.1)
    (peak,) = ranks.call(most_device_bytes)
    assert 1 <= peak / state < 1.1, f"{peak:,} bytes for a state of {state:,}"


def send_every_token_to_the_first_experts(rank):
    """The last rank's experts then get none."""
    from megatron.core.transformer.moe.router import TopKRouter

    def gating(router, hidden, original=TopKRouter.gating):
        logits = original(router, hidden)
        return logits - 100 * logits.new_ones(logits.size(-1)).cumsum(0)

    TopKRouter.gating = gating


def keep_mindspeeds_experts(rank):
    """Comes before the rank starts."""
    from vime.runtime.devices.ascend import megatron

    megatron.prepare(rank.compiled.job)
    from mindspeed.te.pytorch.module.grouped_linear import TEGroupedLinear

    rank.mindspeeds_forward = TEGroupedLinear.forward


def use_mindspeeds_experts(rank):
    from mindspeed.te.pytorch.module.grouped_linear import TEGroupedLinear

    TEGroupedLinear.forward = rank.mindspeeds_forward


def assert_idle_experts_get_no_gradient(ranks):
    """Needs `keep_mindspeeds_experts`, with which the gradient is memory that was never written."""
    ranks.call(send_every_token_to_the_first_experts)
    assert update_on_fillers(ranks, 0.0) == 0
    ranks.call(use_mindspeeds_experts)
    assert math.isnan(update_on_fillers(ranks, 0.0))
