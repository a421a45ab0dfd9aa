"""Recognises a model or a data set by its name, where the script has no setting that describes it."""

import re

from vime.importers.draft import Draft
from vime.spec.families.presets import PRESETS, find_preset, preset_name, preset_within
from vime.spec.models.architecture import Architecture

_TEXT_ALONE = "vime trains on text alone, without images"
# A pattern for a word of the model's name, and why such a model cannot be trained.
_MODELS = {
    r"vl|omni|vision|llava|internvl[\d.]*|\d\.\dv": _TEXT_ALONE,
    r"fp8|int[48]|awq|gptq|nvfp4|mxfp4|w[48]a(8|16)": "vime trains and generates in bfloat16; use the bf16 release",
}
# Families that scripts often name, and that vime lacks. Models made from Qwen or Llama say so in their names.
_OTHER_FAMILIES = re.compile(
    r"(?!.*(qwen|llama)).*?\b(gpt-oss|seed-oss|nemotron-[3h]|mimo|minimax|minicpm|kimi|mi[sx]tral|gemma|phi|olmo"
    r"|hunyuan|hy3|glm-?(5|z1|4-\d+b)|deepseek-(v2|v3\.2|v4))(?![a-z])"
)
_PUBLISHED_IN_FP8 = re.compile(r"deepseek-(v3(\.1)?|r1)(-\d{4}|-base)?")
_IMAGE_DATA = re.compile(r"\b(geo3k|geometry3k)\b")


def shape_by_name(draft: Draft) -> Architecture | None:
    """The shape of the preset that the spec names, or that is a part of its model's name."""
    stated = draft.settings.get("model.architecture")
    name = stated if isinstance(stated, str) else preset_within(draft.settings["model.path"])
    return Architecture.from_config(PRESETS[name].config) if name else None


def refuse_by_names(draft: Draft, is_verl: bool) -> None:
    """Records as unsupported a model or data whose name shows images, quantization or a family that vime lacks."""
    path = draft.settings["model.path"]
    if _PUBLISHED_IN_FP8.fullmatch(preset_name(path)) and "bf16" not in path.lower():
        fix = "is published in FP8. Convert it to bf16, and give that folder as model.path"
        if is_verl:
            draft.notes.append(f"This model {fix}.")
        else:  # train.py's engines load the folder as it is
            draft.account("generation in FP8", "unsupported", f"this model {fix}")
    name = "" if find_preset(path) else re.sub(r"<[^>]*>", "", preset_name(path)).replace("_", "-")
    for pattern, reason in _MODELS.items():
        if word := re.search(rf"\b({pattern})\b", name):
            draft.account(f"a model with {word[0].upper()} in its name", "unsupported", reason)
    if family := _OTHER_FAMILIES.match(name):
        draft.account(f"a model with {family[2]} in its name", "unsupported", "vime has no such model family")
    # verl reads the column `images` without being asked to.
    if data := _IMAGE_DATA.search(str(draft.settings["data.path"]).lower().replace("_", "-")):
        draft.account(f"{data[0]}, whose rows have images", "unsupported", _TEXT_ALONE)
