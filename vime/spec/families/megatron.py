"""Translates a model's config.json into Megatron's settings. Megatron-Bridge silently misses some of them."""

from typing import Any

from vime.spec.models.architecture import Architecture


def shape_settings(shape: Architecture) -> dict[str, Any]:
    """The settings that decide the weights' names and shapes."""
    family = shape.family
    settings: dict[str, Any] = {
        "num_layers": shape.num_hidden_layers,
        "hidden_size": shape.hidden_size,
        "ffn_hidden_size": shape.intermediate_size,
        "num_attention_heads": shape.num_attention_heads,
        "num_query_groups": shape.num_key_value_heads,
        "kv_channels": shape.value_size,
        "vocab_size": shape.vocab_size,
        "share_embeddings_and_output_weights": shape.tie_word_embeddings,
        "add_qkv_bias": family.has_qkv_bias or (shape.attention_bias and "attention_bias" in family.own_keys),
        "qk_layernorm": shape.has_qk_norm or family.attention == "latent",
        "num_moe_experts": shape.num_experts if family.router else None,
        "moe_ffn_hidden_size": shape.expert_size if family.router else None,
        "mtp_num_layers": None,  # layers for multi-token prediction are not trained
    }
    if family.router == "sigmoid":
        settings["moe_layer_freq"] = [int(shape.is_sparse(layer)) for layer in range(shape.num_hidden_layers)]
        settings["moe_shared_expert_intermediate_size"] = shape.shared_expert_size
    if family.attention == "latent":
        settings |= {"q_lora_rank": shape.q_lora_rank, "kv_lora_rank": shape.kv_lora_rank}
        settings |= {"qk_head_dim": shape.qk_nope_head_dim, "qk_pos_emb_head_dim": shape.rope_size}
    return settings


def architecture_settings(shape: Architecture, config: Any) -> dict[str, Any]:
    """All of the model's settings. `config` is transformers' object for it, which has the keys beyond its shape."""
    layers = {
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.rms_norm_eps,
        "gated_linear_unit": True,
        "add_bias_linear": False,
    }
    return shape_settings(shape) | layers | _rope_settings(shape, config.rope_parameters) | _routing(shape, config)


def _rope_settings(shape: Architecture, rope: dict[str, Any]) -> dict[str, Any]:
    """The RoPE settings. They only give YaRN's factors for the attention scores; transformers gives the angles."""
    settings: dict[str, Any] = {"position_embedding_type": "rope", "rope_scaling": False}
    if shape.family.attention == "latent":
        factor = 1.0 if rope["rope_type"] == "default" else rope["factor"]
        scale = {"rotary_scaling_factor": factor, "mscale_all_dim": rope.get("mscale_all_dim") or 0.0}
        return settings | scale | {"rope_type": "yarn"}
    if rope["rope_type"] == "yarn":
        settings["yarn_rotary_scaling_factor"] = rope["factor"]
        settings |= {f"yarn_{name}": rope.get(name) or None for name in ("mscale", "mscale_all_dim")}
    return settings


def _routing(shape: Architecture, config: Any) -> dict[str, Any]:
    if not shape.family.router:  # Bridge copies a stray num_experts_per_tok from the config, and Megatron may refuse it
        return {"moe_router_topk": 2}
    settings = {"moe_router_topk": config.num_experts_per_tok, "moe_router_score_function": shape.family.router}
    if shape.family.router == "softmax":
        # A softmax over the chosen experts equals one over all of them that is then normalised.
        return settings | {"moe_router_pre_softmax": not config.norm_topk_prob}
    is_limited = config.topk_group < config.n_group
    return settings | {
        "moe_router_pre_softmax": True,
        "moe_router_topk_scaling_factor": config.routed_scaling_factor,
        "moe_router_num_groups": config.n_group if is_limited else None,
        "moe_router_group_topk": config.topk_group if is_limited else None,
        "moe_router_enable_expert_bias": True,
        "moe_router_bias_update_rate": 0.0,  # or each update would move the bias, to balance the experts' load
        "moe_shared_expert_overlap": False,  # it needs CUDA's streams, and Transformer Engine's layers
    }
