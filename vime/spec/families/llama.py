"""Llama 3, and Mistral, whose shape is the same."""

from collections.abc import Iterator

from vime.spec.families.base import Family, Preset

FAMILIES = {
    "llama": Family("LlamaForCausalLM", ("attention_bias", "mlp_bias"), is_in_upstream=True),
    "mistral": Family("MistralForCausalLM", trainers=(), is_in_upstream=True),
}

_LLAMA3 = {
    "3-8b": (32, 4096, 14336, 32, 8, 128256, False),
    "3-70b": (80, 8192, 28672, 64, 8, 128256, False),
    "3.1-8b": (32, 4096, 14336, 32, 8, 128256, False),
    "3.1-70b": (80, 8192, 28672, 64, 8, 128256, False),
    "3.2-1b": (16, 2048, 8192, 32, 8, 128256, True),
    "3.2-3b": (28, 3072, 8192, 24, 8, 128256, True),
    "3.3-70b": (80, 8192, 28672, 64, 8, 128256, False),
}


def presets() -> Iterator[tuple[str, Preset]]:
    for size, row in _LLAMA3.items():
        positions = 8192 if size.startswith("3-") else 131072
        yield f"llama-{size}", Preset.of(row, positions, None, model_type="llama")
        yield f"llama-{size}-instruct", Preset.of(row, positions, "never", model_type="llama")
