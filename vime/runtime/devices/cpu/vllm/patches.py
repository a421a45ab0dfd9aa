"""Patches for vLLM on a CPU, applied in each of an engine's processes before it reads its arguments."""

import os
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue, SpinCondition
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform

from vime.runtime.devices.cpu.vllm.families import prepare_families
from vime.runtime.system.storage import memory_file
from vime.runtime.transports.vllm_api.receiving import CpuReceiver

RENDEZVOUS_VARIABLE = "VIME_VLLM_RENDEZVOUS"


def prepare() -> None:
    for backend in ("gloo", "shared_memory"):
        WeightTransferEngineFactory.register_engine(backend, CpuReceiver)
    if RENDEZVOUS_VARIABLE not in os.environ:
        # torch's tcp:// store listens on every interface, and a file with a name would outlive a kill.
        os.environ[RENDEZVOUS_VARIABLE] = f"file:///proc/{os.getpid()}/fd/{memory_file('rendezvous')}"
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gather_uneven, _reduce_scatter_uneven
    prepare_families()
    _fork_workers()
    _unlink_queues_once_joined()
    _wait_without_spinning()


def _all_gather_uneven(communicator: Any, rows: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
    """Gives the experts the tokens of all data-parallel ranks. gloo gathers only equal sizes, so it pads."""
    if isinstance(rows, list):
        return [_all_gather_uneven(communicator, each, dim, sizes) for each in rows]
    if dim != 0:
        raise NotImplementedError("vLLM gathers uneven tensors only along their first dimension")
    sizes = sizes or [len(rows)] * communicator.world_size
    padded = rows.new_zeros(max(sizes), *rows.shape[1:])
    padded[: len(rows)] = rows
    gathered = [torch.empty_like(padded) for _ in sizes]
    torch.distributed.all_gather(gathered, padded, group=communicator.device_group)
    return torch.cat([each[:size] for each, size in zip(gathered, sizes, strict=True)])


def _reduce_scatter_uneven(communicator: Any, whole: Tensor, dim: int = -1, sizes: list[int] | None = None) -> Tensor:
    """Sums the experts' outputs, and returns this rank's own tokens."""
    total = whole.clone(memory_format=torch.contiguous_format)
    torch.distributed.all_reduce(total, group=communicator.device_group)
    shares = total.split(sizes, dim) if sizes else total.chunk(communicator.world_size, dim)
    own: Tensor = shares[communicator.rank_in_group]
    return own


def _fork_workers() -> None:
    """Forks vLLM's processes, since most of a start is imports, which each spawned process would repeat.

    vLLM spawns them to keep a GPU's driver out of the parent and to bind OpenMP's threads. Neither
    applies here, and no parent has started OpenMP's threads by the time that it forks.
    """
    configure = CpuPlatform.check_and_update_config

    def configure_and_fork(config: Any) -> None:
        configure(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    CpuPlatform.check_and_update_config = staticmethod(configure_and_fork)
    registry._run_in_subprocess = lambda inspect_model: inspect_model()


def _unlink_queues_once_joined() -> None:
    """Unlinks the message queues early. An engine is stopped by a kill, which would leave them in /dev/shm."""
    wait_until_ready = MessageQueue.wait_until_ready

    def wait_and_unlink(queue: Any) -> None:
        wait_until_ready(queue)
        if queue.buffer is not None and queue.buffer.is_creator:
            queue.buffer.shared_memory.unlink()
            queue.buffer.is_creator = False

    MessageQueue.wait_until_ready = wait_and_unlink


def _wait_without_spinning() -> None:
    """Turns off busy waiting: a reader would spin for a second after each message, on cores that others need.

    A writer drops wake-up calls that follow each other closely, so a sleeping reader polls every 10 ms.
    """
    wait = SpinCondition.wait

    def poll(condition: Any, timeout_ms: int | None = None) -> None:
        condition.busy_loop_s = 0
        wait(condition, timeout_ms=10)

    SpinCondition.wait = poll
