"""Decoupled placement: a trainer rank broadcasts each share of the weights to the workers that take it."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack, nullcontext
from dataclasses import replace

import torch.distributed as dist
from torch import Tensor

from vime.runtime.transports.base import NamedTensors, buckets
from vime.runtime.transports.endpoint import Endpoint, calling
from vime.runtime.transports.rendezvous import Seat, collective_timeout
from vime.runtime.transports.team import Team
from vime.runtime.transports.vllm_api import sending
from vime.spec.job_file import JobFile
from vime.spec.planning.memory import BUCKET_BYTES
from vime.spec.planning.shares import worker_shares


class Broadcast(ABC):
    """Sends weights by broadcast. A subclass supplies the collective.

    Each sender is rank 0 of a group that has the workers of all engines which hold the same experts.
    """

    def __init__(self, compiled: JobFile, rank: int, bucket_bytes: int = BUCKET_BYTES) -> None:
        self.compiled, self.rank, self.bucket_bytes = compiled, rank, bucket_bytes
        self.worker_shares = worker_shares(compiled.job)
        different = list(dict.fromkeys(self.worker_shares))
        spacing = max(len(compiled.layout.trainer) // len(different), 1)  # spreads the senders over the nodes
        self.shares = {index * spacing: share for index, share in enumerate(different)}
        senders = [different.index(share) * spacing for share in self.worker_shares]
        self.team = Team(senders, rank) if rank in senders else None
        self.engines: list[Endpoint] = []

    @abstractmethod
    def open_group(self, store: dist.Store, size: int) -> None:
        """Joins as rank 0, and blocks until all others have."""

    @abstractmethod
    def broadcast(self, bucket: NamedTensors) -> None: ...

    def connect(self, engines: list[Endpoint], first_rank_address: str = "127.0.0.1") -> None:
        self.engines = engines
        if not self.team:
            return
        num_workers = len(self.worker_shares) // len(self.shares)  # of one engine in one group
        size, port = 1 + len(engines) * num_workers, self.compiled.layout.ports.weight_sync
        seat = Seat(first_rank_address, port, len(self.shares), self.team.place, size, rank=0)
        bodies = [self._connect_body(seat, 1 + index * num_workers, num_workers) for index in range(len(engines))]
        with calling(engines, sending.CONNECT, bodies) if self.team.leads else nullcontext():
            self.store = seat.open_store()
            self.open_group(self.store, size)
        self.team.meet(self.store.underlying_store, collective_timeout(self.compiled.job))

    def _connect_body(self, seat: Seat, first_rank: int, num_workers: int) -> sending.Body:
        places = (divmod(worker, num_workers) for worker in range(len(self.worker_shares)))
        seats = [replace(seat, group=group, rank=first_rank + place) for group, place in places]
        return sending.connect_body(self.worker_shares, seats)

    def send(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        if not self.team:
            deque(tensors, maxlen=0)  # it still gives its parts to those that send
            return
        with ExitStack() as loading:
            for bucket in buckets(tensors, self.bucket_bytes):
                if by_worker := self.team.gather(sending.tensor_fields(bucket)):
                    loading.close()  # the engines loaded the last bucket while this one was gathered
                    bodies = [sending.update_body(by_worker)] * len(self.engines)
                    loading.enter_context(calling(self.engines, sending.UPDATE, bodies))
                self.broadcast(bucket)
                bucket.clear()
