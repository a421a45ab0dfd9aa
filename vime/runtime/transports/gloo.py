"""Both ends of a weight broadcast over gloo. The fields are those of vLLM-Ascend's HCCL backend."""

import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from vime.runtime.listening import listen
from vime.runtime.supervisor.plan import SCRATCH_VARIABLE
from vime.runtime.transports.base import NamedTensors, allocate
from vime.runtime.transports.broadcast import Broadcast

TIMEOUT = timedelta(minutes=5)


def open_store(address: str, port: int, rank: int, world_size: int, timeout: timedelta) -> dist.Store:
    """A rendezvous on one address. Left to itself, torch listens on every interface."""
    if address.startswith("127.") and (folder := os.environ.get(SCRATCH_VARIABLE)):
        # torch's TCP store would ask the name server even about loopback.
        store = dist.FileStore(os.path.join(folder, f"rendezvous-{port}"), world_size)
        store.set_timeout(timeout)
        return store
    listener = listen(address, port).detach() if rank == 0 else None
    return dist.TCPStore(address, port, world_size, rank == 0, timeout, master_listen_fd=listener)


def join_group(address: str, port: int, rank: int, world_size: int) -> Any:
    """A group apart from torch's default one, which trainer and engines each have their own of."""
    return dist.ProcessGroupGloo(open_store(address, port, rank, world_size, TIMEOUT), rank, world_size, TIMEOUT)


def receive(
    group: Any, names: list[str], dtype_names: list[str], shapes: list[list[int]]
) -> Iterator[tuple[str, Tensor]]:
    """Takes the whole bucket first, so that a failure to load it does not leave the sender waiting."""
    bucket = list(allocate(names, dtype_names, shapes))
    _broadcast(group, bucket)
    yield from bucket


def _broadcast(group: Any, bucket: NamedTensors) -> None:
    for _, tensor in bucket:
        group.broadcast(tensor, 0).wait()


class GlooBroadcast(Broadcast):
    def open_group(self, address: str, port: int, world_size: int) -> None:
        self.group = join_group(address, port, 0, world_size)

    def broadcast(self, bucket: NamedTensors) -> None:
        _broadcast(self.group, bucket)
