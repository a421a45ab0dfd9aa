"""Tables of the `train.backend_args` that a trainer refuses. Lint and the trainers both read them."""

import re

from vime.spec.families import WEIGHT_KEYS
from vime.spec.families.overrides import CHANGEABLE

# What the runtime sets in Megatron, whatever the job.
MEGATRON_REQUIRED = {
    "variable_seq_lengths": True,
    # With this, Megatron sums gradients over micro-batches and ranks instead of averaging them.
    "calculate_per_token_loss": True,
    # The trainer must compute the distribution that the engine sampled from, and no loss but GRPO's.
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "moe_router_load_balancing_type": "none",
    "moe_aux_loss_coeff": 0.0,
    # Bridge numbers ungrouped experts from 0 on every rank, and so loads the wrong ones.
    "moe_grouped_gemm": True,
    # Without it, weights lack the marks that say they are sharded, and the gradient norm misses them.
    "perform_initialization": True,
    "should_pad_vocab": False,
}
_MEGATRON_SHAPE = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups"),
    *("kv_channels", "num_moe_experts", "moe_ffn_hidden_size", "vocab_size"),
)
# The settings that vime derives, each with its spec key.
DERIVED_BACKEND_ARGS: dict[str, dict[str, str | None]] = {
    "megatron": {
        **dict.fromkeys(MEGATRON_REQUIRED),
        "tensor_model_parallel_size": "train.parallel.tensor",
        "pipeline_model_parallel_size": "train.parallel.pipeline",
        "context_parallel_size": "train.parallel.context",
        "expert_model_parallel_size": "train.parallel.expert",
        "expert_tensor_parallel_size": "train.parallel.expert_tensor",
        "sequence_parallel": "train.parallel.sequence",
        "num_layers_in_first_pipeline_stage": "train.parallel.first_stage_layers",
        "num_layers_in_last_pipeline_stage": "train.parallel.last_stage_layers",
        "calculate_per_token_loss": "algorithm.loss_average",
        "recompute_granularity": "train.recompute",
        **dict.fromkeys(("bf16", "fp16", "params_dtype", "pipeline_dtype", "autocast_dtype"), "model.dtype"),
    },
    "fsdp": {
        **dict.fromkeys(("dtype", "torch_dtype"), "model.dtype"),
        **dict.fromkeys(("attn_implementation", "_attn_implementation", "use_cache")),
        "gradient_checkpointing": "train.recompute",
    },
}
# Megatron's settings that refine one kind of train.recompute.
ONLY_WITH_RECOMPUTE = {
    **dict.fromkeys(("recompute_method", "recompute_num_layers", "distribute_saved_activations"), "full"),
    "recompute_modules": "selective",
}
# Megatron's switches for Transformer Engine's kernels. False turns vime's own kernel off, and true cannot work.
TRANSFORMER_ENGINE_KERNELS = ("apply_rope_fusion", "moe_permute_fusion")
# MindSpeed's and verl's switches for what train.fused_kernels covers. No trainer reads them.
OTHER_KERNEL_SWITCHES = (
    *("use_fused_rmsnorm", "use_fused_swiglu", "use_fused_rotary_pos_emb", "use_fused_moe_token_permute_and_unpermute"),
    "use_liger",
)

# Megatron's names for what model.config_overrides can change.
_CONFIG_KEYS = {
    "layernorm_epsilon": "rms_norm_eps",
    "rotary_base": "rope_theta",
    **dict.fromkeys(("rope_scaling_factor", "seq_len_interpolation_factor", "rotary_scaling_factor"), "rope_scaling"),
    "activation_func": "hidden_act",
    "moe_router_topk": "num_experts_per_tok",
    "moe_router_pre_softmax": "norm_topk_prob",
}
# The other keys of a config.json by which transformers or vLLM computes another model.
_OTHER_CONFIG_KEYS = (
    *("sliding_window", "max_window_layers", "layer_types", "partial_rotary_factor", "is_causal", "logit_scale"),
    *("original_max_position_embeddings", "dual_chunk_attention_config", "qk_norm", "qkv_bias"),
    *("n_group", "topk_group", "routed_scaling_factor", "scoring_func", "topk_method", "rope_interleave"),
    *("moe_layer_freq", "mlp_layer_types", "attn_output_gate", "text_config"),
)
_OTHER_MEGATRON_MODEL = re.compile(
    r"activation_func.*|glu_.*|rotary_.*|yarn_.*|no_rope_freq|mrope_.*|qk_.*|softmax_.*|window_.*"
    r"|layernorm_zero.*|apply_(residual|query_key).*|attention_output_gate|multi_latent.*|experimental_.*"
    r"|rope_type|mscale.*|beta_(fast|slow)|cache_mla_latents"
    r"|(dsa|linear|mamba|mtp|hetero|hetereo|fp8|fp4|quant).*|is_hybrid_model"
    r"|moe_(shared|latent|layer_freq|z_loss|input_jitter|apply_probs|token_drop|expert_capacity|pad_expert).*"
    r"|moe_router_(topk_|num_groups|group_|score|enable|bias|force).*"
    r"|normalization|gated_linear_unit|add_(qkv_bias|bias_linear)|position_embedding_type|share_embeddings.*"
)
_BYPASSED = re.compile(
    r"virtual_.*|.*_vp_stage|hybrid_context.*|overlap_(p2p|moe).*|.*wgrad.*|.*cross_entropy.*|parallel_output"
    r"|.*init.*|.*_func|.*_spec|timers|seq_length|make_vocab.*|moe_use_legacy.*|transformer_impl|_.*"
    r"|pipeline_model_parallel_(layout|comm.*)|hierarchical_.*|tp_comm_.*|.*cuda_graph.*|.*inference.*"
    r"|flash_decode|enable_autocast|fp32_residual.*|hf_model_id|moe_per_layer_logging"
    r"|fine_grained_.*|offload_modules|min_offloaded.*"
)


def is_model_key(name: str) -> bool:
    """Whether this key of a config.json decides what the model computes."""
    return name in (*CHANGEABLE, *WEIGHT_KEYS, *_OTHER_CONFIG_KEYS)


def changes_megatrons_model(name: str) -> bool:
    """Whether this setting changes what the model computes. It may have Megatron's name or config.json's."""
    is_megatrons = name in (*_CONFIG_KEYS, *_MEGATRON_SHAPE) or _OTHER_MEGATRON_MODEL.fullmatch(name)
    return name not in MEGATRON_REQUIRED and bool(is_megatrons or is_model_key(name))


def is_refused_kernel_switch(name: str, value: object) -> bool:
    return name in OTHER_KERNEL_SWITCHES or (name in TRANSFORMER_ENGINE_KERNELS and bool(value))


def bypassed_part(name: str) -> str | None:
    """Returns an error message if this setting belongs to a part of Megatron that vime does not use."""
    if name.startswith("virtual_"):
        return "vime has no virtual pipeline"
    return f"{name} belongs to a part of Megatron that vime does not use" if _BYPASSED.fullmatch(name) else None


def config_override_hint(name: str) -> str:
    """Returns the hint for a setting that would change the model in only the trainer or only the engines."""
    if (key := _CONFIG_KEYS.get(name, name)) in CHANGEABLE:
        return f"remove it, and set {key} in model.config_overrides, which the trainer, engines and final model follow"
    return "remove it; only model.config_overrides can change the model, and it has no such setting"
