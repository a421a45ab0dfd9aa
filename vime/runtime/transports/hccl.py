"""Decoupled placement on Ascend: the sending end of vLLM-Ascend's `hccl` backend."""

import torch
import torch_npu
from torch import Tensor

from vime.runtime.system.errors import JobError
from vime.runtime.transports.base import NamedTensors, as_bytes
from vime.runtime.transports.broadcast import Broadcast
from vime.runtime.transports.vllm_api import sending


class HcclBroadcast(Broadcast):
    """Packs a bucket's tensors into a few buffers, since a mixture of experts has tens of thousands of them."""

    def open_group(self, address: str, port: int, world_size: int) -> None:
        self.group = sending.open_hccl_group(address, port, world_size)
        if self.group.disabled:  # its broadcasts would do nothing, and the engines would load empty tensors
            raise JobError("vLLM-Ascend cannot load libhccl.so; check cluster.cann_path and HCCL_SO_PATH")

    def fields(self, bucket: NamedTensors) -> sending.Body:
        return sending.hccl_fields(bucket, self.bucket_bytes)

    def broadcast(self, bucket: NamedTensors) -> None:
        parts = [as_bytes(tensor) for _, tensor in bucket]
        for run in sending.packed_runs([len(part) for part in parts], self.bucket_bytes):
            self._broadcast_as_one(parts[run])

    def _broadcast_as_one(self, parts: list[Tensor]) -> None:
        packed = torch.cat(parts) if len(parts) > 1 else parts[0]
        torch_npu.npu.synchronize()  # the communicator calls HCCL itself, bypassing torch-npu's task queue
        self.group.broadcast(packed, src=0, stream=torch_npu.npu.current_stream())
        torch_npu.npu.synchronize()  # HCCL reads `packed` until then
