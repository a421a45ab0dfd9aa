"""Ulysses context parallelism: ranks split the tokens, except in attention, where they split the heads."""

import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from vime.runtime.batching.prefix_tree import PrefixTree
from vime.runtime.batching.sequence import MicroBatch
from vime.runtime.trainers.pack import Pack


class Ulysses:
    """Exchanges tensors within a context-parallel group. They are [tokens, heads, head_dim]."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.rank = dist.get_rank() % size
        self.group = dist.new_subgroups(size)[0] if size > 1 else None

    def pack(self, batch: MicroBatch, device: torch.device) -> Pack:
        """Builds this rank's pack. It holds one slice of the prefix tree, and its attention sees all of it."""
        tree = PrefixTree(batch)
        tree.pad(-tree.length % self.size)
        return Pack.of(tree, np.arange(tree.length).reshape(self.size, -1)[self.rank], tree.segments, device)

    def split_heads(self, tensor: Tensor) -> Tensor:
        """From this rank's tokens with all heads, to all tokens with this rank's heads."""
        if self.group is None:
            return tensor
        if (copies := self.size // math.gcd(tensor.size(1), self.size)) > 1:
            tensor = tensor.repeat_interleave(copies, dim=1)  # too few KV heads for all ranks
        parts: Tensor = _AllToAll.apply(tensor.unflatten(1, (self.size, -1)).transpose(0, 1), self.group)
        return parts.flatten(0, 1)

    def split_tokens(self, tensor: Tensor) -> Tensor:
        """The inverse of `split_heads`."""
        if self.group is None:
            return tensor
        parts: Tensor = _AllToAll.apply(tensor.unflatten(0, (self.size, -1)), self.group)
        return parts.transpose(0, 1).flatten(1, 2)


class _AllToAll(torch.autograd.Function):
    """Sends slice i to rank i. Its backward pass is the same exchange."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        received = tensor.new_empty(tensor.shape)
        dist.all_to_all_single(received, tensor.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None
