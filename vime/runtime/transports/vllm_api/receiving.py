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
from vime.runtime.transports.rendezvous import Seat
from vime.runtime.transports.vllm_api.sending import SHARE, join_hccl_group, own_fields
from vime.spec.planning.shares import Share

LoadWeights = Callable[[NamedTensors], None]


def worker_index(parallel_config: Any) -> int:
    """A worker's place among its engine's `slots`. vLLM counts ranks within each data-parallel replica."""
    return int(parallel_config.data_parallel_index * parallel_config.world_size + parallel_config.rank)


def expert_layers(model: torch.nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if hasattr(layer, "expert_map_manager")]


class OwnWeights:
    """A base of vime's vLLM workers, before vLLM's own class. It takes this worker's part of each request."""

    vllm_config: Any
    model_runner: Any

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)  # type: ignore[misc]
        # Read now: a colocated engine is asleep when it connects, and these tensors have no memory then.
        maps = (layer.expert_map_manager.expert_map for layer in expert_layers(self.model_runner.model))
        self._expert_maps = {None if each is None else tuple(each.tolist()) for each in maps}

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        fields = self._own(init_info)
        if share := fields.pop(SHARE, None):
            self._require_own_experts(Share(*share))
        super().init_weight_transfer_engine(fields)  # type: ignore[misc]

    def update_weights(self, update_info: dict[str, Any]) -> None:
        super().update_weights(self._own(update_info))  # type: ignore[misc]

    def _own(self, fields: dict[str, Any]) -> dict[str, Any]:
        return own_fields(fields, worker_index(self.vllm_config.parallel_config))

    def _require_own_experts(self, share: Share) -> None:
        """Checks that weight sync sends every expert of this worker. vLLM would leave the rest uninitialized."""
        for places in self._expert_maps or [None]:
            held = {expert for expert, place in enumerate(places or ()) if place >= 0}
            if not places or not held.issubset(share.experts(len(places))):
                raise ValueError(
                    "this worker holds other experts than weight sync would send it; "
                    "remove what changes their placement from rollout.engine_args and env"
                )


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
        self.group = join_sender(fields)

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


def receive_whole_buckets(worker: Any) -> None:
    """Makes vLLM-Ascend's `hccl` receiver join the group of its sender, and take a bucket as one broadcast.

    Its own unpacking creates streams for each bucket, each of which caches its buffers, and gives vLLM views.
    """
    if worker.vllm_config.weight_transfer_config.backend != "hccl":
        return
    receiver = worker.weight_transfer_engine

    def join(seat: Seat) -> None:
        receiver.model_update_group = join_hccl_group(seat.open_store(), seat.rank, seat.size, worker.device.index)

    receiver.init_info_cls, receiver.init_transfer_engine = Seat, join
    receiver.receive_weights = partial(_receive_packed, receiver.receive_weights)


def _receive_packed(receive: Callable[..., None], update: Any, load_weights: LoadWeights) -> None:
    dtypes = [getattr(torch, name) for name in update.dtype_names]
    sizes = [prod(shape) * dtype.itemsize for shape, dtype in zip(update.shapes, dtypes, strict=True)]
    described = zip(update.names, _receive_parts(receive, update, sizes), dtypes, update.shapes, strict=True)
    load_weights([(name, part.view(dtype).view(shape)) for name, part, dtype, shape in described])


def _receive_parts(receive: Callable[..., None], update: Any, sizes: list[int]) -> list[torch.Tensor]:
    """Returns a copy of each tensor's bytes. A view that vLLM keeps would keep the whole bucket."""
    received: NamedTensors = []
    receive(replace(update, names=[""], dtype_names=["uint8"], shapes=[[sum(sizes)]]), received.extend)
    [(_, packed)] = received
    return [part.clone() for part in packed.split(sizes)] if len(sizes) > 1 else [packed]
