"""Unfused versions of the functions in `kernels`, built from torch's ordinary operators."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from vime.runtime.devices.ascend.kernels import linear_without_tokens


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = hidden.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(hidden.dtype)


def swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return silu(gate) * up


def rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rotated, rest = heads[..., : cos.size(-1)], heads[..., cos.size(-1) :]
    first, second = rotated.chunk(2, -1)
    return torch.cat([rotated * cos + torch.cat([-second, first], -1) * sin, rest], -1)


def permute(tokens: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    order = chosen.flatten().float().argsort(stable=True)  # an NPU sorts integers on its slow cores
    return tokens.index_select(0, order // chosen.size(1)), order.float().argsort()


def unpermute(copies: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    by_token = copies.index_select(0, places).view(*weights.shape, -1)
    return (by_token * weights.unsqueeze(-1).to(copies.dtype)).sum(1)


def grouped_linear(hidden: Tensor, weights: Tensor | Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    pairs = zip(hidden.split(list(sizes)), weights, strict=True)
    return torch.cat(
        [linear(rows, weight) if len(rows) else linear_without_tokens(rows, [weight]) for rows, weight in pairs]
    )


def attention(
    query: Tensor, key: Tensor, value: Tensor, query_lengths: Sequence[int], key_lengths: Sequence[int], scale: float
) -> Tensor:
    """As `Device.attention`. On an NPU, torch's own attention would call the fused kernel."""
    key, value = (part.repeat_interleave(query.size(1) // part.size(1), dim=1) for part in (key, value))
    outputs = []
    for q, k, v in zip(
        query.split(list(query_lengths)), key.split(list(key_lengths)), value.split(list(key_lengths)), strict=True
    ):
        future = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(len(k) - len(q) + 1)
        scores = (torch.einsum("qhd,khd->hqk", q, k).float() * scale).masked_fill(future, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1).to(v.dtype), v))
    return torch.cat(outputs)
