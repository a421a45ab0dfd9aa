"""The Transport protocol, and the bucketing that transports share."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from vime.runtime.transports.endpoint import Endpoint
from vime.spec.planning.memory import BUCKET_BYTES
from vime.spec.planning.shares import Share

NamedTensors = list[tuple[str, Tensor]]


class Transport(Protocol):
    """The sending side. Every trainer rank has one, and calls it at the same time."""

    shares: dict[int, Share]  # the ranks that send, each with the experts that it sends besides all other weights

    def connect(self, engines: list[Endpoint], first_rank_address: str = "127.0.0.1") -> None:
        """Connects to the engines, once all are up. `engines` is in the layout's order."""

    def send(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Sends the weights, and waits until the engines have loaded them. The driver starts and ends the update."""


def buckets(tensors: Iterable[tuple[str, Tensor]], limit: int = BUCKET_BYTES) -> Iterator[NamedTensors]:
    """Groups tensors into at most `limit` bytes, so that no rank holds a second model. A larger tensor goes alone.

    A bucket may end anywhere. vLLM keeps the parts of a fused layer until the last arrives, so a receiver copies them.
    """
    bucket: NamedTensors = []
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > limit:
            yield _aligned(bucket)
            bucket, size = [], 0
        bucket.append((name, tensor.detach().contiguous()))
        size += tensor.nbytes
        del tensor  # or it would outlive its bucket
        if size >= limit:
            yield _aligned(bucket)
            bucket, size = [], 0
    if bucket:
        yield _aligned(bucket)


def _aligned(bucket: NamedTensors) -> NamedTensors:
    """Puts the widest types first. Packed without gaps, each tensor then starts at a multiple of its item size."""
    bucket.sort(key=lambda item: -item[1].itemsize)
    return bucket


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat view of a contiguous tensor."""
    return tensor.detach().view(-1).view(torch.uint8)


def packed(bucket: NamedTensors) -> Tensor:
    """A bucket's bytes in one buffer. Each transfer has a cost, and an MoE model has tens of thousands of tensors."""
    parts = [as_bytes(tensor) for _, tensor in bucket]
    return torch.cat(parts) if len(parts) > 1 else parts[0]
