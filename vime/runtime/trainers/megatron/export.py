"""Gathers a sharded model's weights, under their names in a checkpoint, with Bridge's mappings."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vime.runtime.trainers.megatron.hugging_face import BY_VOCABULARY, current_weight


def export(tasks: list[Any], vocab_size: int, copy: bool) -> Iterator[tuple[str, Tensor]]:
    for task in tasks:
        for name, tensor in task.mapping.megatron_to_hf(current_weight(task), task.megatron_module).items():
            unpadded = tensor[:vocab_size] if name in BY_VOCABULARY else tensor
            # An unsharded one is a view of the buffer that holds all of the weights, which offloading frees.
            yield name, unpadded.clone(memory_format=torch.contiguous_format) if copy else unpadded
