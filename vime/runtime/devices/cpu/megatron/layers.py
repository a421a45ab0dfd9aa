"""Transformer Engine's layers in plain torch. Bridge infers a layer's sharding from its class's name."""

from typing import Any, ClassVar

import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.utils import make_tp_sharded_tensor_for_checkpoint
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm

from vime.runtime.devices.cpu.attention import packed_attention
from vime.runtime.devices.megatron_attention import PackedAttention


def _whole_weight(config: Any, *shape: int) -> nn.Parameter:
    weight = nn.Parameter(torch.ones(shape, dtype=config.params_dtype))
    # Each tensor rank then sees other tokens, and Megatron must sum their gradients.
    vars(weight)["sequence_parallel"] = config.sequence_parallel
    return weight


class TENorm(nn.Module):
    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = _whole_weight(config, hidden_size), eps

    def forward(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.weight.shape, self.weight, self.eps)


class TELayerNormColumnParallelLinear(ColumnParallelLinear):
    def __init__(self, input_size: int, output_size: int, *, config: Any, **options: Any) -> None:
        super().__init__(input_size, output_size, config=config, **options)
        self.layer_norm_weight = _whole_weight(config, input_size)

    def forward(self, hidden: Tensor) -> Any:
        weight = self.layer_norm_weight
        return super().forward(rms_norm(hidden, weight.shape, weight, self.config.layernorm_epsilon))


class TELinear(nn.Module):
    """A matrix that every tensor rank has whole, as latent attention's down projections are."""

    parallel_mode = "duplicated"

    def __init__(self, input_size: int, output_size: int, *, config: Any, **options: Any) -> None:
        super().__init__()
        self.weight = _whole_weight(config, output_size, input_size)

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        return linear(hidden, self.weight), None


class TEDotProductAttention(PackedAttention):
    kernel = packed_attention


class _GroupedLinear(nn.Module):
    """A matrix for each of this rank's experts. The token dispatcher does all the communication."""

    sharded_dim: ClassVar[int]

    def __init__(
        self, num_experts: int, num_inputs: int, num_outputs: int, config: Any, pg_collection: Any, **_: Any
    ) -> None:
        super().__init__()
        self.groups = pg_collection
        shape = [num_outputs, num_inputs]
        shape[self.sharded_dim] //= pg_collection.expt_tp.size()
        for expert in range(num_experts):
            weight = nn.Parameter(torch.zeros(shape, dtype=config.params_dtype))
            vars(weight)["allreduce"] = config.expert_model_parallel_size == 1  # as Megatron's own sets it
            self.register_parameter(f"weight{expert}", weight)

    def forward(self, hidden: Tensor, num_tokens: list[int]) -> tuple[Tensor, None]:
        pairs = zip(hidden.split(num_tokens), self.parameters(), strict=True)
        return torch.cat([linear(tokens, weight) for tokens, weight in pairs]), None

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> dict[str, Any]:
        groups, weights = self.groups, list(self.parameters())
        shards = {}
        for local, weight in enumerate(weights):
            expert = groups.ep.rank() * len(weights) + local
            if metadata.get("singleton_local_shards"):
                key, offsets = f"{expert}.{prefix}weight", sharded_offsets
            else:
                expert_axis = (len(sharded_offsets), expert, groups.ep.size() * len(weights))
                key, offsets = f"{prefix}weight", (*sharded_offsets, expert_axis)
            shards[f"{prefix}weight{local}"] = make_tp_sharded_tensor_for_checkpoint(
                weight,
                key,
                self.sharded_dim,
                None,
                offsets,
                tp_group=groups.expt_tp,
                dp_cp_group=groups.expt_dp,
            )
        return shards


class TEColumnParallelGroupedLinear(_GroupedLinear):
    sharded_dim = 0


class TERowParallelGroupedLinear(_GroupedLinear):
    sharded_dim = 1


class CpuLayers(LocalSpecProvider):
    """Fills in Megatron's Transformer Engine layer spec."""

    def fuse_layernorm_and_linear(self) -> bool:
        return True

    def column_parallel_layer_norm_linear(self) -> type:
        return TELayerNormColumnParallelLinear

    def linear(self) -> type:
        return TELinear

    def layer_norm(self, rms_norm: bool = False, for_qk: bool = False) -> type:
        return TENorm

    def core_attention(self) -> type:
        return TEDotProductAttention

    def grouped_mlp_modules(self, grouped: bool, legacy: bool) -> Any:
        if not grouped:
            return super().grouped_mlp_modules(grouped, legacy)
        parts = MLPSubmodules(linear_fc1=TEColumnParallelGroupedLinear, linear_fc2=TERowParallelGroupedLinear)
        return TEGroupedMLP, parts
