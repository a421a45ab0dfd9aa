"""Presets: the shapes of published models, by name."""

import posixpath
import re

from vime.spec.families import MODULES
from vime.spec.families.base import Preset, Thinking

PRESETS: dict[str, Preset] = {name: preset for module in MODULES for name, preset in module.presets()}
# Names of published models that always think, and have no preset.
_THINKERS = re.compile(r"deepseek-r1|r1-distill|deepscaler|\bqwq\b|-thinking\b")


def preset_name(text: str) -> str:
    """Normalizes a preset's name or a model's path to the spelling of the keys of PRESETS."""
    name = posixpath.basename(text.rstrip("/")).lower().removeprefix("meta-").removesuffix("-bf16")
    return name.replace("llama3", "llama-3", 1)


def find_preset(text: str) -> Preset | None:
    """Finds a preset by its exact name. A guess could make a rule report a false error."""
    return PRESETS.get(preset_name(text))


def preset_within(path: str) -> str | None:
    """Finds the longest preset name inside a path. A fine-tune's name often contains its base model's."""
    return max((name for name in PRESETS if name in preset_name(path)), key=len, default=None)


def thinking_of(path: str) -> Thinking | None:
    """Whether the model thinks, judged by its path. A distilled model has the architecture of one that does not."""
    if preset := find_preset(path):
        return preset.thinking
    return "always" if _THINKERS.search(preset_name(path)) else None
