"""The CPU as a Device. torch is imported lazily, since the process that launches an engine does not need it."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vime.runtime.devices.base import EngineLaunch, MegatronAdapter
from vime.runtime.devices.cpu import memory
from vime.runtime.devices.cpu.vllm import vllm_launch
from vime.spec.job_file import JobFile
from vime.spec.models import Job
from vime.spec.models.architecture import Architecture
from vime.spec.planning.layout import EngineLayout

if TYPE_CHECKING:
    from torch import Tensor, nn

    from vime.runtime.devices.fused_kernel import FusedKernel
    from vime.runtime.transports.base import Transport


class CpuDevice:
    collective = "gloo"
    release_memory = staticmethod(memory.release_freed_memory)
    peak_memory = staticmethod(memory.take_peak_memory)

    def __init__(self, compiled: JobFile, node: str) -> None:
        self.compiled, self.node = compiled, node
        layout = compiled.layout
        self.num_ranks = sum(slot.node == node for slot in layout.trainer)
        self.num_engine_workers = len(layout.engine_devices(node))

    def activate(self, device_id: int) -> None:
        import torch

        memory.keep_freed_memory()
        torch.set_num_threads(self._threads(self.num_ranks))
        self.torch_device = torch.device("cpu")

    def attention(self, *args: Any, **kwargs: Any) -> "Tensor":
        from vime.runtime.devices.cpu.attention import packed_attention

        return packed_attention(*args, **kwargs)

    def prepare_megatron(self) -> MegatronAdapter:
        from vime.runtime.devices.cpu.megatron import prepare

        return prepare()

    def fuse_layers(self, model: "nn.Module") -> None:
        """A CPU has no fused kernels."""

    def fused_kernels(self, job: Job, shape: Architecture, num_tokens: int) -> Iterator["FusedKernel"]:
        return iter(())

    def engine_launch(self, engine: EngineLayout) -> EngineLaunch:
        threads = {"OMP_NUM_THREADS": str(self._threads(self.num_engine_workers))}
        is_vllm = self.compiled.job.rollout.backend == "vllm"
        launch = vllm_launch(self.compiled, self.node) if is_vllm else EngineLaunch()
        launch.env |= memory.KEEP_FREED_MEMORY | threads
        return launch

    def transport(self, rank: int) -> "Transport":
        from vime.runtime.transports.gloo import GlooBroadcast
        from vime.runtime.transports.shared_memory import SharedMemoryHandles

        return (SharedMemoryHandles if self.compiled.job.is_colocated else GlooBroadcast)(self.compiled, rank)

    def _threads(self, num_peers: int) -> int:
        """Threads for one process. Concurrent processes divide the cores; roles that take turns each use all."""
        job = self.compiled.job
        if chosen := job.env.get("OMP_NUM_THREADS"):
            return int(chosen)
        num_busy = self.num_ranks + self.num_engine_workers if job.train.overlap else num_peers
        return max(len(os.sched_getaffinity(0)) // max(num_busy, 1), 1)
