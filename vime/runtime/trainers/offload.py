"""Offloading: moves a trainer's tensors to host memory and back."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor, UntypedStorage

from vime.runtime.trainers.base import Residency
from vime.spec.models.training import Offload

TrainerPart = Literal["weights", "reference", "optimizer", "gradients"]

_SMALLEST_BUFFER, _LARGEST_BUFFER = 1 << 12, 1 << 30  # bytes


class Offloader:
    """Keeps each part of a trainer where the residency and `train.offload` say.

    `tensors_of` lists a part's tensors, without those that always live on the host.
    """

    def __init__(self, settings: Offload, tensors_of: Callable[[TrainerPart], Iterable[Tensor]]) -> None:
        self.tensors_of, self.residency = tensors_of, "everything"
        self.only_while_used = {"weights": settings.parameters, "reference": settings.reference}
        self.stashes: dict[TrainerPart, Stash] = {part: Stash() for part in get_args(TrainerPart)}

    def keep_on_device(self, what: Residency) -> None:
        """Frees memory first, so that the device never holds more than before or after."""
        self.residency = what
        for part in sorted(self.stashes, key=self._stays_on_device):
            self.place(part)

    @torch.no_grad()
    def place(self, part: TrainerPart) -> None:
        """Moves a part to where it belongs between the trainer's calls."""
        if self._stays_on_device(part):
            self.stashes[part].restore()
        else:  # gradients are not needed between updates
            self.stashes[part].put(self.tensors_of(part), keep_values=part != "gradients")

    @contextmanager
    def using(self, part: TrainerPart, needed: Residency) -> Iterator[None]:
        """Onloads `part` for the `with` block. Using a freed tensor would crash, or give wrong numbers."""
        if self.residency not in (needed, "everything"):
            raise RuntimeError(f"this needs {needed} on the device, but the trainer keeps {self.residency} there")
        self.stashes[part].restore()
        yield
        self.place(part)

    def read(self, tensor: Tensor) -> Tensor:
        """Returns a tensor's values on the host, wherever they are now. It takes no device memory."""
        stash = next((stash for stash in self.stashes.values() if tensor in stash), None)
        return tensor.cpu() if stash is None else stash.read(tensor)

    def _stays_on_device(self, part: TrainerPart) -> bool:
        return self.residency in (part, "everything") and not self.only_while_used.get(part)


class _Stashed(NamedTuple):
    tensor: Tensor  # its storage is empty
    num_bytes: int
    buffers: list[Tensor]


class Stash:
    """Host copies of tensors. Only their storage is freed, so optimizers and wrappers keep their references.

    A device's tensors go to pinned buffers, which are kept for the next time: pinning is slower than the copy.
    """

    def __init__(self) -> None:
        self._stashed: dict[UntypedStorage, _Stashed] = {}
        self._spare: dict[int, list[Tensor]] = defaultdict(list)  # by size

    def put(self, tensors: Iterable[Tensor], keep_values: bool = True) -> None:
        for tensor in tensors:
            if num_bytes := tensor.untyped_storage().nbytes():
                sizes = _buffer_sizes(num_bytes if keep_values else 0)
                buffers = [self._buffer(size, pinned=not tensor.is_cpu) for size in sizes]
                for on_device, on_host in _pairs(tensor, buffers):
                    on_host.copy_(on_device)
                self._stashed[tensor.untyped_storage()] = _Stashed(tensor.detach(), num_bytes, buffers)
                tensor.untyped_storage().resize_(0)

    def restore(self) -> None:
        while self._stashed:
            _, (tensor, num_bytes, buffers) = self._stashed.popitem()
            tensor.untyped_storage().resize_(num_bytes)
            for on_device, on_host in _pairs(tensor, buffers):
                on_device.copy_(on_host)
            if not tensor.is_cpu:  # on a CPU, kept buffers would only double the memory
                for buffer in buffers:
                    self._spare[len(buffer)].append(buffer)

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._stashed

    def read(self, view: Tensor) -> Tensor:
        """Copies the values of any view of a stashed tensor. They may lie in several buffers."""
        last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        start, pieces = int(view.storage_offset()) * view.itemsize, []
        end = start + (last + 1) * view.itemsize
        for buffer in self._stashed[view.untyped_storage()].buffers:
            pieces.append(buffer[max(start, 0) : max(end, 0)])
            start, end = start - len(buffer), end - len(buffer)
        return torch.cat(pieces).view(view.dtype).as_strided(view.shape, view.stride())

    def _buffer(self, size: int, pinned: bool) -> Tensor:
        if spare := self._spare[size]:
            return spare.pop()
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)


def _buffer_sizes(num_bytes: int) -> Iterator[int]:
    """Splits a size into powers of two. torch rounds a pinned buffer up to one, which could waste half of it."""
    while num_bytes > 0:
        size = min(max(1 << (num_bytes.bit_length() - 1), _SMALLEST_BUFFER), _LARGEST_BUFFER)
        yield size
        num_bytes -= size


def _pairs(tensor: Tensor, buffers: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs each piece of the tensor's whole storage with its place on the host."""
    rest = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())
    for buffer in buffers:
        on_host = buffer.view(tensor.dtype)[: len(rest)]
        yield rest[: len(on_host)], on_host
        rest = rest[len(on_host) :]
