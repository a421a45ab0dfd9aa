"""Lists a model's tensors with their shapes, under the names that transformers gives its language model."""

from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import NamedTuple

from vime.spec.families import Family
from vime.spec.models.architecture import Architecture

EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
ROUTER_BIAS = "mlp.gate.e_score_correction_bias"  # it is not trained, and stays in float32


class Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    is_split: bool = False  # by tensor parallelism

    @property
    def size(self) -> int:
        return prod(self.shape)


def all_weights(shape: Architecture) -> Iterator[Weight]:
    """Everything that a weight sync carries. Each expert has its own tensors, and a tied output matrix is left out."""
    yield Weight(EMBEDDING, (shape.vocab_size, shape.hidden_size), True)
    for layer in range(shape.num_hidden_layers):
        weights = layer_weights(shape, layer)
        for expert in range(shape.num_experts if shape.is_sparse(layer) else 0):
            weights += _mlp(f"mlp.experts.{expert}", shape, shape.expert_size)
        yield from (weight._replace(name=f"model.layers.{layer}.{weight.name}") for weight in weights)
    yield Weight("model.norm.weight", (shape.hidden_size,))
    if not shape.tie_word_embeddings:
        yield Weight(OUTPUT, (shape.vocab_size, shape.hidden_size), True)


def layer_weights(shape: Architecture, layer: int, least_key_heads: int = 1) -> list[Weight]:
    """A layer's tensors without its routed experts. vLLM repeats key-value heads that are too few for its ranks."""
    if shape.is_linear(layer):
        attention = _linear_attention(shape)
    elif shape.family.attention == "latent":
        attention = _latent_attention(shape)
    else:
        attention = _attention(shape, max(shape.num_key_value_heads, least_key_heads))
    mlp = _beside_experts(shape) if shape.is_sparse(layer) else _mlp("mlp", shape, shape.intermediate_size)
    norms = [Weight(f"{name}_layernorm.weight", (shape.hidden_size,)) for name in ("input", "post_attention")]
    return [*attention, *mlp, *norms]


def stored_name(family: Family, name: str) -> str:
    """A tensor's or a module's name in a checkpoint of the whole model, and so in a weight sync."""
    return name.replace("model.", "model.language_model.", 1) if family.has_vision_tower else name


def _linear(name: str, outputs: int, inputs: int, has_bias: bool = False, is_split: bool = True) -> list[Weight]:
    is_bias_split = is_split and not name.endswith(("o_proj", "down_proj"))  # those are split by their inputs
    bias = [Weight(f"{name}.bias", (outputs,), is_bias_split)] * has_bias
    return [Weight(f"{name}.weight", (outputs, inputs), is_split), *bias]


def _attention(shape: Architecture, num_key_heads: int) -> list[Weight]:
    family, hidden = shape.family, shape.hidden_size
    queries, keys = shape.num_attention_heads * shape.head_dim, num_key_heads * shape.head_dim
    has_bias = shape.attention_bias and "attention_bias" in family.own_keys
    outputs = {"q": queries * (2 if family.attention == "gated" else 1), "k": keys, "v": keys}
    weights = []
    for letter, size in outputs.items():
        weights += _linear(f"self_attn.{letter}_proj", size, hidden, has_bias or family.has_qkv_bias)
    weights += _linear("self_attn.o_proj", hidden, queries, has_bias and family.has_output_bias)
    return (
        weights + [Weight(f"self_attn.{letter}_norm.weight", (shape.head_dim,)) for letter in "qk"] * shape.has_qk_norm
    )


def _latent_attention(shape: Architecture) -> list[Weight]:
    hidden, heads, has_bias = shape.hidden_size, shape.num_attention_heads, shape.attention_bias
    queries, latent = _linear("self_attn.q_proj", heads * shape.key_size, hidden), shape.kv_lora_rank or 0
    if rank := shape.q_lora_rank:
        queries = [
            *_linear("self_attn.q_a_proj", rank, hidden, has_bias, is_split=False),
            Weight("self_attn.q_a_layernorm.weight", (rank,)),
            *_linear("self_attn.q_b_proj", heads * shape.key_size, rank),
        ]
    return [
        *queries,
        *_linear("self_attn.kv_a_proj_with_mqa", latent + shape.rope_size, hidden, has_bias, is_split=False),
        Weight("self_attn.kv_a_layernorm.weight", (latent,)),
        *_linear("self_attn.kv_b_proj", heads * (shape.key_size - shape.rope_size + shape.value_size), latent),
        *_linear("self_attn.o_proj", hidden, heads * shape.value_size, has_bias),
    ]


def _linear_attention(shape: Architecture) -> list[Weight]:
    linear = shape.linear_attention
    keys, values = linear.num_key_heads * linear.key_size, linear.num_value_heads * linear.value_size
    sizes = {"q": keys, "k": keys, "v": values, "z": values, "b": linear.num_value_heads, "a": linear.num_value_heads}
    weights = []
    for parts in shape.family.linear_inputs:
        weights += _linear(f"linear_attn.in_proj_{parts}", sum(sizes[part] for part in parts), shape.hidden_size)
    return [
        *weights,
        Weight("linear_attn.conv1d.weight", (linear.num_channels, 1, linear.kernel_size), True),
        *(Weight(f"linear_attn.{name}", (linear.num_value_heads,), True) for name in ("dt_bias", "A_log")),
        Weight("linear_attn.norm.weight", (linear.value_size,)),
        *_linear("linear_attn.out_proj", shape.hidden_size, values),
    ]


def _mlp(prefix: str, shape: Architecture, width: int) -> list[Weight]:
    has_bias = shape.mlp_bias and "mlp_bias" in shape.family.own_keys
    return [
        *_linear(f"{prefix}.gate_proj", width, shape.hidden_size, has_bias),
        *_linear(f"{prefix}.up_proj", width, shape.hidden_size, has_bias),
        *_linear(f"{prefix}.down_proj", shape.hidden_size, width, has_bias),
    ]


def _beside_experts(shape: Architecture) -> list[Weight]:
    """The router, and the shared experts, through which every token goes."""
    router = Weight("mlp.gate.weight", (shape.num_experts, shape.hidden_size))
    if shape.family.router == "sigmoid":
        bias = Weight(ROUTER_BIAS, (shape.num_experts,))
        return [router, bias, *_mlp("mlp.shared_experts", shape, shape.shared_expert_size)]
    if shape.shared_expert_size:
        gate = Weight("mlp.shared_expert_gate.weight", (1, shape.hidden_size))
        return [router, *_mlp("mlp.shared_expert", shape, shape.shared_expert_size), gate]
    return [router]


@lru_cache(1024)
def cache_bytes(shape: Architecture, num_tokens: int, tensor: int, item_size: int) -> int:
    """What an engine's device keeps for one sequence: keys and values, or their latent vector, and recurrent states."""
    num_linear = sum(map(shape.is_linear, range(shape.num_hidden_layers)))
    per_token = 2 * max(shape.num_key_value_heads // tensor, 1) * shape.head_dim
    if shape.family.attention == "latent":  # every rank keeps all of it
        per_token = (shape.kv_lora_rank or 0) + shape.rope_size
    linear = shape.linear_attention
    state = 4 * linear.num_value_heads * linear.key_size * linear.value_size  # in float32
    state += item_size * linear.num_channels * (linear.kernel_size - 1)
    return (shape.num_hidden_layers - num_linear) * per_token * num_tokens * item_size + num_linear * state // tensor
