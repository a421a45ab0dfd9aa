"""The receiving end of the CPU's transports, for both engines."""

from collections.abc import Mapping
from typing import Any

import torch

from vime.runtime.transports import gloo, shared_memory
from vime.runtime.transports.base import NamedTensors
from vime.runtime.transports.rendezvous import Seat


def join_sender(init_info: Mapping[str, Any]) -> Any:
    """Joins a sender's broadcast group. A colocated engine has none."""
    if not init_info:
        return None
    seat = Seat(**init_info)
    return gloo.join_group(seat.open_store(), seat.rank, seat.size)


def receive_bucket(update: Mapping[str, Any], group: Any, into: Mapping[str, torch.Tensor]) -> NamedTensors:
    """Receives the tensors that `update` lists. Those that fit a tensor of `into` arrive there, which saves a copy."""
    bucket = []
    for name, dtype_name, shape in zip(update["names"], update["dtype_names"], update["shapes"], strict=True):
        dtype, own = getattr(torch, dtype_name), into.get(name)
        if own is None or (own.dtype, list(own.shape)) != (dtype, shape) or not own.is_contiguous():
            own = torch.empty(shape, dtype=dtype)
        bucket.append((name, own))
    if update.get("handle"):
        shared_memory.read(update["handle"], bucket)
    else:
        gloo.broadcast(group, bucket)
    return bucket


def receive_in_place(update: Mapping[str, Any], group: Any, weights: Mapping[str, torch.Tensor]) -> None:
    """Receives a bucket into a model's own `weights`, which are keyed by their names in a checkpoint."""
    for name, tensor in receive_bucket(update, group, into=weights):
        if name not in weights or weights[name].shape != tensor.shape:
            raise ValueError(f"the model has no {name} of shape {list(tensor.shape)}")
        if tensor is not weights[name]:
            weights[name].copy_(tensor)
