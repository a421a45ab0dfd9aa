"""Imports verl's advantage, policy loss, KL term and importance sampling correction."""

from vime.importers.algorithm import (
    CORRECTION,
    import_clip_range,
    import_dual_clip,
    match_signed_rewards,
    set_no_correction,
    use_preset,
)
from vime.importers.options import is_number, typed
from vime.importers.verl.dapo import import_dynamic_sampling, import_length_penalty
from vime.importers.verl.overrides import ACTOR, ROLLOUT, Overrides
from vime.importers.verl.reward import match_signed_cases
from vime.spec.loading.placeholders import has_placeholder, placeholder

_ADVANTAGES = {
    "grpo": "normalized",
    "grpo_vectorized": "normalized",
    "rloo": "leave_one_out",
    "rloo_vectorized": "leave_one_out",
}
_LOSSES = {"vanilla": "ppo", "gspo": "gspo", "cispo": "cispo", "sapo": "sapo"}
_LOSS_AVERAGES = {"token-mean": "token", "seq-mean-token-mean": "sample", "seq-mean-token-sum-norm": "constant"}
_KL_TYPES = {"low_var_kl": "low_var_kl", "k3": "low_var_kl", "kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2"}
# With `+`, an estimate has the gradient of k2.
_KL_TYPES |= dict.fromkeys(("low_var_kl+", "k3+", "kl+", "k1+"), "k2")
_LEVELS = {"token": "token", "sequence": "sequence"}
_AVERAGE = "algorithm.loss_average"
_ROLLOUT_CORRECTION = "algorithm.rollout_correction"
_WEIGHT_SETTINGS = f"{_ROLLOUT_CORRECTION}.rollout_is* algorithm.rollout_is* {ACTOR}.tis_imp_ratio_cap"


def import_algorithm(options: Overrides) -> None:
    """Imports `algorithm`. The reward, the batches, `train.overlap` and the optimizer must be in the draft already."""
    if options.early_key:
        options.draft.notes.append(
            f"{options.early_key} marks verl 0.3 or earlier, so the spec has those defaults: one clip, no dual "
            "clipping, and an entropy bonus. A fork may have changed more."
        )
    for part in (
        _advantage,
        _kl_term,
        _kl_in_reward,
        _policy_loss,
        _correction,
        import_length_penalty,
        import_dynamic_sampling,
    ):
        part(options)
    if (draft := options.draft).settings.get("reward") == "dapo":
        match_signed_rewards(draft)
    match_signed_cases(draft)
    use_preset(draft)


def _advantage(options: Overrides) -> None:
    estimator, divides, key = "algorithm.adv_estimator", "algorithm.norm_adv_by_std_in_grpo", "algorithm.advantage"
    if estimator not in options:
        options.draft.account(f"{estimator}=gae", "unsupported", "verl's default has a critic, and vime has none")
    elif options.peek(estimator) == "gae":
        options.refuse(estimator, "vime has no critic")
    if options.choose(estimator, key, _ADVANTAGES, "grpo") == "leave_one_out":
        options.drop("RLOO never divides by the deviation", divides)
    elif not options.is_on(divides, key, True):
        options.draft.set(key, "centered")


def _kl_term(options: Overrides) -> None:
    options.copy(f"{ACTOR}.entropy_coeff", "algorithm.entropy_coef", 0.001 if options.early_key else 0)
    is_on = options.value(f"{ACTOR}.use_kl_loss", "algorithm.kl_loss_coef", False)
    if is_on is True and options.copy(f"{ACTOR}.kl_loss_coef", "algorithm.kl_loss_coef", 0.001) != 0:
        options.choose(f"{ACTOR}.kl_loss_type", "algorithm.kl_type", _KL_TYPES, "low_var_kl")
        if (path := "actor_rollout_ref.ref.model.path") in options:
            options.draft.set("model.reference", options.paths(path, "model.reference")[0])
        for backend in ("fsdp_config", "veomni", "torchtitan", "megatron"):
            options.copy(f"actor_rollout_ref.ref.{backend}.param_offload", "train.offload.reference")
        return
    if not isinstance(is_on, bool):
        options.draft.set("algorithm.kl_loss_coef", placeholder("the KL term's weight, or 0"))
    options.drop("there is no KL term", "*.actor.kl_loss_* actor_rollout_ref.ref.*")


