"""Exports a sharded policy's weights, under their names in a checkpoint."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from vime.runtime.models.checkpoint import expert_matrices, is_stack
from vime.runtime.trainers.base import Export
from vime.runtime.trainers.experts import Experts
from vime.runtime.trainers.fsdp.shards import ShardedWeight, shard_length


def export(weights: Iterable[ShardedWeight], device: torch.device, copy: bool) -> Export:
    """Yields the gathered weights. With `copy`, no result is a view of a parameter, which offloading frees."""
    for weight in weights:
        if is_stack(weight.name):
            yield _experts(weight, device)
        else:
            yield weight.name, _gather(weight, device, copy)


@torch.no_grad()
def _experts(weight: ShardedWeight, device: torch.device) -> Experts:
    """Describes a sharded stack of experts. Its rows are experts, so each is whole on one rank."""
    shard, length = weight.shard(), shard_length(weight.shape[0])
    return Experts(
        names=expert_matrices(weight.name, 0),
        holders=[[[expert // length]] for expert in range(weight.shape[0])],
        part_shape=weight.shape[1:],
        dtype=weight.dtype,
        own_part=lambda expert: shard.detach()[expert % length].to(device, weight.dtype),
    )


@torch.no_grad()
def _gather(weight: ShardedWeight, device: torch.device, copy: bool) -> Tensor:
    num_ranks, shard = dist.get_world_size(), weight.shard()
    if num_ranks == 1:
        return shard.to(device, weight.dtype, copy=copy)
    padded = torch.empty(shard_length(weight.shape[0]), *shard.shape[1:], dtype=weight.dtype, device=device)
    padded[: len(shard)] = shard
    whole = padded.new_empty(len(padded) * num_ranks, *shard.shape[1:])
    dist.all_gather_into_tensor(whole, padded)  # into a list, HCCL would go through a further copy of the whole
    return whole[: weight.shape[0]]
