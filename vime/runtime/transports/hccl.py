"""Decoupled placement on Ascend: the sending end of vLLM-Ascend's `hccl` backend."""

import torch_npu

from vime.runtime.errors import JobError
from vime.runtime.transports.base import NamedTensors
from vime.runtime.transports.broadcast import Broadcast


class HcclBroadcast(Broadcast):
    def open_group(self, address: str, port: int, world_size: int) -> None:
        # Late, since of all ranks only the sender needs vLLM.
        from vllm_ascend.distributed.weight_transfer.hccl_engine import HCCLWeightTransferEngine

        self.group = HCCLWeightTransferEngine.trainer_init(
            {"master_address": address, "master_port": port, "world_size": world_size}
        )
        if self.group.disabled:  # its broadcasts would do nothing, and the engines would load empty tensors
            raise JobError("vLLM-Ascend cannot load libhccl.so; check cluster.cann_path and HCCL_SO_PATH")

    def broadcast(self, bucket: NamedTensors) -> None:
        for _, tensor in bucket:
            self.group.broadcast(tensor, src=0, stream=torch_npu.npu.current_stream())
        torch_npu.npu.synchronize()  # or the next buckets would pile up behind this one