def _kl_in_reward(options: Overrides) -> None:
    """Before verl 0.4 there was no switch: without use_kl_loss, the KL was subtracted from the reward."""
    name = "algorithm.kl_ctrl.kl_coef"
    has_switch = "algorithm.use_kl_in_reward" in options or options.peek(f"{ACTOR}.use_kl_loss") is True
    if has_switch or options.peek(name) == 0:
        return
    if options.early_key:
        reason = "early verl subtracts this KL penalty from the reward; algorithm.kl_loss_coef is the nearest"
        options.refuse(name, reason, 0.001)
    elif name in options:
        options.draft.notes.append(f"Before verl 0.4, {name} put a KL penalty in the reward. There is none here.")


def _policy_loss(options: Overrides) -> None:
    loss = options.choose(f"{ACTOR}.policy_loss.loss_mode", "algorithm.policy_loss", _LOSSES, "vanilla")
    if loss == "sapo":
        _sapo(options)
        return
    options.drop("only SAPO reads it", "*.tau_pos *.tau_neg")
    _clip_range(options)
    if loss == "ppo":
        import_dual_clip(options, f"{ACTOR}.clip_ratio_c", None if options.early_key else 3)
    else:
        options.drop("only verl's vanilla loss reads it", f"{ACTOR}.clip_ratio_c")
    if _loss_average(options) not in ("sample", None) and loss == "gspo":
        options.draft.notes.append(
            f"Before verl 0.9.1, GSPO always averaged over samples, as its paper does. For that, remove {_AVERAGE}."
        )


def _clip_range(options: Overrides) -> None:
    both, sides = f"{ACTOR}.clip_ratio", (f"{ACTOR}.clip_ratio_low", f"{ACTOR}.clip_ratio_high")
    # Since 0.4, verl's config sets both sides, so clip_ratio counts only for a side that is set to null.
    options.drop("clip_ratio_low and clip_ratio_high take its place, in verl too", both)
    follows = [side in options.nulls or (options.early_key and side not in options) for side in sides]
    low, high = (options.value(both, "algorithm", 0.2) if each else 0.2 for each in follows)
    if options.peek(both, 0.2) != 0.2 and not any(follows) and not any(side in options for side in sides):
        options.draft.notes.append(
            f"clip_ratio={options.peek(both)} was not applied, since verl 0.4 and later ignore it. If the script is "
            "for an earlier verl, set algorithm.clip_low and algorithm.clip_high to it."
        )
    import_clip_range(options, *sides, low, high)
    for key, is_following in zip(("algorithm.clip_low", "algorithm.clip_high"), follows, strict=True):
        if is_following and both in options:
            options.draft.comments[key] = "from clip_ratio"


def _loss_average(options: Overrides) -> str | None:
    draft, factor = options.draft, f"{ACTOR}.loss_scale_factor"
    average = options.choose(f"{ACTOR}.loss_agg_mode", _AVERAGE, _LOSS_AVERAGES, "token-mean")
    if average != "constant":
        options.drop("only seq-mean-token-sum-norm reads it", factor)
    elif factor not in options:
        draft.notes.append(
            "Without loss_scale_factor, verl divides the loss by the length that responses are padded to, which can "
            "be below the limit. vime divides by rollout.max_response_tokens."
        )
    elif options.value(factor, _AVERAGE) != draft.settings["rollout.max_response_tokens"]:
        options.refuse(factor, "vime's constant is rollout.max_response_tokens")
    return average


def _sapo(options: Overrides) -> None:
    draft = options.draft
    options.drop("SAPO does not clip", f"{ACTOR}.clip_ratio*")
    for name, default in (("tau_pos", 1), ("tau_neg", 1.05)):
        tau = options.copy(f"{ACTOR}.{name}", f"algorithm.sapo.{name}", default)
        # verl's own examples set these.
        options.drop("verl reads the actor's tau_pos and tau_neg instead", misplaced := f"{ACTOR}.policy_loss.{name}")
        if options.peek(misplaced, tau) != tau:
            draft.notes.append(f"verl does not read {misplaced}, so {name} is {tau} here too.")
    options.drop("verl's SAPO always averages over samples", f"{ACTOR}.loss_agg_mode {ACTOR}.loss_scale_factor")
    has_other_terms = draft.has("algorithm.kl_loss_coef") or draft.has("algorithm.entropy_coef")
    if has_other_terms and (mode := options.peek(f"{ACTOR}.loss_agg_mode", "token-mean")) != "seq-mean-token-mean":
        draft.notes.append(f"verl averages SAPO's KL and entropy terms by {mode}. vime averages them over samples.")


