"""Megatron's core attention on a device's packed kernel, with context parallelism."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, ClassVar

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor, nn


class PackedAttention(nn.Module):
    """Causal attention on packed sequences, as [tokens, heads, head_dim]."""

    kernel: ClassVar[Callable[..., Tensor]]  # as `Device.attention`

    def __init__(self, config: Any, pg_collection: Any, **options: Any) -> None:
        super().__init__()
        self.scale = config.kv_channels**-0.5
        self.context_group = pg_collection.cp

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, packed_seq_params: Any, **options: Any
    ) -> Tensor:
        bounds = packed_seq_params.cu_seqlens_q.tolist()
        query_lengths = key_lengths = [end - start for start, end in pairwise(bounds)]
        if self.context_group.size() > 1:
            visible, query_lengths, key_lengths = self._visible_keys(bounds)
            visible = visible.to(key.device)
            key, value = (
                gather_from_sequence_parallel_region(part.contiguous(), group=self.context_group)[visible]
                for part in (key, value)
            )
        return type(self).kernel(query, key, value, query_lengths, key_lengths, self.scale)

    def _visible_keys(self, bounds: list[int]) -> tuple[Tensor, list[int], list[int]]:
        """A rank holds two chunks of each sequence, and each of them sees the chunks up to itself."""
        size, rank = self.context_group.size(), self.context_group.rank()
        gathered = torch.arange(bounds[-1]).view(size, -1)
        visible, query_lengths = [], []
        for start, end in pairwise(bounds):
            early, late = gathered[:, start // size : end // size].chunk(2, dim=1)
            chunks = torch.cat([early, late.flip(0)])
            visible += [chunks[: own + 1].flatten() for own in (rank, 2 * size - 1 - rank)]
            query_lengths += [chunks.size(1)] * 2
        return torch.cat(visible), query_lengths, [len(keys) for keys in visible]
