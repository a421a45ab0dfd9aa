"""Qwen's linear attention for vLLM on a CPU, in torch. vLLM's own kernels need bfloat16, and AMX for their speed."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name


def compute_linear_attention_in_torch() -> None:
    gdn_attention.cpu_gdn_attention_core = _attend
    torch.cpu._is_amx_tile_supported = lambda: False  # or vLLM would pack the convolution's weight for those kernels


def _attend(mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType) -> None:
    """Continues each request of the batch from its two states in the cache, and leaves the new states there."""
    context = get_forward_context()
    if context.attn_metadata is None:  # a run that only measures memory
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    batch = context.attn_metadata[layer.prefix]
    recent_inputs, memories = layer.kv_cache
    recent_inputs = recent_inputs if is_conv_state_dim_first() else recent_inputs.mT
    for index, (start, end) in enumerate(pairwise(batch.non_spec_query_start_loc.tolist())):
        slot, own = batch.non_spec_state_indices_tensor[index].item(), slice(start, end)
        if batch.has_initial_state is not None and not batch.has_initial_state[index]:
            recent_inputs[slot], memories[slot] = 0, 0
        convolved = _convolve(layer, mixed_qkv[own], recent_inputs[slot])
        core_attn_out[own] = _delta_rule(layer, convolved, b[own], a[own], memories[slot])


def _convolve(layer: Any, tokens: Tensor, recent: Tensor) -> Tensor:
    """The causal convolution of `tokens`, after the inputs in `recent`, which it updates."""
    channels = torch.cat([recent.to(tokens.dtype), tokens.T], dim=1)
    recent.copy_(channels[:, len(tokens) :])
    return functional.silu(functional.conv1d(channels, layer.conv1d.weight, layer.conv1d.bias, groups=len(channels))).T


def _delta_rule(layer: Any, tokens: Tensor, b: Tensor, a: Tensor, stored: Tensor) -> Tensor:
    """The gated delta rule, a token at a time. `stored` holds a matrix from keys to values for each head."""
    queries, keys, values = (each[0].float() for each in layer.rearrange_mixed_qkv(tokens))
    queries, keys = (
        (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(len(stored) // each.size(1), 1)
        for each in (queries, keys)
    )
    decays = (-layer.A_log.float().exp() * functional.softplus(a.float() + layer.dt_bias)).exp()
    memory, outputs = stored.float(), []
    for query, key, value, decay, rate in zip(queries, keys, values, decays, b.float().sigmoid(), strict=True):
        memory = memory * decay[:, None, None]
        error = value[..., None] - memory @ key[..., None]
        memory = memory + rate[:, None, None] * error * key[:, None]
        outputs.append((memory @ query[..., None])[..., 0])
    stored.copy_(memory)
    scaled: Tensor = torch.stack(outputs) * layer.head_k_dim**-0.5
    return scaled
