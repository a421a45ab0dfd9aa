"""The device calls that this machine cannot make, done on the CPU as torch-npu's documentation describes them."""

import functools
import importlib.abc
import importlib.machinery
import sys
from itertools import pairwise
from unittest import mock

import torch


def npu_fusion_attention(
    query, key, value, head_num, input_layout, *, atten_mask, scale, actual_seq_qlen, actual_seq_kvlen, sparse_mode
):  # fmt: skip
    assert (input_layout, head_num) == ("TND", query.size(1))
    assert query.is_contiguous() and key.is_contiguous() and value.is_contiguous()
    assert (actual_seq_qlen[-1], actual_seq_kvlen[-1]) == (len(query), len(key))
    assert len(actual_seq_qlen) <= 1024
    assert atten_mask.shape == (2048, 2048)
    key, value = (part.repeat_interleave(head_num // key.size(1), dim=1) for part in (key, value))
    outputs = []
    for (q0, q1), (k0, k1) in zip(pairwise([0, *actual_seq_qlen]), pairwise([0, *actual_seq_kvlen]), strict=True):
        first_row = {2: 0, 3: (k1 - k0) - (q1 - q0)}[sparse_mode]  # from the top left, or the bottom right
        scores = torch.einsum("qhd,khd->hqk", query[q0:q1], key[k0:k1]) * scale
        scores = scores.masked_fill(atten_mask[first_row : first_row + q1 - q0, : k1 - k0], -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), value[k0:k1]))
    return torch.cat(outputs), *[None] * 6


def make_npu_tensors_on_the_cpu():
    def on_cpu(factory):
        @functools.wraps(factory)
        def make(*args, **kwargs):
            return factory(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "npu" else {}))

        return make

    for name in ("empty", "ones", "tensor", "zeros"):
        setattr(torch, name, on_cpu(getattr(torch, name)))


class MockedPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Once first in `sys.meta_path`, every module at or under these names is a mock, but for `real`."""

    def __init__(self, *names, real=()):
        self.prefixes, self.real = tuple(f"{name}." for name in names), real

    def find_spec(self, name, path, target=None):
        if f"{name}.".startswith(self.prefixes) and name not in self.real:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        module = type(sys)(spec.name)

        def attribute(name):
            # MindSpeed asks every loaded module for the names that it patches.
            if name.startswith("__") or sys._getframe(1).f_code.co_name == "apply_patch":
                raise AttributeError(name)
            return vars(module).setdefault(name, mock.MagicMock(name=f"{spec.name}.{name}"))

        module.__getattr__, module.__file__ = attribute, __file__
        return module

    def exec_module(self, module):
        pass
