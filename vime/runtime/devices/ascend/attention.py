"""Packed attention from CANN's fused kernel."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate

import torch
import torch_npu
from torch import Tensor
from torch.nn.functional import pad

# The kernel's limits for one call.
MAX_SEQUENCES = 1000
MAX_TOKENS = 1_000_000

_BOTTOM_RIGHT_CAUSAL = 3
_MASK_SIZE = 2048  # in this mode the kernel requires this mask, whatever the lengths


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, query_lengths: Sequence[int], key_lengths: Sequence[int], scale: float
) -> Tensor:
    runs, value_size = list(_runs(key_lengths)), value.size(-1)
    if value_size < key.size(-1):  # as in latent attention. Not every CANN takes narrower values
        value = pad(value, (0, key.size(-1) - value_size))

    def parts(tensor: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
        return torch.split(tensor.contiguous(), [sum(lengths[run]) for run in runs])

    outputs = [
        torch_npu.npu_fusion_attention(
            q,
            k,
            v,
            head_num=query.size(1),
            input_layout="TND",
            atten_mask=_causal_mask(query.device),
            scale=scale,
            actual_seq_qlen=list(accumulate(query_lengths[run])),
            actual_seq_kvlen=list(accumulate(key_lengths[run])),
            sparse_mode=_BOTTOM_RIGHT_CAUSAL,
        )[0]
        for run, q, k, v in zip(
            runs, parts(query, query_lengths), parts(key, key_lengths), parts(value, key_lengths), strict=True
        )
    ]
    output: Tensor = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return output[..., :value_size]


def _runs(key_lengths: Sequence[int]) -> Iterator[slice]:
    """Splits the sequences into calls within the kernel's limits. One call is nearly always enough."""
    first, num_tokens = 0, 0
    for index, length in enumerate(key_lengths):
        if index - first == MAX_SEQUENCES or (num_tokens and num_tokens + length > MAX_TOKENS):
            yield slice(first, index)
            first, num_tokens = index, 0
        num_tokens += length
    yield slice(first, None)


@cache
def _causal_mask(device: torch.device) -> Tensor:
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool, device=device).triu(1)
