"""Qwen2 and Qwen2.5."""

from collections.abc import Iterator

from vime.spec.families.base import Family, Preset

FAMILIES = {"qwen2": Family("Qwen2ForCausalLM", ("use_sliding_window",), has_qkv_bias=True, is_in_upstream=True)}

_QWEN25 = {
    "0.5b": (24, 896, 4864, 14, 2, 151936, True),
    "1.5b": (28, 1536, 8960, 12, 2, 151936, True),
    "3b": (36, 2048, 11008, 16, 2, 151936, True),
    "7b": (28, 3584, 18944, 28, 4, 152064, False),
    "14b": (48, 5120, 13824, 40, 8, 152064, False),
    "32b": (64, 5120, 27648, 40, 8, 152064, False),
    "72b": (80, 8192, 29568, 64, 8, 152064, False),
}


def presets() -> Iterator[tuple[str, Preset]]:
    for size, row in _QWEN25.items():
        yield f"qwen2.5-{size}", Preset.of(row, 32768 if size in ("0.5b", "3b") else 131072, None, model_type="qwen2")
        yield f"qwen2.5-{size}-instruct", Preset.of(row, 32768, "never", model_type="qwen2")
