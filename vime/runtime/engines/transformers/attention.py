"""Grouped-query attention that reads the KV cache in place. transformers' own copies it for each query head."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

GROUPED_ATTENTION = "vime_grouped"


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, scaling: float, **unused: Any
) -> tuple[Tensor, None]:
    """transformers' attention interface. Tensors are [batch, heads, tokens, head_dim], and no mask means causal."""
    num_rows, num_heads, num_tokens, head_dim = query.shape
    if num_tokens == 1:  # the query heads of one key head are treated as its tokens
        query = query.reshape(num_rows, key.size(1), -1, head_dim)
    is_causal = mask is None and num_tokens > 1
    output = scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scaling, enable_gqa=True)
    return output.reshape(num_rows, num_heads, num_tokens, -1).transpose(1, 2), None


AttentionInterface.register(GROUPED_ATTENTION, _attention)
AttentionMaskInterface.register(GROUPED_ATTENTION, sdpa_mask)
