"""Moves each expert from the ranks that hold it to the ranks that must send it, and to no others."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from vime.runtime.transports.completeness import EXPERT
from vime.spec.planning.shares import Share


@dataclass(frozen=True)
class Experts:
    """One kind of matrix of a layer's routed experts, which is still spread over the ranks."""

    names: Sequence[str]  # of any one expert: its fused gate and up matrices, or its down matrix
    # For each expert, its copies. A copy is the ranks that hold its parts, in the order of tensor parallelism.
    holders: Sequence[Sequence[Sequence[int]]]
    part_shape: tuple[int, ...]
    dtype: torch.dtype
    own_part: Callable[[int], Tensor]  # this rank's part of an expert, in `dtype` and on the device


class Move(NamedTuple):
    source: int
    receiver: int
    expert: int
    part: int | None  # None if the source passes on the whole of what it got in the last round


def with_experts(
    export: Iterable[tuple[str, Tensor] | Experts], shares: Mapping[int, Share], device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Yields a trainer's export with the experts that `shares` has for this rank. All ranks must iterate to the end."""
    has_met = dist.get_world_size() == 1
    for item in export:
        if not isinstance(item, Experts):
            yield item
        else:
            if not has_met:
                dist.barrier()  # HCCL sets a group up in its first call, so that call needs every rank
                has_met = True
            yield from _routed(item, shares, device)
        del item  # or it would live while the next is gathered


def rounds(holders: Sequence[Sequence[Sequence[int]]], shares: Mapping[int, Share]) -> Iterator[list[Move]]:
    """Plans the moves. In each round, every rank of `shares` gets one expert.

    Ranks with the same share form a chain, each one expert behind the last, and pass the experts along. Otherwise a
    few holders would send every copy while all other ranks wait.
    """
    chains: dict[range, list[int]] = defaultdict(list)
    for rank, share in shares.items():
        chains[share.experts(len(holders))].append(rank)
    turns: Counter[int] = Counter()
    for number in range(max(map(len, chains))):
        moves = []
        for experts, ranks in chains.items():
            for place, (before, rank) in enumerate(pairwise([-1, *ranks])):
                copies = holders[expert := experts[(number - place) % len(experts)]]
                copy = next((each for each in copies if rank in each), None)
                if not copy and number and place:
                    moves.append(Move(before, rank, expert, None))
                    continue
                if not copy:
                    copy = copies[(expert + turns[expert]) % len(copies)]
                    turns[expert] += 1
                moves += [Move(holder, rank, expert, part) for part, holder in enumerate(copy)]
        yield moves


def _routed(experts: Experts, shares: Mapping[int, Share], device: torch.device) -> Iterator[tuple[str, Tensor]]:
    rank, parts = dist.get_rank(), torch.empty(0)
    shape = (len(experts.holders[0][0]) if rank in shares else 0, *experts.part_shape)
    for moves in rounds(experts.holders, shares):
        last, parts = parts, torch.empty(shape, dtype=experts.dtype, device=device)
        _exchange([move for move in moves if rank in move[:2]], cache(experts.own_part), last, parts)
        if rank in shares:
            expert = next(move.expert for move in moves if move.receiver == rank)
            names = [EXPERT.sub(f".experts.{expert}.", name) for name in experts.names]
            yield from zip(names, _joined(parts, len(names)), strict=True)


def _exchange(moves: list[Move], own_part: Callable[[int], Tensor], last: Tensor, parts: Tensor) -> None:
    """Makes this rank's moves of a round, which fill `parts`. No rank waits for any but its own peers."""
    rank, transfers = dist.get_rank(), []
    for source, receiver, expert, part in moves:
        if source == receiver:
            parts[part].copy_(own_part(expert))
        elif source == rank:
            transfers.append(dist.P2POp(dist.isend, last if part is None else own_part(expert), receiver))
        else:
            transfers.append(dist.P2POp(dist.irecv, parts if part is None else parts[part], source))
    for work in dist.batch_isend_irecv(transfers) if transfers else ():
        work.wait()


def _joined(parts: Tensor, num_matrices: int) -> Sequence[Tensor]:
    """Joins an expert's tensor-parallel parts: gate and up by rows, and down by columns. One part is not copied."""
    if num_matrices == 1:
        return [parts.transpose(0, 1).flatten(1)]
    return [matrix.flatten(0, 1) for matrix in parts.chunk(num_matrices, dim=1)]
