"""Chooses between CANN's fused kernels and plain operators, in Megatron's and MindSpeed's layers.

MindSpeed's own switches are not enough: its RMSNorm and grouped matmul cannot be turned off, its RoPE compiles C++ on
every rank, and its grouped matmul leaves the gradient unwritten when a rank's experts get no token.
"""

from typing import Any

import torch
from megatron.core.transformer import attention, mlp
from megatron.core.transformer.moe import experts, token_dispatcher
from mindspeed.core.fusions.fused_rms_norm import RMSNorm
from mindspeed.te.pytorch.module.grouped_linear import TEGroupedLinear
from mindspeed.te.pytorch.module.layernorm_column_parallel_linear import TELayerNormColumnParallelLinear
from torch import Tensor

from vime.runtime.devices.ascend import kernels, plain
from vime.spec.models.training import Train


def choose_kernels(provider: Any, train: Train) -> None:
    """Installs the kernels. Setting Megatron's switch for one to false in `backend_args` turns that one off."""
    is_fused, arguments = train.fused_kernels, train.backend_args
    norm = kernels.rms_norm if is_fused else plain.rms_norm
    RMSNorm.forward = lambda layer, hidden: norm(hidden, layer.weight, layer.eps)
    TELayerNormColumnParallelLinear._rmsnorm = lambda layer, hidden: norm(
        hidden, layer.layer_norm_weight, layer.config.layernorm_epsilon
    )
    TEGroupedLinear.forward = _grouped_experts if is_fused else _expert_by_expert
    # Megatron calls these two under `bias_activation_fusion`. No model that it trains here has a bias there.
    mlp.bias_swiglu_impl = lambda hidden, bias, *fp8_options: kernels.swiglu(hidden)
    experts.weighted_bias_swiglu_impl = _weighted_swiglu
    provider.bias_activation_fusion = is_fused
    if is_fused and "apply_rope_fusion" not in arguments:
        attention.apply_rotary_pos_emb = _rope
    # Only the all-to-all dispatcher sends every token to equally many experts.
    is_all_to_all = arguments.get("moe_token_dispatcher_type", "alltoall") == "alltoall"
    if is_fused and is_all_to_all and "moe_permute_fusion" not in arguments:
        token_dispatcher.permute, token_dispatcher.unpermute = _permute, _unpermute


def _grouped_experts(layer: Any, hidden: Tensor, num_tokens: list[int]) -> tuple[Tensor, None]:
    sizes = torch.tensor(num_tokens, device=hidden.device)
    return kernels.grouped_linear(hidden, list(layer.parameters()), sizes), None


def _expert_by_expert(layer: Any, hidden: Tensor, num_tokens: list[int]) -> tuple[Tensor, None]:
    return plain.grouped_linear(hidden, list(layer.parameters()), num_tokens), None


def _weighted_swiglu(hidden: Tensor, bias: None, weights: Tensor, *fp8_options: bool) -> Tensor:
    return (kernels.swiglu(hidden) * weights).to(hidden.dtype)


def _rope(heads: Tensor, angles: Tensor, mscale: float, **options: Any) -> Tensor:
    """Applies RoPE, with YaRN's scale. The options are for variants that the trainer refuses."""
    return kernels.rope(heads, (angles.cos() * mscale).to(heads.dtype), (angles.sin() * mscale).to(heads.dtype))


def _permute(
    tokens: Tensor, routing_map: Tensor, probs: Tensor, num_out_tokens: int, **options: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens' copies, sorted by expert; the copies' weights; and their places."""
    chosen = routing_map.float().topk(num_out_tokens // len(tokens)).indices
    copies, places = kernels.permute(tokens, chosen)
    weights = probs.gather(1, chosen).flatten()
    return copies, torch.zeros_like(weights).scatter(0, places.long(), weights), places


def _unpermute(copies: Tensor, places: Tensor, restore_shape: torch.Size, **options: Any) -> Tensor:
    """Sums each token's copies, which the experts have already weighted."""
    return kernels.unpermute(copies, places, copies.new_ones(len(copies)).view(restore_shape[0], -1))
