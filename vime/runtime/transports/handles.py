"""Colocated placement: each worker copies its weights from the memory of a trainer rank beside it."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

from torch import Tensor

from vime.runtime.system.errors import JobError
from vime.runtime.transports.base import NamedTensors, buckets
from vime.runtime.transports.endpoint import Endpoint
from vime.runtime.transports.rendezvous import collective_timeout, open_store
from vime.runtime.transports.team import Team
from vime.runtime.transports.vllm_api import sending
from vime.spec.job_file import JobFile
from vime.spec.planning.layout import EngineLayout, Slot
from vime.spec.planning.memory import BUCKET_BYTES
from vime.spec.planning.shares import worker_shares


class Handles(ABC):
    """Sends handles to buckets, and not their bytes. A subclass supplies the handle."""

    def __init__(self, compiled: JobFile, rank: int, bucket_bytes: int = BUCKET_BYTES) -> None:
        self.compiled, self.rank, self.bucket_bytes = compiled, rank, bucket_bytes
        ranks = {slot: rank for rank, slot in enumerate(compiled.layout.trainer)}
        if any(slot not in ranks for engine in compiled.layout.engines for slot in engine.slots):
            raise JobError("a colocated engine has no trainer rank on its device; lower rollout.devices")
        self.worker_shares = worker_shares(compiled.job)
        self.senders = [[ranks[slot] for slot in self._sources(engine)] for engine in compiled.layout.engines]
        self.shares = {rank: share for own in self.senders for rank, share in zip(own, self.worker_shares, strict=True)}
        self.team = next((Team(senders, rank) for senders in self.senders if rank in senders), None)

    def _sources(self, engine: EngineLayout) -> Iterator[Slot]:
        """The device of the rank that serves each worker: the first that can, of those with the same share."""
        workers = list(zip(engine.slots, self.worker_shares, strict=True))
        for worker, share in workers:
            yield next(slot for slot, other in workers if other == share and self.can_serve(slot, worker))

    def can_serve(self, source: Slot, worker: Slot) -> bool:
        """Whether a worker can open the memory of the rank on `source`."""
        return source == worker

    @abstractmethod
    def shared(self, bucket: NamedTensors) -> AbstractContextManager[sending.Body]:
        """Copies a bucket to memory that a worker can open during the block, and gives the fields that it needs."""

    def connect(self, engines: list[Endpoint], first_rank_address: str = "127.0.0.1") -> None:
        if not self.team:
            return
        self.engine = engines[self.senders.index(list(self.team.senders))]
        if any(len(set(senders)) > 1 for senders in self.senders):
            everyone = sorted(self.shares)
            port, timeout = self.compiled.layout.ports.weight_sync, collective_timeout(self.compiled.job)
            self.store = open_store(first_rank_address, port, everyone.index(self.rank), len(everyone), timeout)
            self.team.meet(self.store, timeout)
        if self.team.leads:
            self.engine.call(sending.CONNECT, sending.connect_body(self.worker_shares))

    def send(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        if not self.team:
            deque(tensors, maxlen=0)  # it still gives its parts to those that send
            return
        for bucket in buckets(tensors, self.bucket_bytes):
            with self.shared(bucket) as fields:
                bucket.clear()
                if by_worker := self.team.gather(fields):
                    self.engine.call(sending.UPDATE, sending.update_body(by_worker))
                self.team.wait_for_all()  # the memory lives until every worker has copied it
