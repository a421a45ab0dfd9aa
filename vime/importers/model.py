"""Imports the model's architecture and config overrides, and chooses a trainer that has its family."""

import re
from typing import Any

from pydantic import ValidationError

from vime.importers.draft import Draft
from vime.importers.names import shape_by_name
from vime.importers.options import Options, derived, find_case, json_or_typed, typed, unsupported
from vime.importers.shell.commands import MISSING_MODEL_FLAG
from vime.spec.families.overrides import CHANGEABLE
from vime.spec.families.presets import PRESETS, find_preset, preset_name, preset_within
from vime.spec.models.architecture import Architecture

_KEY, _OVERRIDES = "model.architecture", "model.config_overrides"
_SIZES = {
    "--num-layers": "num_hidden_layers",
    "--hidden-size": "hidden_size",
    "--ffn-hidden-size": "intermediate_size",
    "--num-attention-heads": "num_attention_heads",
    "--num-query-groups": "num_key_value_heads",
    "--kv-channels": "head_dim",
    "--vocab-size": "vocab_size",
    "--num-experts": "num_experts",
    "--moe-router-topk": "num_experts_per_tok",
    "--moe-ffn-hidden-size": "moe_intermediate_size",
}
# These mean the same in Megatron's flags and in config.json, for every family.
_TELLING_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "vocab_size",
    "num_experts",
    "num_experts_per_tok",
)
OTHER_FAMILY = unsupported(
    "the model is not of a family whose layers vime knows",
    "--spec --multi-latent-attention --*-lora-rank --qk-head-dim --qk-pos-emb-head-dim --v-head-dim --mscale* "
    "--moe-shared-expert-* --use-gated-attention --attention-output-gate --apply-layernorm-1p --post-*-layernorm "
    "--rotary-interleaved --moe-router-bias-* --moe-router-enable-expert-bias --moe-router-pre-softmax "
    "--moe-router-*-groups --moe-router-group-topk --moe-router-topk-scaling-factor --enable-experimental",
)
# What is left of them when no shape could be read.
UNREAD_SHAPE = OTHER_FAMILY._replace(
    names=" ".join([*_SIZES, "--qk-layernorm --add-qkv-bias --untie-* --moe-layer-freq --no-position-embedding"])
)
FROM_THE_CONFIG = derived(
    "from the model's config.json",
    "--swiglu --disable-bias-linear --normalization --norm-epsilon --rotary-* --position-embedding-type "
    "--use-rotary-position-embeddings --use-rope-scaling --max-position-embeddings --group-query-attention "
    "--moe-router-score-function --make-vocab-size-divisible-by --padded-vocab-size --seq-length --model-name "
    "--tokenizer-type --tokenizer-model",
)


def import_architecture(options: Options, model_path: str) -> None:
    """Imports Megatron's flags for the model's shape, as a preset's name or as keys of config.json."""
    if MISSING_MODEL_FLAG in options:
        _by_file_name(options, model_path)
    elif "--num-layers" in options:
        is_plain = not any(find_case(name, [OTHER_FAMILY]) for name in options.values)
        (_by_flags if is_plain else _by_preset)(options, model_path)


def _by_file_name(options: Options, model_path: str) -> None:
    name, *extra = options.values.pop(MISSING_MODEL_FLAG)
    preset, file = re.sub(r"-(npu|amd)$", "", preset_name(name)), f"models/{name}.sh"
    if extra:
        options.draft.account(f"a word after {file}'s flags", "unsupported", "it may be more flags")
    if preset not in PRESETS:
        options.draft.account(file, "unsupported", "this model file is not here, and names no preset")
        return
    options.draft.account(file, "mapped", _KEY)
    if find_preset(model_path) != PRESETS[preset]:
        options.draft.set(_KEY, preset, f"by the name of {file}, which is not here")
    for flag in filter(options.__contains__, _SIZES):
        options.refuse(flag, f"it changes the shape that {file} gives")


def _by_flags(options: Options, model_path: str) -> None:
    config: dict[str, Any] = {key: options.value(flag, _KEY) for flag, key in _SIZES.items() if flag in options}
    has_norms, has_bias = options.switch("--qk-layernorm", _KEY), options.switch("--add-qkv-bias", _KEY)
    family = "qwen3_moe" if "num_experts" in config else "qwen3" if has_norms else "qwen2" if has_bias else "llama"
    if "num_experts" in config and not has_norms:
        options.draft.account("--num-experts without --qk-layernorm", "unsupported", OTHER_FAMILY.reason)
    if "--group-query-attention" not in options:
        config.pop("num_key_value_heads", None)
    if not options.switch("--untie-embeddings-and-output-weights", _KEY):
        config["tie_word_embeddings"] = True
    config = {"model_type": family, **config, **_sparse_layers(options)}
    try:
        shape = Architecture.from_config(config)
    except ValidationError:
        return options.draft.set(_KEY, config)  # lint says what is wrong with it
    # Presets of one shape differ in their positions, so the path has to name the one.
    for name in sorted((name for name in PRESETS if name in preset_name(model_path)), key=len, reverse=True):
        if not shape.differences(Architecture.from_config(PRESETS[name].config)):
            return options.draft.set(_KEY, None if name == preset_name(model_path) else name)
    return options.draft.set(_KEY, config)


