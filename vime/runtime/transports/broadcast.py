"""Decoupled placement: the trainer's first rank broadcasts to every engine worker."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import accumulate

from torch import Tensor

from vime.runtime.transports.base import NamedTensors, buckets
from vime.runtime.transports.endpoint import Endpoint, calling
from vime.runtime.transports.vllm_api import sending
from vime.spec.job_file import JobFile
from vime.spec.planning.memory import BUCKET_BYTES


class Broadcast(ABC):
    """Sends weights by broadcast. A subclass supplies the collective."""

    def __init__(self, compiled: JobFile, rank: int, bucket_bytes: int = BUCKET_BYTES) -> None:
        self.bucket_bytes = bucket_bytes
        self.layout = compiled.layout
        self.is_sender = rank == 0
        self.engines: list[Endpoint] = []

    @abstractmethod
    def open_group(self, address: str, port: int, world_size: int) -> None:
        """Joins as rank 0, and blocks until all others have."""

    def fields(self, bucket: NamedTensors) -> sending.Body:
        """What a worker needs to receive a bucket."""
        return sending.tensor_fields(bucket)

    @abstractmethod
    def broadcast(self, bucket: NamedTensors) -> None: ...

    def connect(self, engines: list[Endpoint], first_rank_address: str = "127.0.0.1") -> None:
        self.engines = engines
        if not self.is_sender:
            return
        *offsets, world_size = accumulate((len(engine.slots) for engine in self.layout.engines), initial=1)
        address, port = first_rank_address, self.layout.ports.weight_sync
        bodies = [sending.connect_body(sending.Group(address, port, offset, world_size)) for offset in offsets]
        with calling(engines, sending.CONNECT, bodies):
            self.open_group(address, port, world_size)

    def send(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        with ExitStack() as loading:
            # The other ranks take part in gathering each tensor, and then drop it.
            for bucket in buckets((item for item in tensors if self.is_sender), self.bucket_bytes):
                loading.close()  # the engines loaded the last bucket while this one was gathered
                bodies = [sending.update_body([self.fields(bucket)])] * len(self.engines)
                loading.enter_context(calling(self.engines, sending.UPDATE, bodies))
                self.broadcast(bucket)
                bucket.clear()
