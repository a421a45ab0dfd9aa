"""Weight broadcast over gloo. Tensors go one by one: on a CPU, packing them costs as much as it saves."""

from typing import Any

import torch.distributed as dist

from vime.runtime.transports.base import NamedTensors
from vime.runtime.transports.broadcast import Broadcast
from vime.runtime.transports.rendezvous import SYNC_TIMEOUT


def join_group(store: dist.Store, rank: int, size: int) -> Any:
    """Joins a weight-sync group. It is separate from the default groups of the trainer and of each engine."""
    return dist.ProcessGroupGloo(store, rank, size, SYNC_TIMEOUT)


def broadcast(group: Any, bucket: NamedTensors) -> None:
    """Sends from rank 0, and receives on every other."""
    if group.size() == 2:  # a plain send costs less for each tensor than gloo's broadcast
        transfer = group.recv if group.rank() else group.send
        works = [transfer([tensor], 1 - group.rank(), tag) for tag, (_, tensor) in enumerate(bucket)]
    else:
        works = [group.broadcast(tensor, 0) for _, tensor in bucket]
    for work in works:
        work.wait()


class GlooBroadcast(Broadcast):
    def open_group(self, store: dist.Store, size: int) -> None:
        self.group = join_group(store, 0, size)

    def broadcast(self, bucket: NamedTensors) -> None:
        broadcast(self.group, bucket)
