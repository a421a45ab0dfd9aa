"""A model's config.json as Megatron's settings. Bridge's own reading misses some, without an error."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from vime.runtime.errors import JobError
from vime.spec.models.architecture import MODEL_TYPES

# The only value of each key that Megatron and Bridge can follow.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "quantization_config": None,
}
_FIXED_ROPE = {
    "partial_rotary_factor": 1.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def read_config(folder: Path) -> Any:
    try:
        config = AutoConfig.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise JobError(f"cannot read {folder / 'config.json'}: {str(error).splitlines()[0]}") from None
    if found := list(_unsupported(config)):
        raise JobError(
            f"the megatron trainer cannot follow {folder / 'config.json'}: {'; '.join(found)}. "
            "Set train.backend to fsdp, or use another model"
        )
    return config


def _unsupported(config: Any) -> Iterator[str]:
    if config.model_type not in MODEL_TYPES:
        yield f"model_type is {config.model_type}, not one of {', '.join(MODEL_TYPES)}"
        return
    rope = config.rope_parameters
    if rope["rope_type"] not in ("default", "llama3"):
        yield f"rope_type is {rope['rope_type']}, not default or llama3"
        rope = {}
    for values, fixed in ((vars(config), _FIXED), (rope, _FIXED_ROPE)):
        for key, supported in fixed.items():
            if values.get(key) not in (None, supported):
                yield f"{key} is {values[key]}, not {supported}"


def shape_settings(config: Any) -> dict[str, Any]:
    """What decides the weights' names and shapes."""
    is_moe = config.model_type == "qwen3_moe"
    return {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        "vocab_size": config.vocab_size,
        "share_embeddings_and_output_weights": config.tie_word_embeddings,
        "add_qkv_bias": config.model_type == "qwen2",
        "qk_layernorm": config.model_type.startswith("qwen3"),
        "num_moe_experts": config.num_experts if is_moe else None,
        "moe_ffn_hidden_size": config.moe_intermediate_size if is_moe else None,
    }


def architecture_settings(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters
    settings = shape_settings(config) | {
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.rms_norm_eps,
        "gated_linear_unit": True,
        "add_bias_linear": False,
        "position_embedding_type": "rope",
        "rotary_base": rope["rope_theta"],
        "rope_scaling": rope["rope_type"] == "llama3",
        "rope_scaling_factor": rope.get("factor", 1.0),
    }
    if settings["num_moe_experts"]:
        settings["moe_router_topk"] = config.num_experts_per_tok
        # A softmax over the chosen experts equals one over all of them that is then normalised.
        settings["moe_router_pre_softmax"] = not config.norm_topk_prob
    return settings


def tensor_shape(config: Any, name: str) -> list[int]:
    """Of a tensor in a Hugging Face checkpoint. Bridge would spread a wrong one over the ranks unchecked."""
    settings = shape_settings(config)
    hidden, head = config.hidden_size, settings["kv_channels"]
    query, key = head * config.num_attention_heads, head * config.num_key_value_heads
    inner = settings["moe_ffn_hidden_size"] or config.intermediate_size
    shapes = {
        **dict.fromkeys(("embed_tokens", "lm_head"), (config.vocab_size, hidden)),
        **dict.fromkeys(("q_norm", "k_norm"), (head,)),
        **dict.fromkeys(("k_proj", "v_proj"), (key, hidden)),
        **dict.fromkeys(("gate_proj", "up_proj"), (inner, hidden)),
        "q_proj": (query, hidden),
        "o_proj": (hidden, query),
        "down_proj": (hidden, inner),
        "gate": (settings["num_moe_experts"], hidden),
    }
    *_, module, kind = name.split(".")
    return list(shapes.get(module, (hidden,))[: 1 if kind == "bias" else 2])
