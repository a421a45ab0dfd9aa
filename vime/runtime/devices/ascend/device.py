"""An Ascend NPU as a Device. An engine's host makes one too, so only `activate` opens the hardware."""

import gc
import os
from collections.abc import Iterator

import torch
import torch_npu

from vime.runtime.devices.ascend import fused_transformers, kernel_checks
from vime.runtime.devices.ascend.attention import packed_attention
from vime.runtime.devices.ascend.vllm import VISIBLE_DEVICES, vllm_launch
from vime.runtime.devices.base import EngineLaunch, MegatronAdapter
from vime.runtime.devices.fused_kernel import FusedKernel
from vime.runtime.system.environment import visible_id
from vime.runtime.system.errors import JobError
from vime.runtime.transports.base import Transport
from vime.runtime.transports.hccl import HcclBroadcast
from vime.runtime.transports.npu_ipc import NpuIpcHandles
from vime.spec.job_file import JobFile
from vime.spec.models import Job
from vime.spec.models.architecture import Architecture
from vime.spec.planning.layout import EngineLayout


class AscendDevice:
    collective = "hccl"
    torch_device: torch.device
    attention = staticmethod(packed_attention)
    fuse_layers = staticmethod(fused_transformers.fuse)

    def __init__(self, compiled: JobFile, node: str) -> None:
        self.compiled, self.node = compiled, node

    def activate(self, device_id: int) -> None:
        # Whatever a group's timeout, a wait would end after 1,836 s. The supervisor detects stalls.
        os.environ.setdefault("HCCL_EXEC_TIMEOUT", "0")
        index = _torch_index(visible_id(device_id))
        if self.compiled.job.train.offload.optimizer:
            torch.set_num_threads(self._optimizer_threads())
        torch_npu.npu.set_device(index)
        torch_npu.npu.init()  # or FSDP's mesh treats the process as unbound, and picks a device by rank
        self.torch_device = torch.device("npu", index)

    def _optimizer_threads(self) -> int:
        """A rank's share of the node's cores, in place of the OMP_NUM_THREADS=1 that the image and Ray set."""
        job, layout = self.compiled.job, self.compiled.layout
        if chosen := job.env.get("OMP_NUM_THREADS"):
            return int(chosen)
        devices = {slot.device for slot in layout.trainer if slot.node == self.node}
        devices |= set(layout.engine_devices(self.node))
        return max(len(os.sched_getaffinity(0)) // len(devices), 1)

    def prepare_megatron(self) -> MegatronAdapter:
        from vime.runtime.devices.ascend.megatron import prepare

        return prepare(self.compiled.job)

    def fused_kernels(self, job: Job, shape: Architecture, num_tokens: int) -> Iterator[FusedKernel]:
        return kernel_checks.fused_kernels(job, shape, num_tokens, self.torch_device)

    def engine_launch(self, engine: EngineLayout) -> EngineLaunch:
        return vllm_launch(self.compiled.job, next(part for part in engine.parts if part.node == self.node))

    def transport(self, rank: int) -> Transport:
        return (NpuIpcHandles if self.compiled.job.is_colocated else HcclBroadcast)(self.compiled, rank)

    def release_memory(self) -> None:
        gc.collect()
        torch_npu.npu.synchronize()
        torch_npu.npu.ipc_collect()  # buckets that the engines have released since this rank dropped them
        torch_npu.npu.empty_cache()

    def peak_memory(self) -> int:
        peak: int = torch_npu.npu.max_memory_allocated()
        torch_npu.npu.reset_peak_memory_stats()
        return peak


def _torch_index(device_id: int) -> int:
    """Converts a device id to torch's index among the visible devices. CANN silently drops an unknown id."""
    listed, count = os.environ.get(VISIBLE_DEVICES, ""), torch_npu.npu.device_count()
    visible = [int(word) for word in listed.split(",")] if listed else list(range(count))
    if device_id not in visible or len(visible) != count:
        raise JobError(
            f"this rank needs NPU {device_id}, but CANN finds {count} with {VISIBLE_DEVICES}={listed}; "
            "check cluster.devices against `npu-smi info`, and that no other container holds them"
        )
    return visible.index(device_id)
