"""The Device protocol. Nothing outside this package asks what hardware it is on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from vime.spec.models import Job
from vime.spec.models.architecture import Architecture
from vime.spec.planning.layout import EngineLayout

if TYPE_CHECKING:
    import torch

    from vime.runtime.devices.fused_kernel import FusedKernel
    from vime.runtime.transports.base import Transport


@dataclass
class EngineLaunch:
    """The device's part of an engine's command."""

    env: dict[str, str] = field(default_factory=dict)
    vllm_args: dict[str, Any] = field(default_factory=dict)  # by their Python names, as in engine_args
    completed_args: dict[str, Any] = field(default_factory=dict)  # maps of engine_args, with the device's defaults


class MegatronAdapter(Protocol):
    """The device's settings for building a Megatron model."""

    def configure(self, provider: Any) -> None:
        """Sets kernels and flags on Bridge's provider, which already holds the model and its parallelism.

        Runs before `backend_args`, which may name any attribute set here, and before the groups exist.
        """


class Device(Protocol):
    """One process's view of its node's hardware."""

    collective: str  # torch.distributed's backend
    torch_device: "torch.device"  # set by `activate`

    def activate(self, device_id: int) -> None:
        """Binds a trainer rank's process to one device. Call it before any tensor is made."""

    def prepare_megatron(self) -> MegatronAdapter:
        """Patches Megatron for this device. Call it before importing Megatron or Bridge; a second call is safe."""

    def fuse_layers(self, model: "torch.nn.Module") -> None:
        """Gives a transformers model the device's fused kernels, if it has any."""

    def fused_kernels(self, job: Job, shape: Architecture, num_tokens: int) -> Iterator["FusedKernel"]:
        """The fused kernels of `job`'s trainer, with inputs for a micro-batch of this size. Needs `activate`."""

    def attention(
        self,
        query: "torch.Tensor",
        key: "torch.Tensor",
        value: "torch.Tensor",
        query_lengths: Sequence[int],
        key_lengths: Sequence[int],
        scale: float,
    ) -> "torch.Tensor":
        """Causal attention within sequences packed end to end, as [tokens, heads, head_dim].

        A sequence's queries are its last tokens: keys before them are a prefix that all of them see.
        """

    def engine_launch(self, engine: EngineLayout) -> EngineLaunch:
        """The device's settings for an engine's process on this node."""

    def transport(self, rank: int) -> "Transport":
        """The transport that sends this trainer rank's weights to the engines, for the job's placement."""

    def release_memory(self) -> None:
        """Frees cached memory, so that another process can use it."""

    def peak_memory(self) -> int:
        """This process's peak memory, in bytes, since the last call."""
