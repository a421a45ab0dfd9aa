"""The weight-transfer routes, and the bodies that they take."""

from __future__ import annotations

import base64
import pickle
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from vime.runtime.system.errors import JobError
from vime.spec.planning.shares import Share

if TYPE_CHECKING:
    from torch.distributed import Store

    from vime.runtime.transports.base import NamedTensors
    from vime.runtime.transports.rendezvous import Seat

Body = dict[str, Any]

CONNECT = "/init_weight_transfer_engine"
START = "/start_weight_update"
UPDATE = "/update_weights"
FINISH = "/finish_weight_update"

START_BODY = {"is_checkpoint_format": True}  # tensors have Hugging Face's names and shapes
# vime's own fields, which its workers remove.
SHARE = "share"
_BY_WORKER = "by_worker"


def connect_body(shares: Sequence[Share], seats: Sequence[Seat] = ()) -> Body:
    """The body for CONNECT, from each worker's share and seat. A colocated worker joins no group."""
    by_worker = [asdict(seat) for seat in seats] or [{} for _ in shares]
    for fields, share in zip(by_worker, shares, strict=True):
        if share != Share():
            fields[SHARE] = share
    return {"init_info": _for_workers(by_worker)}


def join_hccl_group(store: Store, rank: int, size: int, device: int) -> Any:
    """Returns vLLM-Ascend's communicator. Its own way to make one would take a port for each group."""
    # Imported here, since only the ranks that send need vLLM.
    from vllm.distributed.utils import StatelessProcessGroup
    from vllm_ascend.distributed.device_communicators.pyhccl import PyHcclCommunicator

    group = PyHcclCommunicator(StatelessProcessGroup(rank, size, store), device)
    if group.disabled:  # its broadcasts would do nothing, and the engines would load empty tensors
        raise JobError("vLLM-Ascend cannot load libhccl.so; check cluster.cann_path and HCCL_SO_PATH")
    return group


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
    """Puts the workers' fields in one body. vLLM gives each all of it, and `own_fields` picks a worker's own."""
    return by_worker[0] if all(each == by_worker[0] for each in by_worker) else {_BY_WORKER: by_worker}


def own_fields(fields: Body, worker: int) -> Body:
    """One worker's fields of a body. `worker` counts through all of an engine's devices."""
    return dict(fields[_BY_WORKER][worker] if _BY_WORKER in fields else fields)
