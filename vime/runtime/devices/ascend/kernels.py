"""CANN's fused kernels as functions with gradients. Both trainers call these, and so do the on-device checks."""

from collections.abc import Sequence
from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.nn.functional import linear

_SPLIT_ROWS, _SPLIT_INNER = 0, 2  # the grouped matmul's `group_type`
_ONE_OUTPUT = 3  # its `split_item`
_SIZES = 1  # its `group_list_type`
_MAX_LISTED_WEIGHTS = 128


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    output: Tensor = torch_npu.npu_rms_norm(hidden, weight, epsilon=eps)[0]
    return output


def swiglu(gate_and_up: Tensor) -> Tensor:
    if not gate_and_up.numel():  # the kernel refuses it
        return gate_and_up.chunk(2, -1)[0]
    output: Tensor = torch_npu.npu_swiglu(gate_and_up.contiguous(), dim=-1)
    return output


def rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`heads` is [tokens, 1, heads, head_dim] or [1, tokens, heads, head_dim]. `cos` and `sin` have one head.

    If they are narrower than a head, the rest of it is not rotated.
    """
    size = cos.size(-1)
    output: Tensor = torch_npu.npu_rotary_mul(heads[..., :size].contiguous(), cos, sin)
    return output if size == heads.size(-1) else torch.cat([output, heads[..., size:]], dim=-1)


def permute(tokens: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """A copy of each token for each of its `chosen` experts, sorted by expert, and the place of each copy."""
    copies, places = torch_npu.npu_moe_token_permute(tokens, chosen)
    return copies, places


def unpermute(copies: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of each token's copies. `weights` is [tokens, experts for each token]."""
    output: Tensor = torch_npu.npu_moe_token_unpermute(copies, places, probs=weights.to(copies.dtype))
    return output


def grouped_linear(hidden: Tensor, weights: Tensor | Sequence[Tensor], sizes: Tensor) -> Tensor:
    """Expert i multiplies the next `sizes[i]` rows of `hidden` by `weights[i]`, which is [outputs, inputs]."""
    if not len(hidden):  # the kernel would report success, and never write the weights' gradient
        return linear_without_tokens(hidden, weights)
    if len(weights) == 1:  # it refuses a single group
        return linear(hidden, weights[0])
    if not isinstance(weights, Tensor) and (hidden.dtype == torch.float32 or len(weights) > _MAX_LISTED_WEIGHTS):
        weights = torch.stack(list(weights))  # it takes these only as one tensor
    listed = [weights] if isinstance(weights, Tensor) else weights
    output: Tensor = _GroupedLinear.apply(hidden.contiguous(), sizes, *listed)
    return output


def linear_without_tokens(hidden: Tensor, weights: Tensor | Sequence[Tensor]) -> Tensor:
    """An empty result, without a matmul. The inputs still get gradients, since collectives wait for them."""
    nothing = torch.cat([tensor.flatten()[:0] for tensor in (hidden, *weights)])
    return nothing.view(0, len(weights[0]))


class _GroupedLinear(torch.autograd.Function):
    """The grouped matmul with the backward pass that torch-npu lacks. `weights` is a stack, or a list."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, sizes: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, sizes, *weights)
        return _grouped_matmul(hidden, [weight.mT for weight in weights], sizes, _SPLIT_ROWS)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, sizes, *weights = ctx.saved_tensors
        gradient = gradient.contiguous()
        d_hidden = _grouped_matmul(gradient, weights, sizes, _SPLIT_ROWS)
        d_stack = _grouped_matmul(gradient.T, [hidden], sizes, _SPLIT_INNER)
        return d_hidden, None, *([d_stack] if len(weights) == 1 else d_stack.unbind())


def _grouped_matmul(left: Tensor, right: list[Tensor], sizes: Tensor, group_type: int) -> Tensor:
    products: list[Tensor] = torch_npu.npu_grouped_matmul(
        [left], right, group_list=sizes, group_list_type=_SIZES, group_type=group_type, split_item=_ONE_OUTPUT
    )
    return products[0]
