"""Colocated placement: each worker copies its weights from the memory of a trainer rank beside it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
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


class Handles(ABC):
    """Sends handles to buckets, and not their bytes. A subclass supplies the handle."""

    def __init__(self, compiled: JobFile, rank: int, bucket_bytes: int = BUCKET_BYTES) -> None:
        self.compiled, self.rank, self.bucket_bytes = compiled, rank, bucket_bytes
        ranks = {slot: rank for rank, slot in enumerate(compiled.layout.trainer)}
        if any(slot not in ranks for engine in compiled.layout.engines for slot in engine.slots):
            raise JobError("a colocated engine has no trainer rank on its device; lower rollout.devices")
        self.senders = [[ranks[slot] for slot in self.sources(engine)] for engine in compiled.layout.engines]
        self.team = next((Team(senders, rank) for senders in self.senders if rank in senders), None)

    def sources(self, engine: EngineLayout) -> Iterable[Slot]:
        """The device of the rank that serves each worker."""
        return engine.slots

    @abstractmethod
    def shared(self, bucket: NamedTensors) -> AbstractContextManager[sending.Body]:
        """Copies a bucket to memory that a worker can open during the block, and gives the fields that it needs."""

    def connect(self, engines: list[Endpoint], first_rank_address: str = "127.0.0.1") -> None:
        if not self.team:
            return
        self.engine = engines[self.senders.index(list(self.team.senders))]
        if any(len(set(senders)) > 1 for senders in self.senders):
            everyone = sorted({rank for senders in self.senders for rank in senders})
            port, timeout = self.compiled.layout.ports.weight_sync, collective_timeout(self.compiled.job)
            self.store = open_store(first_rank_address, port, everyone.index(self.rank), len(everyone), timeout)
            self.team.meet(self.store, timeout)
        if self.team.leads:
            self.engine.call(sending.CONNECT, sending.connect_body())

    def send(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for bucket in buckets((item for item in tensors if self.team), self.bucket_bytes):
            assert self.team
            with self.shared(bucket) as fields:
                bucket.clear()
                if by_worker := self.team.gather(fields):
                    self.engine.call(sending.UPDATE, sending.update_body(by_worker))
                self.team.wait_for_all()  # the memory lives until every worker has copied it
