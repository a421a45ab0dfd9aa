"""Decoupled placement on Ascend: the sending end of vLLM-Ascend's `hccl` backend."""

import torch.distributed as dist
import torch_npu

from vime.runtime.transports.base import NamedTensors, packed
from vime.runtime.transports.broadcast import Broadcast
from vime.runtime.transports.vllm_api import sending


class HcclBroadcast(Broadcast):
    def open_group(self, store: dist.Store, size: int) -> None:
        self.group = sending.join_hccl_group(store, 0, size, torch_npu.npu.current_device())

    def broadcast(self, bucket: NamedTensors) -> None:
        buffer = packed(bucket)
        torch_npu.npu.synchronize()  # the communicator calls HCCL itself, bypassing torch-npu's task queue
        self.group.broadcast(buffer, src=0, stream=torch_npu.npu.current_stream())
        torch_npu.npu.synchronize()  # HCCL reads the buffer until then
