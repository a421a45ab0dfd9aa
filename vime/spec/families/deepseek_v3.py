"""DeepSeek-V3, DeepSeek-R1 and Moonlight: latent attention, and shared experts beside the routed ones."""

from collections.abc import Iterator
from typing import Any

from vime.spec.families.base import Family, Preset, Thinking

# transformers' epsilon for the norms of the latent vectors, whatever rms_norm_eps says. vLLM takes rms_norm_eps.
LATENT_NORM_EPS = 1e-6
LATENT_KEYS = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "rope_interleave")
ROUTING_KEYS = (
    *("num_experts", "num_experts_per_tok", "norm_topk_prob", "first_k_dense_replace", "n_shared_experts"),
    *("n_group", "topk_group", "scoring_func", "topk_method"),
)
# transformers routes only in this way, and leaves both keys out of a config.json that it creates.
ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}

FAMILY = Family(
    "DeepseekV3ForCausalLM",
    ("attention_bias", *LATENT_KEYS, *ROUTING_KEYS),
    {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_shared_experts": 1}
    | {"first_k_dense_replace": 3, "n_group": 8, "topk_group": 4, "norm_topk_prob": True},
    attention="latent",
    router="sigmoid",
    has_readable_tool_calls=False,
    vllm_config=ROUTING,
)
FAMILIES = {"deepseek_v3": FAMILY}

_YARN = {"type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
# These are published in FP8. A preset stands for the conversion to bf16.
_V3: dict[str, Thinking] = {"v3": "never", "v3-0324": "never", "v3.1": "never", "r1": "always", "r1-0528": "always"}
_MOONLIGHT: dict[str, Any] = {
    "num_experts": 64,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}


def presets() -> Iterator[tuple[str, Preset]]:
    row = (61, 7168, 18432, 128, 128, 129280, False)
    for name, thinking in _V3.items():
        preset = Preset.of(row, 163840, thinking, model_type="deepseek_v3", q_lora_rank=1536, rope_scaling=_YARN)
        yield f"deepseek-{name}", preset
    row = (27, 2048, 11264, 16, 16, 163840, False)
    yield "moonlight-16b-a3b", Preset.of(row, 8192, None, model_type="deepseek_v3", **_MOONLIGHT)
    yield "moonlight-16b-a3b-instruct", Preset.of(row, 8192, "never", model_type="deepseek_v3", **_MOONLIGHT)