def _by_preset(options: Options, model_path: str) -> None:
    """Finds the preset with these sizes. The flags do not describe these families' layers fully."""
    sizes = {key: options.peek(flag) for flag, key in _SIZES.items() if flag in options and key in _TELLING_SIZES}
    named = preset_within(model_path)
    for name in [named] if named else PRESETS:
        shape = Architecture.from_config(PRESETS[name].config)
        is_match = len(sizes) > 3 and all(getattr(shape, key) == size for key, size in sizes.items())
        if is_match and not shape.family.is_in_upstream:
            break
    else:
        return
    options.draft.set(
        _KEY, None if name == preset_name(model_path) else name, "" if named else "assumed from the sizes"
    )
    if "--moe-router-enable-expert-bias" in options and options.peek(rate := "--moe-router-bias-update-rate") != 0:
        options.refuse(rate, "vime keeps the routers' bias fixed", 0.001)
    for flag in options.unread():
        if find_case(flag, [OTHER_FAMILY, UNREAD_SHAPE]):
            options.mark_mapped(flag, _KEY)


def use_trainer_of_family(draft: Draft) -> None:
    """Moves a Megatron job to FSDP, if only that trains its model. Both compute the same update."""
    shape = shape_by_name(draft)
    is_megatron = "train.backend" not in draft.settings and not draft.is_upstream
    if not (shape and is_megatron) or "megatron" in shape.family.trainers:
        return
    draft.set("train.backend", "fsdp", f"vime trains {shape.model_type} only with FSDP")
    unused = [key for key in draft.settings if key.startswith("train.parallel.")]
    if draft.settings.get("train.recompute") == "selective":
        unused.append("train.recompute")
    for key in ("model.weights", "model.reference"):
        if draft.settings.get(key) == f"{draft.settings['model.path']}_torch_dist":  # a conversion of that folder
            unused.append(key)
        elif key in draft.settings:
            draft.comments[key] = "FSDP needs these weights in Hugging Face's format"
    for key in unused:
        draft.unset(key)
    for name, entry in draft.entries.items():
        if entry.fate == "mapped" and entry.detail not in draft.settings and entry.detail.startswith("train.parallel."):
            draft.account(name, "dropped", "the trainer is FSDP")


def _sparse_layers(options: Options) -> dict[str, Any]:
    pattern = options.text("--moe-layer-freq", _KEY) or "1"
    if re.fullmatch(r"\[[01](, ?[01])*\]", pattern):
        dense = [layer for layer, flag in enumerate(re.findall("[01]", pattern)) if flag == "0"]
        return {"mlp_only_layers": dense} if dense else {}
    if pattern != "1":
        options.refuse("--moe-layer-freq", "only a plain list of 0 and 1 is read")
    return {}


def import_slime_overrides(options: Options) -> None:
    """Imports the engines' overrides of config.json, and Megatron's flag for RoPE scaling."""
    if options.draft.is_upstream:
        return
    overrides: dict[str, Any] = {}
    if (factor := options.value("--rotary-seq-len-interpolation-factor", _OVERRIDES, 1)) != 1:
        overrides["rope_scaling"] = {"rope_type": "linear", "factor": factor}
    for flag in filter(options.__contains__, ("--vllm-hf-overrides", "--sglang-json-model-override-args")):
        given = json_or_typed(options.text(flag, _OVERRIDES) or "")
        if isinstance(given, dict) and given and given.keys() <= CHANGEABLE.keys():
            overrides |= given
            options.draft.notes.append(
                f"{flag} changed only the engines. model.config_overrides changes the trainer too."
            )
        else:
            options.refuse(flag, f"model.config_overrides takes a map of {', '.join(CHANGEABLE)}")
    options.draft.set(_OVERRIDES, overrides)


def import_verl_overrides(options: Options, *prefixes: str) -> None:
    """Imports the Hydra overrides below these prefixes. Each sets a key of config.json or of its RoPE map."""
    overrides: dict[str, Any] = {}
    for name in options.unread():
        prefix = next((prefix for prefix in prefixes if name.startswith(prefix)), None)
        key, *inner = name.removeprefix(prefix or "").split(".")
        if prefix and key in CHANGEABLE and len(inner) < 2 and not options.values[name][0].startswith("{"):
            value = typed(options.text(name, _OVERRIDES) or "")
            others = overrides[key] if isinstance(overrides.get(key), dict) else {}
            overrides[key] = others | {inner[0]: value} if inner else value
    options.draft.set(_OVERRIDES, overrides)
