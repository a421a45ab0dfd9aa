"""Measures the memory of tensors that have none."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """Adds up the storages that operators make within the block, for as long as each lives."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for storage in _storages(result) - _storages((args, kwargs)):
            self.now += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, num_bytes):
        self.now -= num_bytes


def _storages(values):
    return {each.untyped_storage() for each in tree_leaves(values) if isinstance(each, torch.Tensor)}
