"""Qwen3-Next, in which three layers of four have linear attention."""

from collections.abc import Iterator

from vime.spec.families.base import Family, Preset
from vime.spec.families.qwen3 import EXPERT_KEYS

ATTENTION = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
LINEAR_KEYS = ("layer_types", "full_attention_interval", *(name for name in ATTENTION if name.startswith("linear_")))
EXPERT_SIZES = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}

# Megatron's Gated DeltaNet takes neither packed sequences nor context parallelism.
FAMILY = Family(
    "Qwen3NextForCausalLM",
    ("attention_bias", *LINEAR_KEYS, *EXPERT_KEYS, "shared_expert_intermediate_size"),
    ATTENTION | EXPERT_SIZES | {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True},
    trainers=("fsdp",),
    attention="gated",
    has_qk_norm=True,
    has_partial_rope=True,
    linear_inputs=("qkvz", "ba"),
    router="softmax",
)
FAMILIES = {"qwen3_next": FAMILY}


def presets() -> Iterator[tuple[str, Preset]]:
    row = (48, 2048, 5120, 16, 2, 151936, False)
    yield "qwen3-next-80b-a3b-instruct", Preset.of(row, 262144, "never", model_type="qwen3_next")
    yield "qwen3-next-80b-a3b-thinking", Preset.of(row, 262144, "always", model_type="qwen3_next")
