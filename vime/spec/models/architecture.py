"""The `model.architecture` section: a model's shape and settings, under their names in config.json."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, Self

from pydantic import ConfigDict, Field, model_validator

from vime.spec.families import (
    EXPERT_KEYS,
    FAMILIES,
    NUM_EXPERTS_ALIASES,
    WEIGHT_KEYS,
    Family,
    family_of,
    language_config,
)
from vime.spec.families.overrides import rope_of
from vime.spec.findings import nearest
from vime.spec.models.base import Section, derived, faulty, key, required
from vime.spec.models.values import Arguments, Count, NonEmptyText

_SHAPE_KEYS = (*WEIGHT_KEYS, "num_experts_per_tok")
# These are kept for every model. The other keys in `Family.own_keys` are kept only for the families that read them.
_COMMON_KEYS = {"attention_bias", "mlp_bias", "use_sliding_window", *EXPERT_KEYS}
_OWN_KEYS = {name for family in FAMILIES.values() for name in family.own_keys} - _COMMON_KEYS


class LinearAttention(NamedTuple):
    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    kernel_size: int

    @property
    def num_channels(self) -> int:
        """The width of its convolution, over queries, keys and values."""
        return 2 * self.num_key_heads * self.key_size + self.num_value_heads * self.value_size


class Architecture(Section):
    model_config = ConfigDict(extra="ignore", protected_namespaces=())

    model_type: NonEmptyText = required(f"The family. Shapes are checked for {', '.join(FAMILIES)}.")
    num_hidden_layers: int = required("Transformer layers.", ge=1, le=1024)
    hidden_size: Count = required("The width of the residual stream.")
    intermediate_size: Count = required("The width of a dense feed-forward block.")
    num_attention_heads: Count = required("Query heads.")
    num_key_value_heads: Count = derived("Key and value heads. Default: num_attention_heads.")
    head_dim: Count = derived("A head's width. Default: the family's, or else hidden_size over the heads.")
    vocab_size: Count = required("Rows of the embedding.")
    tie_word_embeddings: bool = key(False, "Whether the output layer shares the embedding's weights.")
    attention_bias: bool = key(False, "Whether attention's projections have a bias.")
    mlp_bias: bool = key(False, "Whether the feed-forward projections have a bias.")
    num_experts: int = key(0, "Experts in a sparse layer; 0 for a dense model.", ge=0, le=10**6)
    num_experts_per_tok: Count | None = key(None, "Experts that each token is routed to.")
    moe_intermediate_size: Count | None = key(None, "An expert's width. Default: intermediate_size.")
    decoder_sparse_step: Count = key(1, "One layer in this many has experts.")
    mlp_only_layers: tuple[Annotated[int, Field(ge=0)], ...] = key((), "Layers that never have experts.")
    max_position_embeddings: Count | None = key(None, "The longest sequence. Default: not checked.")
    rope_scaling: Arguments | None = key(None, "RoPE scaling for longer sequences.")
    partial_rotary_factor: float | None = key(None, "The share of each head that RoPE rotates. Default: 1.")
    hidden_act: str | None = key(None, "The feed-forward block's activation. Default: silu.")
    use_sliding_window: bool | None = key(None, "For Qwen, whether sliding_window applies. Default: false.")
    sliding_window: int | None = key(None, "How many tokens attention looks back. Default: all.")
    attention_dropout: float | None = key(None, "Dropout on the attention weights. Default: 0.")
    norm_topk_prob: bool | None = key(None, "Whether the chosen experts' weights add up to 1. Default: false.")
    quantization_config: Arguments | None = key(None, "How the weights are quantized. Default: they are not.")
    use_qk_norm: bool | None = key(None, "For GLM, whether queries and keys are normalized. Default: false.")
    first_k_dense_replace: int | None = key(None, "For DeepSeek and GLM, the dense layers before the experts.", ge=0)
    n_shared_experts: Count | None = key(None, "For DeepSeek and GLM, the number of shared experts.")
    n_group: Count | None = key(None, "For DeepSeek and GLM, the number of groups of experts.")
    topk_group: Count | None = key(None, "For DeepSeek and GLM, the groups that each token is routed to.")
    scoring_func: str | None = key(None, "For DeepSeek and GLM, the router's function. Default: sigmoid.")
    topk_method: str | None = key(None, "For DeepSeek and GLM, how experts are chosen. Default: noaux_tc.")
    q_lora_rank: Count | None = key(None, "Latent attention: the width of the queries' latent vector. Default: none.")
    kv_lora_rank: Count | None = key(None, "Latent attention: the width of the keys' and values' latent vector.")
    qk_nope_head_dim: Count | None = key(None, "Latent attention: the part of a key's width without RoPE.")
    qk_rope_head_dim: Count | None = key(None, "Latent attention: the part with RoPE.")
    v_head_dim: Count | None = key(None, "Latent attention: a value's width.")
    rope_interleave: bool | None = key(
        None, "Latent attention: whether RoPE's dimensions are interleaved. Default: true."
    )
    shared_expert_intermediate_size: Count | None = key(None, "For Qwen3-Next and Qwen3.5, the shared expert's width.")
    full_attention_interval: Count | None = key(None, "Linear attention: one layer in this many has full attention.")
    layer_types: tuple[str, ...] | None = key(None, "Linear attention: each layer's kind, in place of that interval.")
    linear_num_key_heads: Count | None = key(None, "Linear attention: key heads.")
    linear_num_value_heads: Count | None = key(None, "Linear attention: value heads.")
    linear_key_head_dim: Count | None = key(None, "Linear attention: a key's width.")
    linear_value_head_dim: Count | None = key(None, "Linear attention: a value's width.")
    linear_conv_kernel_dim: Count | None = key(None, "Linear attention: the kernel size of its convolution.")

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, config: Any) -> Any:
        """Normalizes the keys that versions of transformers spell differently or leave out."""
        if not isinstance(config, dict):
            return config
        config, family = language_config(config), family_of(config)
        if config.get("use_sliding_window") and config.get("sliding_window", True) is None:
            config = config | {"use_sliding_window": False}  # the null would otherwise read as Qwen's default
        aliases = dict.fromkeys(NUM_EXPERTS_ALIASES, "num_experts")
        config = {aliases.get(name, name): value for name, value in config.items() if value is not None}
        unread = _OWN_KEYS.difference(family.own_keys if family else ())
        config = {name: value for name, value in config.items() if name not in unread}
        absent = [name for name in cls.model_fields if name not in config and name not in unread]
        for name in [name for name in config if name not in cls.model_fields][:200]:
            if close := nearest(name, absent, 0.9):
                raise faulty(f"has the unknown key {name}", f"did you mean {close}?")
        rope = rope_of(config)
        defaults = dict(family.defaults if family else {})
        if "partial_rotary_factor" in rope:
            defaults["partial_rotary_factor"] = rope["partial_rotary_factor"]
        if "moe_intermediate_size" in defaults:  # a model without dense layers leaves it out
            defaults["intermediate_size"] = (defaults | config)["moe_intermediate_size"]
        if family and family.attention == "latent":  # as transformers sets it
            config["head_dim"] = (defaults | config)["qk_rope_head_dim"]
        if rope["rope_type"] != "default":
            defaults["rope_scaling"] = config.get("rope_parameters")
        try:
            heads, hidden = int(config["num_attention_heads"]), int(config["hidden_size"])
        except (KeyError, TypeError, ValueError, OverflowError):
            return config  # the fields say what is wrong
        if 0 < heads <= hidden <= 10**9:
            defaults = {"num_key_value_heads": heads, "head_dim": hidden // heads} | defaults
        elif 0 < hidden < heads:
            raise faulty(f"has {heads} heads in a hidden_size of {hidden}", "copy both from config.json")
        return defaults | config

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Builds it from a whole config.json. Raises pydantic's ValidationError if required keys are missing."""
        names = {*cls.model_fields, *NUM_EXPERTS_ALIASES, "rope_parameters"}
        return cls.model_validate({name: value for name, value in language_config(config).items() if name in names})

    def __hash__(self) -> int:
        """Lets functions of a shape be cached. Some keys are maps, which have no hash."""
        return hash((self.model_type, self.num_hidden_layers, self.hidden_size))

    def differences(self, other: "Architecture") -> dict[str, tuple[Any, Any]]:
        """Returns both values of each shape key that differs. Other keys are left out, since fine-tunes change them."""
        return {
            name: (value, getattr(other, name))
            for name, value in self
            if name in _SHAPE_KEYS and value is not None and value != getattr(other, name)
        }

    @property
    def config(self) -> dict[str, Any]:
        """The keys of config.json that are set here."""
        return {name: value for name, value in self if value is not None}

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def expert_size(self) -> int:
        return self.moe_intermediate_size or self.intermediate_size

    @property
    def shared_expert_size(self) -> int:
        """The width of all shared experts together, or 0."""
        return self.shared_expert_intermediate_size or (self.n_shared_experts or 0) * self.expert_size

    @property
    def key_size(self) -> int:
        """The width of a head's query and key."""
        return self.head_dim + (self.qk_nope_head_dim or 0)

    @property
    def value_size(self) -> int:
        return self.v_head_dim or self.head_dim

    @property
    def rope_size(self) -> int:
        """How much of a key RoPE rotates."""
        return int(self.head_dim * (self.partial_rotary_factor or 1))

    @property
    def has_qk_norm(self) -> bool:
        return self.family.has_qk_norm or bool(self.use_qk_norm)

    @property
    def linear_attention(self) -> LinearAttention:
        """Its sizes, which are 0 for a family without it."""
        heads = self.linear_num_key_heads, self.linear_num_value_heads
        sizes = self.linear_key_head_dim, self.linear_value_head_dim, self.linear_conv_kernel_dim
        return LinearAttention(*(size or 0 for size in (*heads, *sizes)))

    def is_linear(self, layer: int) -> bool:
        """Whether this layer has linear attention."""
        if self.layer_types and layer < len(self.layer_types):
            return self.layer_types[layer] == "linear_attention"
        return (layer + 1) % (self.full_attention_interval or 1) != 0

    def is_sparse(self, layer: int) -> bool:
        """Whether this layer has experts."""
        is_dense = layer < (self.first_k_dense_replace or 0) or layer in self.mlp_only_layers
        return bool(self.num_experts) and not is_dense and (layer + 1) % self.decoder_sparse_step == 0

    def count_sparse_layers(self, layers: range | None = None) -> int:
        return _count_sparse_layers(self, range(self.num_hidden_layers) if layers is None else layers)

    @property
    def has_dense_layers(self) -> bool:
        return self.count_sparse_layers() < self.num_hidden_layers

    @property
    def max_tokens(self) -> int | None:
        """The longest sequence that vLLM accepts for this model."""
        rope, positions = self.rope_scaling or {}, self.max_position_embeddings
        kind, factor = rope.get("rope_type", rope.get("type")), rope.get("factor")
        if not positions or kind in ("llama3", "longrope", "su") or not isinstance(factor, int | float):
            return positions
        original = rope.get("original_max_position_embeddings") if kind == "yarn" else None
        base = original if isinstance(original, int) and 0 < original <= positions else positions
        return int(base * factor) if 1 < factor < 10**6 else positions


@lru_cache(1024)
def _count_sparse_layers(shape: Architecture, layers: range) -> int:
    return sum(map(shape.is_sparse, layers))
