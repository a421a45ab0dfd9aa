"""Describes a model family: its layers, what its config.json may leave out, and its published models."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

Config = Mapping[str, Any]
# Whether the chat template opens a <think> block: unless told not to, always, or never.
Thinking = Literal["optional", "always", "never"]

# The order of the sizes in the families' tables of presets.
COLUMNS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("vocab_size", "tie_word_embeddings"),
)


class Family(NamedTuple):
    model_class: str  # transformers' and vLLM's name
    own_keys: tuple[str, ...] = ()  # keys of config.json that its layers read, and not every family's do
    defaults: Config = MappingProxyType({})  # transformers' values for keys that a config.json leaves out
    # Both trainers need causal attention, and logits that are the output matrix times the hidden state.
    trainers: tuple[str, ...] = ("fsdp", "megatron")
    is_in_upstream: bool = False  # vime can give train.py the flags for its shape
    # "gated" multiplies attention's output by a gate. "latent" is multi-head latent attention (MLA).
    attention: Literal["plain", "gated", "latent"] = "plain"
    has_qkv_bias: bool = False
    has_output_bias: bool = True  # with attention_bias
    has_qk_norm: bool = False
    has_partial_rope: bool = False  # it follows partial_rotary_factor
    # The input projections of its linear attention (Gated DeltaNet), each named after the parts that it computes.
    linear_inputs: tuple[str, ...] = ()
    # A sigmoid router has a bias, which chooses the experts and is not trained.
    router: Literal["softmax", "sigmoid"] | None = None
    # The language model is then `text_config` in config.json, and `model.language_model` in the weights.
    has_vision_tower: bool = False
    has_readable_tool_calls: bool = True  # vime can parse those of its published chat templates
    # Keys that vLLM needs, and that a config.json from transformers may lack.
    vllm_config: Config = MappingProxyType({})


class Preset(NamedTuple):
    config: dict[str, Any]
    thinking: Thinking | None  # None for a base model, which does what its prompt shows

    @classmethod
    def of(cls, row: tuple[int, ...], positions: int, thinking: Thinking | None, **more: Any) -> "Preset":
        """`row` has a value for each of COLUMNS."""
        return cls(dict(zip(COLUMNS, row, strict=True), max_position_embeddings=positions, **more), thinking)


class Refusal(NamedTuple):
    """Why a model cannot be used, and the fix. Lint, doctor and the trainers print the same text."""

    message: str
    hint: str
    override: str = ""  # the key of model.config_overrides that is at fault, if one is

    def __str__(self) -> str:
        return f"{self.message}; {self.hint}"
