"""A GPU as a trainer's Device. Attention is fused, as on an NPU. Megatron has the CPU's plain layers."""

from collections.abc import Sequence
from functools import partialmethod
from itertools import accumulate
from unittest import mock

import torch
from torch import Tensor, nn
from torch.optim import AdamW

from vime.runtime.devices.base import MegatronAdapter
from vime.runtime.devices.cpu import attention
from vime.runtime.devices.cpu.megatron import CpuAdapter, imports


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, query_lengths: Sequence[int], key_lengths: Sequence[int], scale: float
) -> Tensor:
    with query.device:
        if query.dtype == torch.float32:  # FlashAttention has no float32
            return attention.packed_attention(query, key, value, query_lengths, key_lengths, scale)
        starts = (torch.tensor([0, *accumulate(each)], dtype=torch.int32) for each in (query_lengths, key_lengths))
        longest = max(query_lengths), max(key_lengths)
        options = {"dropout_p": 0.0, "is_causal": True, "return_debug_mask": False, "scale": scale}
        output: Tensor = torch.ops.aten._flash_attention_forward(query, key, value, *starts, *longest, **options)[0]
        return output


class Gpu:
    torch_device = torch.device("cuda", 0)
    attention = staticmethod(packed_attention)
    release_memory = staticmethod(torch.cuda.empty_cache)

    def fuse_layers(self, model: nn.Module) -> None:
        """transformers' own layers stay."""

    def prepare_megatron(self) -> MegatronAdapter:
        imports.import_megatron()
        from vime.runtime.devices.cpu.megatron import core_patches, layers

        core_patches.replace_transformer_engine()
        layers.TEDotProductAttention.kernel = packed_attention
        # MindSpeed's AdamW is fused too. torch's default would add a copy of the second moments.
        mock.patch.object(AdamW, "__init__", partialmethod(AdamW.__init__, fused=True)).start()
        return CpuAdapter()
