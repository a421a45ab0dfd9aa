"""Writes the `algorithm` section in its shortest form, for settings that were imported from either framework."""

from typing import Any

from vime.importers.draft import Draft
from vime.importers.options import Options, is_number
from vime.spec.models.algorithm import preset
from vime.spec.models.training import Optimizer

CORRECTION, DYNAMIC_SAMPLING, OVERLONG = (f"algorithm.{key}" for key in ("correction", "dynamic_sampling", "overlong"))
_CLIP = 0.2  # both frameworks' default
_ROUNDS_FOR_NO_LIMIT = 100
_PRESET_KEYS = ("advantage", "policy_loss", "loss_average", "clip_low", "clip_high")
# Settings that are in the units of the loss or of its gradient, with vime's defaults.
_LOSS_UNITS: dict[str, float] = {
    "algorithm.kl_loss_coef": 0,
    "algorithm.entropy_coef": 0,
    "train.optimizer.clip_grad": Optimizer().clip_grad,
    "train.optimizer.eps": Optimizer().eps,
}


def import_clip_range(options: Options, low_name: str, high_name: str, low: Any = _CLIP, high: Any = None) -> None:
    """Imports the clip range. `low` and `high` are the defaults. Without `high`, the upper side follows the lower."""
    low = options.copy(low_name, "algorithm.clip_low", low)
    options.copy(high_name, "algorithm.clip_high", low if high is None else high)
    if is_number(low) and low > 1:
        options.draft.set("algorithm.clip_low", 1, f"no lower limit, as with the script's {low}")


def import_dual_clip(options: Options, name: str, default: float | None = None) -> None:
    """Imports dual clipping where it can act. The batches must be in the draft already."""
    if "train.samples_per_update" in options.draft.settings:
        options.copy(name, "algorithm.dual_clip", default)
    else:
        options.drop("with one update a step, every ratio is 1", name)


def set_unlimited_rounds(options: Options) -> None:
    options.draft.set(f"{DYNAMIC_SAMPLING}.max_rounds", _ROUNDS_FOR_NO_LIMIT, f"{options.framework} has no limit")


def set_no_correction(options: Options) -> None:
    """Turns the correction off where it would be on by default."""
    if options.draft.settings.get("train.overlap"):
        options.draft.set(CORRECTION, False, "as in the script; true corrects for the older weights")


def has_unnormalized_advantage(draft: Draft) -> bool:
    return draft.settings.get("algorithm.advantage") in ("centered", "leave_one_out")


def match_signed_rewards(draft: Draft) -> None:
    """Keeps the updates of a script whose rewards are -1 and 1, where vime's scorer gives 0 and 1.

    Differences between rewards are halved, so the length penalty must be too. Normalized advantages then stay the
    same. Other advantages are halved, and with them the policy term. AdamW makes the same updates if the loss's
    other terms, the gradient's limit and eps are halved as well.
    """
    why = "halved: rewards are 0 and 1 here, and -1 and 1 in the script"
    halved = {f"{OVERLONG}.penalty": 0} | (_LOSS_UNITS if has_unnormalized_advantage(draft) else {})
    for key, default in halved.items():
        if is_number(value := draft.settings.get(key, default)) and value:
            draft.unset(key)
            draft.set(key, value / 2, why)
        elif value:
            draft.comments[key] = "halve the script's value: rewards are 0 and 1 here, and -1 and 1 there"


def use_preset(draft: Draft) -> None:
    """Sets `algorithm.name` to the preset that the settings amount to, and removes the keys that repeat it."""
    name = _preset_name(draft)
    draft.set("algorithm.name", name)
    defaults = preset(name)
    repeated = {key for key in _PRESET_KEYS if draft.settings.get(f"algorithm.{key}") == getattr(defaults, key)}
    if "clip_low" not in repeated:  # under grpo, clip_high would follow it
        repeated.discard("clip_high")
    for key in repeated:
        draft.unset(f"algorithm.{key}")
    for key in (CORRECTION, DYNAMIC_SAMPLING):
        is_implied = draft.settings.get("train.overlap") if key == CORRECTION else name == "dapo"
        has_details = any(inner.startswith(f"{key}.") for inner in draft.settings)
        if draft.settings.get(key) is True and (is_implied or has_details):
            draft.unset(key)


def _preset_name(draft: Draft) -> str:
    advantage, loss, average = (draft.settings.get(f"algorithm.{key}") for key in _PRESET_KEYS[:3])
    if loss in ("gspo", "cispo", "sapo"):
        return str(loss)
    if advantage == "leave_one_out":
        return "rloo"
    if (advantage, average) == ("centered", "constant"):
        return "dr_grpo"
    return "dapo" if average == "token" and draft.has(DYNAMIC_SAMPLING) and draft.has(OVERLONG) else "grpo"
