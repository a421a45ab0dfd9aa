"""Megatron's core attention on a device's packed kernel, with context parallelism."""

from collections.abc import Callable
from typing import Any, ClassVar

from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor, nn


class PackedAttention(nn.Module):
    """Core attention on a pack. Tensors are [tokens, 1, heads, head_dim]; `packed_seq_params.pack` is the layout."""

    kernel: ClassVar[Callable[..., Tensor]]  # as `Device.attention`

    def __init__(self, config: Any, pg_collection: Any, softmax_scale: float | None = None, **options: Any) -> None:
        super().__init__()
        self.scale = softmax_scale or config.kv_channels**-0.5
        self.context_group = pg_collection.cp

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, packed_seq_params: Any, **options: Any
    ) -> Tensor:
        query, key, value = (part.squeeze(1) for part in (query, key, value))
        if self.context_group.size() > 1:
            key, value = (
                gather_from_sequence_parallel_region(part.contiguous(), group=self.context_group)
                for part in (key, value)
            )
        output: Tensor = packed_seq_params.pack.attend(type(self).kernel, query, key, value, self.scale)
        return output.reshape(len(output), 1, -1)