def _bypasses_by_default(options: Overrides) -> bool:
    return options.loop in ("one_step_off", "fully_async")


def _correction(options: Overrides) -> None:
    if _bypasses_by_default(options):
        options.drop("bypass_mode has taken its place", f"{ACTOR}.use_rollout_log_probs")
    if options.is_on(f"{_ROLLOUT_CORRECTION}.bypass_mode", CORRECTION, default=_bypasses_by_default(options)):
        _bypass_mode(options)
        return
    options.drop("it needs bypass_mode", f"{_ROLLOUT_CORRECTION}.loss_type")
    if options.peek(f"{ROLLOUT}.calculate_log_probs") is False:
        options.drop("without calculate_log_probs, verl computes no weights", _WEIGHT_SETTINGS)
    elif _weights(options) or _weights_of_verl_0_6(options) or _weights_before_verl_0_6(options):
        options.draft.set(CORRECTION, True)
        return
    else:
        options.drop("importance sampling is off", _WEIGHT_SETTINGS)
    set_no_correction(options)


def _bypass_mode(options: Overrides) -> None:
    """Approximates the mode in which the engine's probabilities are PPO's old ones.

    Both it and a correction by token weight the gradient by trainer / engine. They differ in where they clip.
    """
    options.draft.set(CORRECTION, True, "the nearest to bypass_mode")
    if options.peek(f"{_ROLLOUT_CORRECTION}.loss_type", "ppo_clip") == "ppo_clip":
        options.drop("bypass_mode applies no weights to the clipped loss", _WEIGHT_SETTINGS)
    if _bypasses_by_default(options):
        options.draft.notes.append(
            "verl's bypass_mode, the default of this loop, clips the ratio to the engine's probabilities. vime clips "
            "the ratio to the trainer's, and corrects for the older weights by truncated importance sampling."
        )
    else:
        reason = "vime clips the ratio to the trainer's probabilities; algorithm.correction is the nearest"
        options.refuse(f"{_ROLLOUT_CORRECTION}.bypass_mode", reason)


def _weights(options: Overrides) -> bool:
    level, threshold = f"{_ROLLOUT_CORRECTION}.rollout_is", f"{_ROLLOUT_CORRECTION}.rollout_is_threshold"
    if level not in options:
        return False
    options.choose(level, f"{CORRECTION}.level", _LEVELS, "token")
    limits = options.text(threshold, CORRECTION) or "2"
    # One number truncates. Two, as in 0.5_5.0, mask.
    low, _, high = ("", "", limits) if has_placeholder(limits) else limits.rpartition("_")
    if low:
        options.draft.set(f"{CORRECTION}.mode", "mask")
        options.draft.set(f"{CORRECTION}.low", typed(low))
    options.draft.set(f"{CORRECTION}.high", typed(high))
    return True


def _weights_of_verl_0_6(options: Overrides) -> bool:
    draft, switch = options.draft, "algorithm.rollout_is"
    if f"{switch}_threshold" not in options or not options.is_on(switch, CORRECTION):
        return False
    high = options.copy(f"{switch}_threshold", f"{CORRECTION}.high")
    options.choose(f"{switch}_level", f"{CORRECTION}.level", _LEVELS, "token")
    modes = {"truncate": "truncate", "mask": "mask"}
    if options.choose(f"{switch}_mode", f"{CORRECTION}.mode", modes, "truncate") == "mask":
        inverse = 1 / high if is_number(high) and high else placeholder("1 / high")
        options.copy(f"{switch}_threshold_lower", f"{CORRECTION}.low", inverse)
    else:
        options.drop("only a mask has a lower limit", f"{switch}_threshold_lower")
    if (veto := f"{switch}_veto_threshold") not in options and veto not in options.nulls:
        draft.notes.append("verl 0.6 also drops a response in which a token's weight is below 1e-4. vime keeps it.")
    return True


def _weights_before_verl_0_6(options: Overrides) -> bool:
    cap = options.peek(name := f"{ACTOR}.tis_imp_ratio_cap", -1)
    if is_number(cap) and cap <= 0:
        return False
    options.copy(name, f"{CORRECTION}.high")
    return True
