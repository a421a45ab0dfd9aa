"""Changes to vLLM itself, made in each of an engine's processes before it reads its arguments."""

import os
from functools import partialmethod
from typing import Any

from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform

RENDEZVOUS_VARIABLE = "VIME_VLLM_RENDEZVOUS"


def prepare() -> None:
    receivers = f"{__package__}.receivers"
    WeightTransferEngineFactory.register_engine("gloo", receivers, "GlooReceiver")
    WeightTransferEngineFactory.register_engine("shared_memory", receivers, "SharedMemoryReceiver")
    if RENDEZVOUS_VARIABLE not in os.environ:
        # torch's tcp:// store listens on every interface, and a file with a name would outlive a kill.
        os.environ[RENDEZVOUS_VARIABLE] = f"file:///proc/{os.getpid()}/fd/{os.memfd_create('rendezvous')}"
    _import_only_once()
    # A worker spins for a second after each message, on cores that its peers and the trainer need.
    SpinCondition.__init__ = partialmethod(SpinCondition.__init__, busy_loop_s=0)


def _import_only_once() -> None:
    """Most of a start is imports, which each fresh process repeats.

    vLLM wants fresh ones to keep a GPU's driver out of the parent and to bind OpenMP's threads. Neither
    applies here, and no parent has started OpenMP's threads by the time that it forks.
    """
    configure = CpuPlatform.check_and_update_config

    def configure_and_fork(config: Any) -> None:
        configure(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    CpuPlatform.check_and_update_config = staticmethod(configure_and_fork)
    registry._run_in_subprocess = lambda inspect_model: inspect_model()
