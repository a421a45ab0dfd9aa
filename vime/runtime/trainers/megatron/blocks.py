"""A rank's tensors as rectangular blocks of whole tensors, which is how any layout finds its part on disk."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor


@dataclass(frozen=True)
class Block:
    key: str  # the whole tensor's name
    shape: tuple[int, ...]  # the whole tensor's
    offset: tuple[int, ...]
    data: Tensor  # a view with as many dimensions as the whole, so loading writes in place
    is_written: bool  # of the ranks that hold the same block, one writes it
    may_be_padded: bool = False  # Megatron's own checkpoints add rows to the vocabulary


@dataclass(frozen=True)
class Rows:
    """A run of a parameter's rows that is also a run of a whole tensor's."""

    parameter: Tensor
    block: Block
    is_first_copy: bool  # leaving data parallelism aside

    def state_blocks(self, key: str, values: Tensor, first: int) -> Iterator[Block]:
        """Blocks for `values`, which stand for the flattened parameter's elements from `first` on."""
        data = self.block.data
        origin = int(data.storage_offset() - self.parameter.storage_offset())
        width = data.size(-1)
        start, end = max(first - origin, 0), min(first + len(values) - origin, data.numel())
        while start < end:  # the end of a row, whole rows, the start of a row
            row, column = divmod(start, width)
            num_rows = 1 if column else max((end - start) // width, 1)
            size = num_rows * min(width - column, end - start)
            part = values[origin + start - first :][:size]
            offset = list(self.block.offset)
            offset[-1] += column
            if self.parameter.ndim == 2:
                offset[-2] += row
                part = part.view(num_rows, -1)
            part = _with_dimensions(part, data.ndim)
            yield replace(self.block, key=key, offset=tuple(offset), data=part, is_written=self.is_first_copy)
            start += size


def rows_of(model: Any, vocab_size: int, naming: dict[str, bool] | None = None) -> list[Rows]:
    """All of this rank's weights, under the names that Megatron's own checkpoints use."""
    runs = []
    for entry in model.sharded_state_dict(metadata=dict(naming or {})).values():
        if not isinstance(entry, ShardedTensor | ShardedTensorFactory):
            continue  # Transformer Engine's fp8 state
        for shard in entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]:
            shape, offset = tuple(shard.global_shape), tuple(shard.global_offset)
            data = _with_dimensions(shard.data.detach(), len(shape))
            if shard.allow_shape_mismatch:
                shape, data = (vocab_size, *shape[1:]), data[: max(vocab_size - offset[0], 0)]
            *model_copy, data_copy = shard.replica_id
            is_first_copy = not any(model_copy)
            block = Block(shard.key, shape, offset, data, is_first_copy and not data_copy, shard.allow_shape_mismatch)
            if data.numel():
                runs.append(Rows(entry.data, block, is_first_copy))
    return runs


def _with_dimensions(tensor: Tensor, ndim: int) -> Tensor:
    """Layers and experts are stacked along leading dimensions."""
    return tensor[(None,) * (ndim - tensor.ndim)]
