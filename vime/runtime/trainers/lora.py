"""LoRA for both trainers: a layer computes with its merged weight, which is exactly what the engines are sent.

With the adapter as a separate branch, the trainer would see small changes that merging in bfloat16 rounds away.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class Adapter(nn.Module):
    def __init__(self, shape: tuple[int, ...], rank: int) -> None:
        super().__init__()
        num_outputs, num_inputs = shape
        self.a = nn.Parameter(torch.zeros(rank, num_inputs))
        self.b = nn.Parameter(torch.zeros(num_outputs, rank))


def initial_a(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """Initializes LoRA's A matrix as peft does. It is seeded by its name, so it is the same in every layout."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode(), seed))
    bound = shape[1] ** -0.5
    return torch.empty(shape, device="cpu").uniform_(-bound, bound, generator=generator)


class Merging:
    """Makes layers compute with their adapters merged in, without changing their parameters' names or their code."""

    def __init__(self) -> None:
        self.is_on = True

    def attach(self, layer: nn.Module, merge: Callable[[], Tensor]) -> None:
        own_forward = layer.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            if self.is_on:
                vars(layer)["weight"] = merge()  # found before the parameter of that name
            try:
                return own_forward(*args, **kwargs)
            finally:
                vars(layer).pop("weight", None)

        layer.forward = forward

    @contextmanager
    def off(self) -> Iterator[None]:
        """Turns the adapters off in the block. The frozen weights alone are the KL term's reference."""
        self.is_on = False
        try:
            yield
        finally:
            self.is_on = True
