"""The layers of the families in which dense and sparse layers alternate, and latent attention on a pack."""

from copy import copy
from typing import Any, NamedTuple

from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor

from vime.spec.families.deepseek_v3 import LATENT_NORM_EPS


def mixed_layers(config: Any) -> Any:
    """Builds the decoder's layer spec. Without Transformer Engine, Bridge's own would lack packed attention."""
    block = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=True)
    for layer in block.layer_specs if config.multi_latent_attention else ():
        layer.submodules.self_attention.module = PackedLatentAttention
    return block


class _GivenAngles(NamedTuple):
    """Replaces latent attention's own RoPE module, which would number a pack's tokens from 0."""

    angles: Tensor
    scale: float

    def get_rotary_seq_len(self, *unused: Any) -> int:
        return len(self.angles)

    def __call__(self, *unused: Any, **options: Any) -> tuple[Tensor, float]:
        return self.angles, self.scale


class PackedLatentAttention(MLASelfAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        del self.rotary_pos_emb
        for name, layer in self.named_children():
            if name.endswith("_up_proj"):  # each begins with the norm of its latent vector
                layer.config = copy(layer.config)
                layer.config.layernorm_epsilon = LATENT_NORM_EPS
            elif name.endswith("_down_proj"):  # MindSpeed calls it split, so each copy would count in the gradient norm
                layer.weight.tensor_model_parallel = False

    def get_query_key_value_tensors(
        self, hidden: Tensor, keys: None, positions: None, carrier: Any, **options: Any
    ) -> Any:
        self.rotary_pos_emb = _GivenAngles(carrier.angles, carrier.rope_scale)
        return super().get_query_key_value_tensors(hidden)
