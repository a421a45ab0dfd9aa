"""Reads a checkpoint's weights under their Hugging Face names, in one process and one tensor at a time.

A checkpoint stores blocks of whole tensors by their offsets, so the layout that saved it does not matter.
"""

from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystemReader

from vime.runtime.models.checkpoint import TensorStream, checkpoint_views, dtype_of
from vime.runtime.system.errors import JobError
from vime.spec.families.tensors import ROUTER_BIAS

_OPTIMIZER, _LAYERS, _EXPERTS = "optimizer.", "decoder.layers.", "mlp.experts.experts."
_WHOLE_MODEL = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "decoder.final_layernorm.weight": "model.norm.weight",
    "output_layer.weight": "lm_head.weight",
}
# Megatron's names within a layer, for the tensors that it keeps as Hugging Face does.
_IN_A_LAYER = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.router.expert_bias": ROUTER_BIAS,
    # Latent attention.
    "input_layernorm.weight": "input_layernorm.weight",
    "self_attention.linear_q_proj.weight": "self_attn.q_proj.weight",
    "self_attention.linear_q_down_proj.weight": "self_attn.q_a_proj.weight",
    "self_attention.linear_q_up_proj.layer_norm_weight": "self_attn.q_a_layernorm.weight",
    "self_attention.linear_q_up_proj.weight": "self_attn.q_b_proj.weight",
    "self_attention.linear_kv_down_proj.weight": "self_attn.kv_a_proj_with_mqa.weight",
    "self_attention.linear_kv_up_proj.layer_norm_weight": "self_attn.kv_a_layernorm.weight",
    "self_attention.linear_kv_up_proj.weight": "self_attn.kv_b_proj.weight",
}


class _Reader:
    def __init__(self, folder: Path) -> None:
        self.folder, self._files = folder, FileSystemReader(folder)
        metadata: Any = self._files.read_metadata()
        self.shapes = {key: tuple(entry.size) for key, entry in metadata.state_dict_metadata.items()}
        self._blocks: dict[str, list[Any]] = defaultdict(list)
        for index, place in metadata.storage_data.items():
            self._blocks[index.fqn].append((tuple(index.offset), place))

    def read(self, key: str, *stacked: int) -> Tensor:
        """Reads a tensor, or the part at the first indexes of one in which layers and experts are stacked."""
        depth, whole = len(stacked), None
        for offset, place in self._blocks[key]:
            if offset[:depth] == stacked:
                block = self._load(place)[(0,) * depth]
                if block.shape == self.shapes[key][depth:]:
                    return block
                whole = block.new_empty(self.shapes[key][depth:]) if whole is None else whole
                spans = zip(offset[depth:], block.shape, strict=True)
                whole[tuple(slice(start, start + length) for start, length in spans)] = block
        assert whole is not None  # a save checks that its blocks cover each tensor
        return whole

    def _load(self, place: Any) -> Tensor:
        with open(self.folder / place.relative_path, "rb") as file:
            tensor: Tensor = torch.load(self._files._slice_file(file, place), map_location="cpu", weights_only=True)
        return tensor


def fsdp_weights(folder: Path, dtype: torch.dtype) -> TensorStream:
    reader = _Reader(folder)
    for key in (key for key in reader.shapes if key.endswith(".weight")):  # the others are the optimizer's
        name, tensor = key.removesuffix(".weight"), reader.read(key)
        yield from checkpoint_views(name, in_dtype(name, tensor, dtype))


def in_dtype(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor as a trainer of this dtype exports it."""
    return tensor.to(dtype_of(name, dtype))


def megatron_adapters(folder: Path) -> TensorStream:
    reader = _Reader(folder)
    return ((key, reader.read(key)) for key in reader.shapes if not key.startswith(_OPTIMIZER))


def megatron_weights(folder: Path, config: Any) -> TensorStream:
    reader = _Reader(folder)
    keys = sorted(key for key in reader.shapes if not key.startswith(_OPTIMIZER))
    for key in (key for key in keys if not key.startswith(_LAYERS)):
        yield _known(_WHOLE_MODEL, key), reader.read(key)
    for layer, key in product(range(config.num_hidden_layers), (key for key in keys if key.startswith(_LAYERS))):
        # Layers that are all alike are stacked in one tensor. Otherwise each has its number in its names.
        number, _, rest = (name := key.removeprefix(_LAYERS)).partition(".")
        if not number.isdecimal():
            yield from _in_a_layer(reader, key, (layer,), f"model.layers.{layer}.", name, config)
        elif int(number) == layer:
            yield from _in_a_layer(reader, key, (), f"model.layers.{layer}.", rest, config)


def _in_a_layer(reader: _Reader, key: str, place: tuple[int, ...], prefix: str, name: str, config: Any) -> TensorStream:
    if name.startswith(_EXPERTS):
        for expert in range(reader.shapes[key][len(place)]):
            yield from _mlp(f"{prefix}mlp.experts.{expert}.", name, reader.read(key, *place, expert))
    elif name.endswith(("linear_fc1.weight", "linear_fc2.weight")):
        yield from _mlp(prefix + name.partition("linear_fc")[0], name, reader.read(key, *place))
    elif name in ("self_attention.linear_qkv.weight", "self_attention.linear_qkv.bias"):
        yield from _qkv(f"{prefix}self_attn.", name.rpartition(".")[2], reader.read(key, *place), config)
    else:
        yield prefix + _known(_IN_A_LAYER, name), reader.read(key, *place)


def _mlp(prefix: str, name: str, tensor: Tensor) -> TensorStream:
    """Splits an MLP's matrix into Hugging Face's. linear_fc1 has the gate's rows, and then the up projection's."""
    parts = ["gate_proj", "up_proj"] if name.endswith("linear_fc1.weight") else ["down_proj"]
    return zip((f"{prefix}{part}.weight" for part in parts), tensor.chunk(len(parts)), strict=True)


def _qkv(prefix: str, kind: str, tensor: Tensor, config: Any) -> TensorStream:
    """Splits Megatron's fused QKV. For each key-value head, it has the rows of its queries, its key and its value."""
    num_groups = config.num_key_value_heads
    heads = [config.num_attention_heads // num_groups, 1, 1]
    parts = tensor.unflatten(0, (num_groups, sum(heads), -1)).split(heads, dim=1)
    return ((f"{prefix}{letter}_proj.{kind}", part.flatten(0, 2)) for letter, part in zip("qkv", parts, strict=True))


def _known(names: dict[str, str], key: str) -> str:
    if key not in names:
        raise JobError(f"the checkpoint has the tensor {key}, which has no place in a Hugging Face model")
    return names[key]
