"""The model families that vime knows, a module for each. Lint, doctor, plan, the trainers and the export read them.

Its functions take a config.json as a plain map, so that all of them judge the same text in the same way.
"""

from typing import Any

from vime.spec.families import deepseek_v3, glm4_moe, llama, qwen2, qwen3, qwen3_5, qwen3_next
from vime.spec.families.base import Config, Family, Refusal
from vime.spec.families.qwen3 import EXPERT_KEYS

__all__ = ["EXPERT_KEYS", "Config", "Family", "Refusal"]

MODULES = (llama, qwen2, qwen3, qwen3_next, qwen3_5, deepseek_v3, glm4_moe)

# By model_type. vime can count the parameters of each.
FAMILIES: dict[str, Family] = {name: family for module in MODULES for name, family in module.FAMILIES.items()}
TRAINABLE = tuple(name for name, family in FAMILIES.items() if family.trainers)

# Other names that a config.json may have for num_experts.
NUM_EXPERTS_ALIASES = ("n_routed_experts", "num_local_experts")
# The keys that give the weights' sizes.
SIZE_KEYS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "vocab_size", "num_experts", "moe_intermediate_size"),
    *("n_shared_experts", "shared_expert_intermediate_size"),
    *("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
    *(name for name in qwen3_next.LINEAR_KEYS if name.startswith("linear_")),
)
# Those, and the keys that say which weights exist.
WEIGHT_KEYS = (
    *SIZE_KEYS,
    *NUM_EXPERTS_ALIASES,
    *("model_type", "architectures", "tie_word_embeddings"),
    *("attention_bias", "mlp_bias", "use_qk_norm", "full_attention_interval"),
    *("decoder_sparse_step", "mlp_only_layers", "first_k_dense_replace", "quantization_config"),
)
TEXT_CONFIG = "text_config"


def family_of(config: Config) -> Family | None:
    return FAMILIES.get(str(config.get("model_type")))


def is_nested(config: Config) -> bool:
    """Whether the language model's keys are in a map of their own, beside the vision tower's."""
    family = family_of(config)
    return bool(family and family.has_vision_tower and isinstance(config.get(TEXT_CONFIG), dict))


def language_config(config: Config) -> dict[str, Any]:
    """The language model's keys as one flat map, under the model_type of the whole model."""
    if not is_nested(config):
        return dict(config)
    outer = ("model_type", "tie_word_embeddings", "quantization_config")
    return {**config[TEXT_CONFIG], **{name: config[name] for name in outer if config.get(name)}}
