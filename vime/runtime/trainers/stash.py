"""Moves tensors' memory to the host and back, leaving the tensors themselves in place."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Stash:
    """Optimizers and wrappers keep their references, since only the storage behind them is emptied."""

    def __init__(self) -> None:
        self._held: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    def put(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if size := (storage := tensor.untyped_storage()).nbytes():
                copy = torch.UntypedStorage(size, device="cpu")
                copy.copy_(storage)
                storage.resize_(0)
                self._held.append((storage, copy))

    def restore(self) -> None:
        while self._held:
            storage, copy = self._held.pop()
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
