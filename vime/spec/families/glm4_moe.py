"""GLM-4.5 to GLM-4.7, which have DeepSeek's experts. GLM-4.7-Flash has its latent attention too."""

from collections.abc import Iterator
from typing import Any

from vime.spec.families import deepseek_v3
from vime.spec.families.base import Family, Preset

_ROUTING = {"n_shared_experts": 1, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "norm_topk_prob": True}

FAMILIES = {
    "glm4_moe": Family(
        "Glm4MoeForCausalLM",
        ("attention_bias", "use_qk_norm", *deepseek_v3.ROUTING_KEYS),
        {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "partial_rotary_factor": 0.5}
        | _ROUTING,
        has_output_bias=False,
        has_partial_rope=True,
        router="sigmoid",
        has_readable_tool_calls=False,
    ),
    "glm4_moe_lite": deepseek_v3.FAMILY._replace(
        model_class="Glm4MoeLiteForCausalLM",
        defaults={"kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256}
        | {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536}
        | _ROUTING,
        trainers=("fsdp",),  # Megatron-Bridge does not know it
        vllm_config={"first_k_dense_replace": 1},  # transformers has a list of layer types instead
    ),
}


def presets() -> Iterator[tuple[str, Preset]]:
    air: dict[str, Any] = {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True}
    large = air | {"use_qk_norm": True, "num_experts": 160, "moe_intermediate_size": 1536, "first_k_dense_replace": 3}
    for name, positions in {"4.5": 131072, "4.6": 202752, "4.7": 202752}.items():
        yield f"glm-{name}", Preset.of((92, 5120, 12288, 96, 8, 151552, False), positions, "optional", **large)
    yield "glm-4.5-air", Preset.of((46, 4096, 10944, 96, 8, 151552, False), 131072, "optional", **air)
    row = (47, 2048, 10240, 20, 20, 154880, False)
    yield "glm-4.7-flash", Preset.of(row, 202752, "optional", model_type="glm4_moe_lite", q_lora_rank=768)
