"""The weight-transfer routes, and the bodies that they take."""

from __future__ import annotations

import base64
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vime.runtime.transports.base import NamedTensors

Body = dict[str, Any]

CONNECT = "/init_weight_transfer_engine"
START = "/start_weight_update"
UPDATE = "/update_weights"
FINISH = "/finish_weight_update"

START_BODY = {"is_checkpoint_format": True}  # tensors have Hugging Face's names and shapes
_BY_WORKER = "by_worker"


@dataclass
class Group:
    """The broadcast group that an engine joins. The sender is rank 0."""

    master_address: str
    master_port: int
    rank_offset: int  # the rank of the engine's first worker
    world_size: int


def connect_body(group: Group | None = None) -> Body:
    """The body for CONNECT. A colocated engine joins no group."""
    return {"init_info": asdict(group) if group else {}}


def open_hccl_group(address: str, port: int, world_size: int) -> Any:
    """Joins as the sender, and returns vLLM-Ascend's communicator."""
    # Imported here, since only the sending rank needs vLLM.
    from vllm_ascend.distributed.weight_transfer.hccl_engine import HCCLWeightTransferEngine

    group = {"master_address": address, "master_port": port, "world_size": world_size}
    return HCCLWeightTransferEngine.trainer_init(group)


def hccl_fields(bucket: NamedTensors, buffer_bytes: int) -> Body:
    """The fields for a bucket that is broadcast in `packed_runs`."""
    return tensor_fields(bucket) | {"packed": True, "packed_buffer_size_bytes": buffer_bytes}


def packed_runs(sizes: Sequence[int], buffer_bytes: int) -> Iterator[slice]:
    """Splits tensors into broadcasts as vLLM does: each ends with the tensor that exceeds `buffer_bytes`."""
    start = total = 0
    for stop, size in enumerate(sizes, 1):
        total += size
        if total > buffer_bytes or stop == len(sizes):
            yield slice(start, stop)
            start, total = stop, 0


def npu_ipc_fields(bucket: NamedTensors, handle: Any, address: str, device: int) -> Body:
    """The fields for a bucket in one buffer. A worker takes only a handle that names its own node and device."""
    return tensor_fields(bucket) | {
        "packed": True,
        "tensor_sizes": [tensor.nbytes for _, tensor in bucket],
        "ipc_handles_pickled": base64.b64encode(pickle.dumps({f"{address}-{device}": handle})).decode(),
    }


def tensor_fields(bucket: NamedTensors) -> Body:
    return {
        "names": [name for name, _ in bucket],
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for _, tensor in bucket],
        "shapes": [list(tensor.shape) for _, tensor in bucket],
    }


def update_body(by_worker: Sequence[Body]) -> Body:
    """The body for UPDATE, from each worker's fields."""
    return {"update_info": _for_workers(by_worker)}


def _for_workers(by_worker: Sequence[Body]) -> Body:
    """vLLM gives all workers the same fields. Where they differ, vime's workers take theirs with `own_fields`."""
    return by_worker[0] if all(each == by_worker[0] for each in by_worker) else {_BY_WORKER: by_worker}


def own_fields(fields: Body, worker: int) -> Body:
    """`worker` counts through all of an engine's devices."""
    return dict(fields[_BY_WORKER][worker]) if _BY_WORKER in fields else fields
