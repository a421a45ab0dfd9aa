"""Gathers a sharded policy's weights, under their names in a checkpoint."""

import math
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from vime.runtime.models.checkpoint import checkpoint_views
from vime.runtime.trainers.fsdp.shards import ShardedWeight


@torch.no_grad()
def export(weights: Iterable[ShardedWeight], device: torch.device, copy: bool) -> Iterator[tuple[str, Tensor]]:
    """With `copy`, no result is a view of a parameter, which offloading frees."""
    for weight in weights:
        yield from checkpoint_views(weight.name, _gather(weight, device, copy))


def _gather(weight: ShardedWeight, device: torch.device, copy: bool) -> Tensor:
    num_ranks, shard = dist.get_world_size(), weight.shard()
    if num_ranks == 1:
        return shard.to(device, weight.dtype, copy=copy)
    shard_length = math.ceil(weight.shape[0] / num_ranks)
    padded = torch.empty(shard_length, *shard.shape[1:], dtype=weight.dtype, device=device)
    padded[: len(shard)] = shard
    whole = padded.new_empty(shard_length * num_ranks, *shard.shape[1:])
    dist.all_gather(list(whole.chunk(num_ranks)), padded)
    return whole[: weight.shape[0]]
