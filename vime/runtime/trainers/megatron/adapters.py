"""LoRA on Megatron's layers. An adapter belongs to a Hugging Face matrix, though Megatron fuses and splits those.

Every tensor rank holds its stage's adapters whole, and merges its own part of their product.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor, nn

from vime.runtime.models.adapter import factor_names, merged
from vime.runtime.trainers.checkpoint.planners import Block
from vime.runtime.trainers.lora import Adapter, Merging, initial_a
from vime.runtime.trainers.megatron.checkpoint import ParameterSlice
from vime.runtime.trainers.megatron.hugging_face import HuggingFaceWeights
from vime.spec.families.adapters import adapted_layers
from vime.spec.models.training import Lora


class FusedAdapter(nn.Module):
    """The adapters of one of Megatron's layers. `shapes` has each matrix that the layer fuses, by its module."""

    def __init__(self, shapes: dict[str, list[int]], adapted: set[str], lora: Lora, rows: Tensor) -> None:
        super().__init__()
        self.shapes, self.scale, self.rows = shapes, lora.scale, rows
        self.modules_adapted = [name for name in shapes if name in adapted]
        self.parts = nn.ModuleList(Adapter(tuple(shapes[name]), lora.rank) for name in self.modules_adapted)

    def factors(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the A and B matrices, under peft's names."""
        for module, part in zip(self.modules_adapted, self.parts, strict=True):
            yield from zip(factor_names(module), part.parameters(), strict=True)

    def forward(self, weight: Tensor) -> Tensor:
        """Merges the adapters into this rank's shard of the layer's weight."""
        parts: dict[str, Any] = dict(zip(self.modules_adapted, self.parts, strict=True))
        a = torch.cat([part.a for part in parts.values()])
        blocks = (parts[name].b if name in parts else a.new_zeros(size, 0) for name, (size, _) in self.shapes.items())
        b = torch.block_diag(*blocks)[self.rows]
        own_a = a if a.size(1) == weight.size(1) else a.split(weight.size(1), dim=1)[_tensor_rank()]
        return merged(weight, own_a, b, self.scale)


def add_adapters(model: Any, original: HuggingFaceWeights, lora: Lora, seed: int) -> Merging:
    """Freezes a loaded model, and gives its layers their adapters."""
    merging, adapted = Merging(), {matrix.name for matrix in adapted_layers(original.shape, lora)}
    model.requires_grad_(False)
    for task in original.tasks(model):
        source, weight = task.mapping.hf_param, task.param_weight
        names = [source] if isinstance(source, str) else source.values()
        shapes = {name.removesuffix(".weight"): original.shapes[name] for name in names}
        if weight is None or adapted.isdisjoint(shapes):
            continue
        rows = _own_rows([size for size, _ in shapes.values()], len(weight), original.shape.num_key_value_heads)
        adapter = FusedAdapter(shapes, adapted, lora, rows.to(weight.device)).to(weight.device, weight.dtype)
        for name, factor in adapter.factors():
            factor.register_hook(_sum_over_tensor_ranks)
            if ".lora_A." in name:
                factor.data.copy_(initial_a(name, tuple(factor.shape), seed))
        task.megatron_module.adapter = adapter
        merging.attach(task.megatron_module, partial(adapter, weight))
    return merging


def _sum_over_tensor_ranks(gradient: Tensor) -> Tensor:
    """All-reduces an adapter's gradient. Megatron's own sum silently skips it, since it is not contiguous."""
    total = gradient.clone(memory_format=torch.contiguous_format)
    if (group := parallel_state.get_tensor_model_parallel_group()).size() > 1:
        dist.all_reduce(total, group=group)
    return total


def _own_rows(sizes: list[int], num_own_rows: int, num_key_heads: int) -> Tensor:
    """The indices of this rank's rows of a fused layer, in the concatenation of its Hugging Face matrices."""
    num_ranks = sum(sizes) // num_own_rows  # 1 if the layer is not split by its outputs
    # q, k and v alternate by key-value head. gate and up alternate by rank.
    num_groups = num_key_heads if len(sizes) == 3 else num_ranks
    order = torch.cat([rows.view(num_groups, -1) for rows in torch.arange(sum(sizes)).split(sizes)], dim=1)
    return order.view(num_ranks, -1)[_tensor_rank() % num_ranks]


def _tensor_rank() -> int:
    return int(parallel_state.get_tensor_model_parallel_rank())


def _factors(model: Any) -> dict[str, Tensor]:
    return dict(item for layer in model.modules() if isinstance(layer, FusedAdapter) for item in layer.factors())


def adapter_slices(model: Any) -> list[ParameterSlice]:
    """What a checkpoint holds of the model: this stage's adapters."""
    is_first_copy = _tensor_rank() == 0
    is_written = is_first_copy and parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0
    return [
        ParameterSlice(factor, Block(name, tuple(factor.shape), (0, 0), factor.detach(), is_written), is_first_copy)
        for name, factor in _factors(model).items()
    ]


def gather_adapters(model: Any) -> dict[str, Tensor]:
    """Gathers the adapters of all pipeline stages, on the host."""
    stages = parallel_state.get_pipeline_model_parallel_group()
    gathered: list[Any] = [None] * stages.size()
    own = {name: factor.detach().to("cpu", copy=True) for name, factor in _factors(model).items()}
    dist.all_gather_object(gathered, own, stages)
    return {name: factor for stage in gathered for name, factor in stage.items()}
