"""Rendezvous stores and timeouts for torch process groups."""

import os
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from vime.runtime.system.environment import SCRATCH_VARIABLE
from vime.runtime.system.network import listen
from vime.spec.models import Job

SYNC_TIMEOUT = timedelta(minutes=5)


def collective_timeout(job: Job) -> timedelta:
    """A timeout that outlasts any stall, since the supervisor detects stalls and gives a better message."""
    return timedelta(seconds=job.stall_timeout, hours=24)


def open_store(
    address: str,
    port: int,
    rank: int,
    world_size: int,
    timeout: timedelta,
    name: str = "rendezvous",
    use_libuv: bool = True,
) -> dist.Store:
    """Opens a rendezvous store on one address. By default, torch listens on every interface.

    On loopback the store is a file, which holds no port, so stores that may pick the same port need different names.
    """
    if address.startswith("127.") and (folder := os.environ.get(SCRATCH_VARIABLE)):
        # torch's TCP store would query DNS even for loopback.
        store = dist.FileStore(os.path.join(folder, f"{name}-{port}"), world_size)
        store.set_timeout(timeout)
        return store
    listener = listen(address, port).detach() if rank == 0 else None
    return dist.TCPStore(address, port, world_size, rank == 0, timeout, master_listen_fd=listener, use_libuv=use_libuv)


@dataclass(frozen=True)
class Seat:
    """A process's place in one of weight sync's broadcast groups. All groups meet at the trainer's first rank."""

    address: str
    port: int
    num_groups: int
    group: int
    size: int  # of each group
    rank: int  # in its group. The sender's is 0

    def open_store(self) -> dist.PrefixStore:
        among_all, num_processes = self.group * self.size + self.rank, self.num_groups * self.size
        store = open_store(self.address, self.port, among_all, num_processes, SYNC_TIMEOUT)
        return dist.PrefixStore(f"group-{self.group}", store)
