"""Imports verl's LoRA settings, which have other names and defaults for FSDP and for Megatron."""

from vime.importers.names import shape_by_name
from vime.importers.verl.overrides import MODEL, Overrides, hydra_list

_KEY = "train.lora"
_MLP = ("gate_proj", "up_proj", "down_proj")
# Megatron's modules, each with the Hugging Face modules that it computes.
_MODULES = {
    "linear_qkv": ("q_proj", "k_proj", "v_proj"),
    **{f"linear_{part}": (f"{part}_proj",) for part in "qkv"},
    "linear_proj": ("o_proj",),
    "linear_fc1": ("gate_proj", "up_proj"),
    "linear_fc1_gate": ("gate_proj",),
    "linear_fc1_up": ("up_proj",),
    "linear_fc2": ("down_proj",),
}
_MEGATRONS_TARGETS = "[linear_qkv,linear_proj,linear_fc1,linear_fc2]"
# Settings that vime has at one value only.
_FIXED = {"lora.dropout": (0, "vime's adapters have no dropout"), "lora.lora_B_init_method": ("zero", "B starts at 0")}


def import_lora(options: Overrides, is_megatron: bool) -> None:
    """Imports `train.lora`. `model.path` must be in the draft already."""
    megatrons, fsdps = f"{MODEL}.lora.rank", f"{MODEL}.lora_rank"
    rank, other = (megatrons, fsdps) if is_megatron else (fsdps, megatrons)
    if options.peek(other, 0) and not options.peek(rank, 0):
        options.refuse(other, f"this trainer reads {rank} instead")
    if not options.peek(rank, 0):
        return
    options.copy(rank, f"{_KEY}.rank")
    alpha, default = (f"{MODEL}.lora.alpha", 32) if is_megatron else (f"{MODEL}.lora_alpha", 16)
    options.copy(alpha, f"{_KEY}.alpha", default)
    section = f"{MODEL}.lora" if is_megatron else MODEL
    targets = (_megatron_targets if is_megatron else _fsdp_targets)(options, name := f"{section}.target_modules")
    options.draft.set(f"{_KEY}.targets", targets)
    shape = shape_by_name(options.draft)
    if shape and shape.num_experts and (targets is None or set(targets) & set(_MLP)):
        options.draft.account(f"{name} on a model with experts", "unsupported", "vime adapts no routed experts")
    for name in (f"{section}.exclude_modules", f"{MODEL}.target_parameters"):
        if options.peek(name, "[]") != "[]":
            options.refuse(name, f"{_KEY}.targets lists linear layers by name")
    options.drop("vime merges the adapters for the engines", f"{MODEL}.lora.merge")


def _fsdp_targets(options: Overrides, name: str) -> list[str] | None:
    text = options.text(name, f"{_KEY}.targets") or "all-linear"
    if text != "all-linear" and not text.startswith("["):
        options.refuse(name, f"{_KEY}.targets takes names, and not a pattern")
    return hydra_list(text) if text.startswith("[") else None


def _megatron_targets(options: Overrides, name: str) -> list[str] | None:
    modules = hydra_list(options.text(name, f"{_KEY}.targets") or _MEGATRONS_TARGETS)
    if fused := [module for module in modules if len(_MODULES.get(module, ())) > 1]:
        reason = "Megatron gives the projections of a fused layer one adapter, and vime gives each its own"
        options.draft.account(f"LoRA on {' and '.join(fused)}", "unsupported", reason)
    if options.value(kind := f"{MODEL}.lora.type", _KEY, "lora") not in ("lora", "canonical_lora"):
        options.refuse(kind, "vime has plain LoRA")
    for setting, (value, reason) in _FIXED.items():
        if options.value(f"{MODEL}.{setting}", _KEY, value) != value:
            options.refuse(f"{MODEL}.{setting}", reason)
    if options.value(f"{MODEL}.lora.lora_A_init_method", _KEY, "xavier") != "kaiming":
        options.draft.notes.append("vime starts an adapter's A as PEFT does (Kaiming). verl's default is Xavier.")
    if not set(modules) <= _MODULES.keys():
        options.refuse(name, f"import knows {', '.join(_MODULES)}")
        return None
    return [target for module in modules for target in _MODULES[module]]
