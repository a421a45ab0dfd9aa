"""Exports a sharded model's weights, under their names in a checkpoint, with Bridge's mappings."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from vime.runtime.trainers.base import Export
from vime.runtime.trainers.experts import Experts
from vime.runtime.trainers.megatron.hugging_face import BY_VOCABULARY, current_weight


class _Held(NamedTuple):
    """What one rank holds of a stack of experts."""

    experts: list[int]
    part: int  # its rank in the experts' tensor parallelism
    shape: tuple[int, ...]
    dtype: torch.dtype


def export(tasks: list[Any], vocab_size: int, copy: bool) -> Export:
    """Yields the gathered weights. With `copy`, no result is a view of the weights' buffer, which offloading frees."""
    stacks: dict[str, dict[int, Any]] = defaultdict(dict)  # the tasks of this rank's own experts
    for task in tasks:
        if stack := _stack_of(task):
            own = {int(task.global_param_name.removeprefix(stack)): task} if task.megatron_module is not None else {}
            stacks[stack] |= own
    by_rank: list[Any] = [None] * dist.get_world_size()
    if stacks:
        dist.all_gather_object(by_rank, {stack: _held(own) for stack, own in stacks.items() if own})
    for task in tasks:
        if not (stack := _stack_of(task)):
            yield from _gather(task, vocab_size, copy)
        elif stack in stacks:  # a stack goes where its first task is
            held = {rank: each[stack] for rank, each in enumerate(by_rank) if stack in each}
            yield _experts(task.mapping.hf_param, stacks.pop(stack), held)


def _stack_of(task: Any) -> str | None:
    """A routed expert's parameter without its number, such as decoder.layers.3.mlp.experts.linear_fc1.weight."""
    return task.global_param_name.rstrip("0123456789") if task.mapping.is_expert else None


def _held(tasks: dict[int, Any]) -> _Held:
    task = next(iter(tasks.values()))
    return _Held(list(tasks), task.mapping.tp_rank, tuple(task.param_weight.shape), task.param_weight.dtype)


def _experts(names: str | dict[str, str], own: dict[int, Any], held: dict[int, _Held]) -> Experts:
    ranks: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))  # by expert and part
    for rank, each in held.items():
        for expert in each.experts:
            ranks[expert][each.part].append(rank)
    by_part = ([ranks[expert][part] for part in sorted(ranks[expert])] for expert in range(len(ranks)))

    def own_part(expert: int) -> Tensor:
        weight = current_weight(own[expert])
        assert weight is not None
        return weight

    return Experts(
        names=[names] if isinstance(names, str) else [names["gate"], names["up"]],
        holders=[list(zip(*parts, strict=True)) for parts in by_part],
        part_shape=held[min(held)].shape,
        dtype=held[min(held)].dtype,
        own_part=own_part,
    )


def _gather(task: Any, vocab_size: int, copy: bool) -> Iterator[tuple[str, Tensor]]:
    weight = current_weight(task)
    for name, tensor in task.mapping.megatron_to_hf(weight, task.megatron_module).items():
        unpadded = tensor[:vocab_size] if name in BY_VOCABULARY else tensor
        is_view = weight is not None and tensor.untyped_storage() is weight.untyped_storage()
        yield name, unpadded.clone(memory_format=torch.contiguous_format) if copy and is_view else unpadded
