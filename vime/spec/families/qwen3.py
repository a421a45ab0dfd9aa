"""Qwen3, dense and with experts."""

from collections.abc import Iterator
from typing import Any

from vime.spec.families.base import Family, Preset

EXPERT_KEYS = ("num_experts", "num_experts_per_tok", "norm_topk_prob", "decoder_sparse_step", "mlp_only_layers")
_KEYS = ("use_sliding_window", "attention_bias")

FAMILIES = {
    "qwen3": Family("Qwen3ForCausalLM", _KEYS, {"head_dim": 128}, has_qk_norm=True, is_in_upstream=True),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM", (*_KEYS, *EXPERT_KEYS), has_qk_norm=True, router="softmax", is_in_upstream=True
    ),
}

_QWEN3 = {
    "0.6b": (28, 1024, 3072, 16, 8, 151936, True),
    "1.7b": (28, 2048, 6144, 16, 8, 151936, True),
    "4b": (36, 2560, 9728, 32, 8, 151936, True),
    "8b": (36, 4096, 12288, 32, 8, 151936, False),
    "14b": (40, 5120, 17408, 40, 8, 151936, False),
    "32b": (64, 5120, 25600, 64, 8, 151936, False),
    "30b-a3b": (48, 2048, 6144, 32, 4, 151936, False),
    "235b-a22b": (94, 4096, 12288, 64, 4, 151936, False),
}
_EXPERT_SIZES = {"30b-a3b": 768, "235b-a22b": 1536}


def presets() -> Iterator[tuple[str, Preset]]:
    for size, row in _QWEN3.items():
        keys: dict[str, Any] = {"model_type": "qwen3", "head_dim": 128}
        if expert_size := _EXPERT_SIZES.get(size):
            experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": expert_size}
            keys |= {"model_type": "qwen3_moe", **experts}
        yield f"qwen3-{size}", Preset.of(row, 40960, "optional", **keys)
        if size not in ("32b", "235b-a22b"):
            yield f"qwen3-{size}-base", Preset.of(row, 32768, None, **keys)
        if size in ("4b", "30b-a3b", "235b-a22b"):
            yield f"qwen3-{size}-instruct-2507", Preset.of(row, 262144, "never", **keys)
            yield f"qwen3-{size}-thinking-2507", Preset.of(row, 262144, "always", **keys)
