"""Qwen3.5 and Qwen3.6: the layers of Qwen3-Next, dense or with experts, beside a vision tower that is not trained."""

from collections.abc import Iterator
from typing import Any

from vime.spec.families import qwen3_next
from vime.spec.families.base import Family, Preset, Thinking

_DENSE: Family = qwen3_next.FAMILY._replace(
    model_class="Qwen3_5ForConditionalGeneration",
    own_keys=("attention_bias", *qwen3_next.LINEAR_KEYS),
    defaults=qwen3_next.ATTENTION,
    linear_inputs=("qkv", "z", "b", "a"),
    router=None,
    has_vision_tower=True,
)
FAMILIES = {
    "qwen3_5": _DENSE,
    "qwen3_5_moe": _DENSE._replace(
        model_class="Qwen3_5MoeForConditionalGeneration",
        own_keys=(*_DENSE.own_keys, "num_experts", "num_experts_per_tok", "shared_expert_intermediate_size"),
        defaults=qwen3_next.ATTENTION | qwen3_next.EXPERT_SIZES | {"num_experts": 256, "num_experts_per_tok": 8},
        router="softmax",
    ),
}

# Each with the value heads of its linear attention. With experts, the third size is an expert's width.
_SIZES = {
    "3.5-0.8b": ((24, 1024, 3584, 8, 2, 248320, True), 16),
    "3.5-2b": ((24, 2048, 6144, 8, 2, 248320, True), 16),
    "3.5-4b": ((32, 2560, 9216, 16, 4, 248320, True), 32),
    "3.5-9b": ((32, 4096, 12288, 16, 4, 248320, False), 32),
    "3.5-27b": ((64, 5120, 17408, 24, 4, 248320, False), 48),
    "3.5-35b-a3b": ((40, 2048, 512, 16, 2, 248320, False), 32),
    "3.5-122b-a10b": ((48, 3072, 1024, 32, 2, 248320, False), 64),
    "3.5-397b-a17b": ((60, 4096, 1024, 32, 2, 248320, False), 64),
    "3.6-35b-a3b": ((40, 2048, 512, 16, 2, 248320, False), 32),
}
_WITH_A_BASE_MODEL = ("3.5-0.8b", "3.5-2b", "3.5-4b", "3.5-9b", "3.5-35b-a3b")


def presets() -> Iterator[tuple[str, Preset]]:
    for size, (row, value_heads) in _SIZES.items():
        keys: dict[str, Any] = {"model_type": "qwen3_5", "linear_num_value_heads": value_heads}
        if "-a" in size:
            keys |= {"model_type": "qwen3_5_moe", **dict.fromkeys(qwen3_next.EXPERT_SIZES, row[2])}
            keys |= {"num_experts": 512, "num_experts_per_tok": 10} if "397b" in size else {}
        thinking: Thinking = "never" if size in ("3.5-0.8b", "3.5-2b") else "optional"  # those two only if told to
        yield f"qwen{size}", Preset.of(row, 262144, thinking, **keys)
        if size in _WITH_A_BASE_MODEL:
            yield f"qwen{size}-base", Preset.of(row, 262144, None, **keys)
