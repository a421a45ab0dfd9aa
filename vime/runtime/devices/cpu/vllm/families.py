"""What some model families need of vLLM on a CPU, applied with the other patches."""

import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

from torch import Tensor
from transformers.utils.import_utils import is_torchvision_available
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

from vime.runtime.devices.cpu.vllm.linear_attention import compute_linear_attention_in_torch


def prepare_families() -> None:
    os.environ["VLLM_MLA_DISABLE"] = "1"  # a CPU has no kernel for latent attention, so its heads are expanded
    rotate_parts_of_heads_in_torch()
    compute_linear_attention_in_torch()
    if not is_torchvision_available():  # cached, so transformers still leaves its image processors alone
        sys.meta_path.append(_NoTorchvision())


def rotate_parts_of_heads_in_torch() -> None:
    """Computes latent attention's RoPE in torch. The CPU's kernel silently mixes up heads that are not contiguous."""
    kernel = RotaryEmbedding.forward_cpu

    def forward(rope: Any, positions: Tensor, query: Tensor, *rest: Any) -> Any:
        return (RotaryEmbedding.forward_native if query.ndim == 3 else kernel)(rope, positions, query, *rest)

    RotaryEmbedding.forward_cpu = forward


class _NoTorchvision:
    """Lets vLLM import Qwen3.5, which names torchvision even for text alone. PyPI's needs a CUDA build of torch."""

    def find_spec(self, name: str, *unused: Any) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if name.partition(".")[0] == "torchvision" else None

    def create_module(self, spec: ModuleSpec) -> Any:
        return MagicMock(name=spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """It has no code."""
