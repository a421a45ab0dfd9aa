"""FSDP's split of a tensor: each rank has equally many of its rows, until none are left."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor


class ShardedWeight(NamedTuple):
    """A tensor for the engines."""

    name: str  # `checkpoint_views` splits a stack of experts
    shape: tuple[int, ...]
    dtype: torch.dtype  # as it is sent
    shard: Callable[[], Tensor]  # this rank's rows. It may be a collective, so all ranks call it


def shard_length(num_rows: int) -> int:
    return math.ceil(num_rows / dist.get_world_size())


def own_rows(num_rows: int) -> slice:
    length = shard_length(num_rows)
    return slice(min(dist.get_rank() * length, num_rows), min((dist.get_rank() + 1) * length, num_rows))


def local(tensor: Tensor) -> Tensor:
    """This rank's shard."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor.detach()


def gathered(parameter: Tensor, device: torch.device) -> Tensor:
    """All-gathers a small parameter on every rank."""
    whole = torch.zeros(parameter.shape, dtype=parameter.dtype, device=device)
    whole[own_rows(len(parameter))] = local(parameter)
    dist.all_reduce(whole)
    return whole
