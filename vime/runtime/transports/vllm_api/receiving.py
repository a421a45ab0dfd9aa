"""Weight receivers in vLLM's workers: one for the CPU, and a patch for vLLM-Ascend's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferUpdateInfo

from vime.runtime.transports.base import NamedTensors
from vime.runtime.transports.receiver import join_sender, receive_bucket, receive_in_place
from vime.runtime.transports.vllm_api.sending import own_fields, packed_runs

LoadWeights = Callable[[NamedTensors], None]


def worker_index(parallel_config: Any) -> int:
    """A worker's place among its engine's `slots`. vLLM counts ranks within each data-parallel replica."""
    return int(parallel_config.data_parallel_index * parallel_config.world_size + parallel_config.rank)


class OwnWeights:
    """A base of vime's vLLM workers, before vLLM's own class. It takes this worker's part of each request."""

    vllm_config: Any

    def update_weights(self, update_info: dict[str, Any]) -> None:
        fields = own_fields(update_info, worker_index(self.vllm_config.parallel_config))
        super().update_weights(fields)  # type: ignore[misc]


@dataclass
class Update(WeightTransferUpdateInfo):
    names: list[str]
    dtype_names: list[str]
    shapes: list[list[int]]
    handle: str = ""


class CpuReceiver(WeightTransferEngine):
    """The CPU's weight-transfer backend: gloo in place of `hccl`, and shared memory in place of `npu_ipc`."""

    init_info_cls, update_info_cls = dict, Update
    group: Any = None
    weights: dict[str, torch.Tensor] | None = None  # set by a worker that needs no loader

    def init_transfer_engine(self, fields: dict[str, Any]) -> None:
        self.group = join_sender(fields, worker_index(self.parallel_config))

    def receive_weights(self, update: Update, load_weights: LoadWeights) -> None:
        if self.weights:
            receive_in_place(vars(update), self.group, self.weights)
        else:
            load_weights(receive_bucket(vars(update), self.group, into={}))

    def shutdown(self) -> None:
        """Does nothing: the process's exit frees everything."""

    @staticmethod
    def trainer_send_weights(iterator: Any, trainer_args: Any) -> None:
        raise NotImplementedError("trainers send through vime.runtime.transports, without importing vLLM")


def load_buckets_at_once(worker: Any) -> None:
    """Makes a worker load each HCCL bucket in one call, once all of it has arrived.

    vLLM-Ascend would load each broadcast separately, which fails with expert parallelism: once a worker's own experts
    are loaded, the others have no loader. It would also create streams for each bucket, and each caches its buffers.
    """
    if worker.vllm_config.weight_transfer_config.backend == "hccl":
        receiver = worker.weight_transfer_engine
        receiver.receive_weights = partial(_receive_packed, receiver.receive_weights)


def _receive_packed(receive: Callable[..., None], update: Any, load_weights: LoadWeights) -> None:
    dtypes = [getattr(torch, name) for name in update.dtype_names]
    sizes = [prod(shape) * dtype.itemsize for shape, dtype in zip(update.shapes, dtypes, strict=True)]
    runs = packed_runs(sizes, update.packed_buffer_size_bytes)
    parts = [part for run in runs for part in _receive_run(receive, update, sizes[run])]
    described = zip(update.names, parts, dtypes, update.shapes, strict=True)
    load_weights([(name, part.view(dtype).view(shape)) for name, part, dtype, shape in described])


def _receive_run(receive: Callable[..., None], update: Any, sizes: list[int]) -> list[torch.Tensor]:
    """Receives one broadcast, and returns a copy of each tensor's bytes: vLLM may keep one until the update ends."""
    received: NamedTensors = []
    receive(replace(update, names=[""], dtype_names=["uint8"], shapes=[[sum(sizes)]], packed=False), received.extend)
    [(_, packed)] = received
    return [part.clone() for part in packed.split(sizes)] if len(sizes) > 1 else [packed]
