"""Patches the places where Megatron needs CUDA or Transformer Engine without going through `torch.cuda`."""

import logging
import warnings
from typing import Any
from unittest import mock

import torch
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.optimizer import optimizer_config
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
from megatron.core.tensor_parallel import random
from megatron.core.transformer import multi_latent_attention, transformer_block
from megatron.core.transformer.moe import moe_utils, token_dispatcher

from vime.runtime.devices.cpu.megatron.layers import CpuLayers, TELinear, TENorm

_split_between_host_and_device = HybridDeviceOptimizer._get_sub_optimizer_param_groups


def _offload_as_from_device(optimizer: Any, fraction: float) -> Any:
    """Treats the model's parameters as device tensors, so that they get host copies as on an NPU."""
    on_device = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    is_cuda = property(lambda tensor: id(tensor) in on_device)
    with mock.patch.multiple(torch.Tensor, is_cuda=is_cuda, pin_memory=lambda tensor: tensor):
        return _split_between_host_and_device(optimizer, fraction)


def _to_host(values: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    """Converts the all-to-all's sizes to NumPy, which Megatron does only when they come from a GPU."""
    return values.numpy() if as_numpy and torch.is_tensor(values) else values


def replace_transformer_engine() -> None:
    gpt_layer_specs.TESpecProvider = CpuLayers
    transformer_block.LayerNormImpl = gpt_layer_specs.TENorm = TENorm
    multi_latent_attention.TELinear = TELinear
    moe_utils.te_general_gemm = None
    optimizer_config.is_te_min_version = lambda version: False


def apply() -> None:
    replace_transformer_engine()
    random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)
    token_dispatcher.maybe_move_tensor_to_cpu = _to_host
    HybridDeviceOptimizer._get_sub_optimizer_param_groups = _offload_as_from_device
    # They warn that the CPU's random state is the device's too, and that CUDA kernels are missing.
    for name in (random.__name__, "megatron.bridge.utils.fusions"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*deprecated", module=r"megatron\.")  # Bridge's own calls
    warnings.filterwarnings("ignore", r".*torch\.distributed\.\w+` is deprecated")  # and Megatron's
