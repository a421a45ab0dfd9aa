"""Decoupled placement: the trainer's first rank broadcasts to every engine worker."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import accumulate

from torch import Tensor

from vime.runtime.engines.endpoint import Endpoint, calling
from vime.runtime.supervisor.plan import own_address
from vime.runtime.transports.base import BUCKET_BYTES, NamedTensors, buckets, describe
from vime.spec.job_file import JobFile


class Broadcast(ABC):
    """The protocol. A subclass brings the collective."""

    def __init__(self, compiled: JobFile, rank: int, bucket_bytes: int = BUCKET_BYTES) -> None:
        self.bucket_bytes = bucket_bytes
        self.layout = compiled.layout
        self.is_sender = rank == 0
        self.engines: list[Endpoint] = []

    @abstractmethod
    def open_group(self, address: str, port: int, world_size: int) -> None:
        """Joins as rank 0, and blocks until all others have."""

    @abstractmethod
    def broadcast(self, bucket: NamedTensors) -> None: ...

    def connect(self, engines: list[Endpoint]) -> None:
        self.engines = engines
        if not self.is_sender:
            return
        *offsets, world_size = accumulate((len(engine.devices) for engine in self.layout.engines), initial=1)
        address, port = own_address(), self.layout.ports.weight_sync
        group = {"master_address": address, "master_port": port, "world_size": world_size}
        bodies = [{"init_info": group | {"rank_offset": offset}} for offset in offsets]
        with calling(engines, "/init_weight_transfer_engine", bodies):
            self.open_group(address, port, world_size)

    def send(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        with ExitStack() as loading:
            # The other ranks take part in gathering each tensor, and then drop it.
            for bucket in buckets((item for item in tensors if self.is_sender), self.bucket_bytes):
                loading.close()  # the engines loaded the last bucket while this one was gathered
                body = {"update_info": describe(bucket) | {"packed": False}}
                loading.enter_context(calling(self.engines, "/update_weights", [body] * len(self.engines)))
                self.broadcast(bucket)
                bucket.clear()
