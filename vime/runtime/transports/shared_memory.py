"""Colocated placement on a CPU: weight transfer through shared memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from vime.runtime.system.storage import memory_file
from vime.runtime.transports.base import NamedTensors, as_bytes
from vime.runtime.transports.handles import Handles
from vime.runtime.transports.vllm_api import sending
from vime.spec.planning.layout import Slot


class SharedMemoryHandles(Handles):
    def can_serve(self, source: Slot, worker: Slot) -> bool:
        return source.node == worker.node

    @contextmanager
    def shared(self, bucket: NamedTensors) -> Iterator[sending.Body]:
        with open(memory_file("vime-weights"), "wb") as memory:
            memory.writelines(as_bytes(tensor).numpy().data for _, tensor in bucket)
            memory.flush()
            yield sending.tensor_fields(bucket) | {"handle": f"/proc/{os.getpid()}/fd/{memory.fileno()}"}


def read(handle: str, bucket: NamedTensors) -> None:
    """Fills a bucket with a copy, since vLLM may keep a tensor for longer than the sender does."""
    with open(handle, "rb") as memory:
        for name, tensor in bucket:
            if memory.readinto(as_bytes(tensor).numpy().data) != tensor.nbytes:
                raise ValueError(f"the shared memory ends before {name} does")
