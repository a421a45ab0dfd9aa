"""Colocated placement on Ascend: the sending end of vLLM-Ascend's `npu_ipc` backend.

Its own sender has one rank post every device's handles to every engine, and refuses a tensor that is larger
than its buffer. Here an engine gets only its own, and a buffer is as large as its bucket.
"""

import base64
import pickle
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
import torch_npu
from torch import Tensor
from torch.multiprocessing import reductions

from vime.runtime.engines.endpoint import Endpoint
from vime.runtime.supervisor.plan import own_address
from vime.runtime.transports.base import BUCKET_BYTES, NamedTensors, buckets, describe
from vime.runtime.transports.colocation import ranks_by_engine
from vime.spec.job_file import JobFile


class NpuIpcHandles:
    """Each rank lends a bucket to the worker on its device. The rank on an engine's first device posts."""

    def __init__(self, compiled: JobFile, rank: int, bucket_bytes: int = BUCKET_BYTES) -> None:
        self.layout, self.rank, self.bucket_bytes = compiled.layout, rank, bucket_bytes
        self.engine_ranks = ranks_by_engine(self.layout)
        self.is_lender = any(rank in ranks for ranks in self.engine_ranks)
        self.served: list[tuple[Endpoint, list[int]]] = []

    def connect(self, engines: list[Endpoint]) -> None:
        pairs = zip(engines, self.engine_ranks, strict=True)
        self.served = [(engine, ranks) for engine, ranks in pairs if ranks[0] == self.rank]
        for engine, _ in self.served:
            engine.call("/init_weight_transfer_engine", {"init_info": {}})

    def send(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for bucket in buckets(tensors, self.bucket_bytes):
            self._lend(bucket)

    def _lend(self, bucket: NamedTensors) -> None:
        info = describe(bucket) | {"packed": True, "tensor_sizes": [tensor.nbytes for _, tensor in bucket]}
        # One handle for all: each costs a driver call, and a mixture has tens of thousands of tensors.
        packed = torch.cat([tensor.view(-1).view(torch.uint8) for _, tensor in bucket])
        bucket.clear()
        torch_npu.npu.synchronize()
        handles: list[Any] = [None] * len(self.layout.trainer)
        # Memory with a handle is freed only after someone has opened that. torch-npu replaces the function.
        dist.all_gather_object(handles, reductions.reduce_tensor(packed)[1] if self.is_lender else None)
        for engine, ranks in self.served:
            by_device = {f"{own_address()}-{self.layout.trainer[rank].device}": handles[rank] for rank in ranks}
            pickled = base64.b64encode(pickle.dumps(by_device)).decode()
            engine.call("/update_weights", {"update_info": info | {"ipc_handles_pickled": pickled}})
        dist.barrier()  # `packed` lives until every worker has copied it
