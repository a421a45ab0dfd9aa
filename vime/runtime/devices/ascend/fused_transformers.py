"""Replaces a transformers model's layers with CANN's fused kernels."""

import sys
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from vime.runtime.devices.ascend import kernels


def fuse(model: nn.Module) -> None:
    """Patches the layers by class name, which all families share. vLLM allows no activation but SiLU."""
    forwards: dict[str, Any] = {"RMSNorm": _rms_norm, "MLP": _mlp, "Experts": _experts, "NaiveMoe": _experts}
    for module in model.modules():
        for ending, forward in forwards.items():
            if type(module).__name__.endswith(ending):
                module.forward = MethodType(forward, module)
    # A function of the family's module, so this applies to the whole process.
    vars(sys.modules[type(model).__module__])["apply_rotary_pos_emb"] = _rope


def _rms_norm(norm: Any, hidden: Tensor) -> Tensor:
    if hasattr(norm, "eps"):  # Qwen3-Next's and Qwen3.5's weight is the difference from 1, which bfloat16 would round
        return kernels.rms_norm(hidden.float(), 1 + norm.weight.float(), norm.eps).to(hidden.dtype)
    return kernels.rms_norm(hidden, norm.weight, norm.variance_epsilon)


def _mlp(mlp: Any, hidden: Tensor) -> Any:
    return mlp.down_proj(kernels.swiglu(torch.cat([mlp.gate_proj(hidden), mlp.up_proj(hidden)], dim=-1)))


def _rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Applies RoPE. Both are [1, heads, tokens, head_dim], and token-major in memory, which the kernel keeps."""
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    return tuple(kernels.rope(heads.transpose(1, 2), cos, sin).transpose(1, 2) for heads in (query, key))


def _experts(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """All experts in two grouped matmuls. The host never waits for the router's choice."""
    copies, places = kernels.permute(hidden, chosen)
    sizes = (chosen.reshape(-1, 1) == torch.arange(experts.num_experts, device=chosen.device)).sum(0)
    inner = kernels.swiglu(kernels.grouped_linear(copies, experts.gate_up_proj, sizes))
    return kernels.unpermute(kernels.grouped_linear(inner, experts.down_proj, sizes), places, weights)
