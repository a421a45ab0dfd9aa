"""The Transport protocol, and the bucketing that transports share."""

import re
from collections.abc import Iterable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from vime.runtime.transports.endpoint import Endpoint
from vime.spec.planning.memory import BUCKET_BYTES

NamedTensors = list[tuple[str, Tensor]]

# vLLM fuses parts of these blocks (q, k and v; gate and up; all experts), and keeps each part until the last
# has arrived. With IPC handles a part is the sender's memory, which is freed with its bucket.
_WITHIN_BLOCK = re.compile(r"(?:(?<=\.self_attn)|(?<=\.mlp))\..*")


class Transport(Protocol):
    """The sending side. Every trainer rank has one, and calls it at the same time."""

    def connect(self, engines: list[Endpoint], first_rank_address: str = "127.0.0.1") -> None:
        """Connects to the engines, once all are up. `engines` is in the layout's order."""

    def send(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Sends the weights, and waits until the engines have loaded them. The driver starts and ends the update."""


def buckets(tensors: Iterable[tuple[str, Tensor]], limit: int = BUCKET_BYTES) -> Iterator[NamedTensors]:
    """Groups tensors into about `limit` bytes, so that no rank holds a second model. A block is never split."""
    bucket: NamedTensors = []
    size, previous_block = 0, None
    for name, tensor in tensors:
        block = _WITHIN_BLOCK.sub("", name)
        if bucket and size + tensor.nbytes > limit and block != previous_block:
            yield bucket
            bucket, size = [], 0
        bucket.append((name, tensor.detach().contiguous()))
        size, previous_block = size + tensor.nbytes, block
    if bucket:
        yield bucket


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat view of a contiguous tensor."""
    return tensor.detach().view(-1).view(torch.uint8)
