"""Colocated placement on Ascend: the sending end of vLLM-Ascend's `npu_ipc` backend.

vLLM-Ascend's sender has one rank post every device's handles to every engine, and refuses a tensor that is larger
than its buffer. Here an engine gets only its own, and a buffer is as large as its bucket.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch_npu
from torch.multiprocessing import reductions

from vime.runtime.system.environment import own_address, visible_id
from vime.runtime.transports.base import NamedTensors, packed
from vime.runtime.transports.handles import Handles
from vime.runtime.transports.vllm_api import sending


class NpuIpcHandles(Handles):
    @contextmanager
    def shared(self, bucket: NamedTensors) -> Iterator[sending.Body]:
        buffer = packed(bucket)
        torch_npu.npu.synchronize()
        _, handle = reductions.reduce_tensor(buffer)  # torch-npu patches this function
        device = visible_id(self.compiled.layout.trainer[self.rank].device)
        yield sending.npu_ipc_fields(bucket, handle, own_address(), device)
