"""Imports train.py's flags for the advantage, the loss, the correction and dynamic sampling."""

from vime.importers.algorithm import (
    CORRECTION,
    DYNAMIC_SAMPLING,
    import_clip_range,
    import_dual_clip,
    match_signed_rewards,
    set_no_correction,
    set_unlimited_rounds,
    use_preset,
)
from vime.importers.options import Options

_LOSSES = {"grpo": "ppo", "gspo": "gspo", "cispo": "cispo"}
# The ends of dotted paths, which start with `slime` or with `vime`.
_ICEPOP = ".backends.megatron_utils.loss.icepop_function"
_REWARDS_DIFFER = ".filter_hub.dynamic_sampling_filters.check_reward_nonzero_std"


def import_algorithm(options: Options) -> None:
    """Imports `algorithm`. The reward, `train.overlap` and the optimizer must be in the draft already."""
    draft = options.draft
    import_clip_range(options, "--eps-clip", "--eps-clip-high")
    is_per_token = options.switch("--calculate-per-token-loss", "algorithm.loss_average")
    average = "token" if is_per_token else "sample"
    draft.set("algorithm.loss_average", average, options.if_default("--calculate-per-token-loss"))
    _kl_term(options)
    if not draft.is_upstream:
        for part in (_policy_loss, _correction, _dynamic_sampling):
            part(options)
        if options.switch("--disable-grpo-std-normalization", "algorithm.advantage"):
            draft.set("algorithm.advantage", "centered")
        if draft.settings.get("reward") == "dapo" and options.peek("--reward-key") == "score":
            match_signed_rewards(draft)
    elif options.peek("--advantage-estimator") == "gspo":
        options.choose("--advantage-estimator", "algorithm.policy_loss", _LOSSES, "grpo")
    use_preset(draft)


def _kl_term(options: Options) -> None:
    if "--use-kl-loss" in options and options.copy("--kl-loss-coef", "algorithm.kl_loss_coef", 0) != 0:
        options.switch("--use-kl-loss", "algorithm.kl_loss_coef")
        options.copy("--kl-loss-type", "algorithm.kl_type", "k1")
    else:
        options.drop("the KL term needs both --use-kl-loss and a coefficient above 0", "--use-kl-loss --kl-loss-*")
        if options.peek("--kl-loss-coef", 0) != 0:
            options.draft.notes.append(
                "--kl-loss-coef has no effect without --use-kl-loss, so there is no KL term here either."
            )
    options.drop("GRPO's advantages do not read it", "--kl-coef --gamma --lambd")


def _policy_loss(options: Options) -> None:
    if options.choose("--advantage-estimator", "algorithm.policy_loss", _LOSSES, "grpo") == "cispo":
        options.drop("CISPO has no dual clipping, in slime either", "--eps-clip-c")
    elif any(flag.startswith("--vllm-") for flag in options.values):
        options.drop(
            "upstream's train.py does not pass it to its loss; algorithm.dual_clip would apply it", "--eps-clip-c"
        )
    else:
        import_dual_clip(options, "--eps-clip-c")


def _correction(options: Options) -> None:
    draft = options.draft
    if options.switch("--use-tis", CORRECTION):
        draft.set(CORRECTION, True)
        options.copy("--tis-clip-low", f"{CORRECTION}.low", 0)
        options.copy("--tis-clip", f"{CORRECTION}.high", 2)
        if str(options.peek("--custom-tis-function-path")).endswith(_ICEPOP):
            options.text("--custom-tis-function-path", f"{CORRECTION}.mode")
            draft.set(f"{CORRECTION}.mode", "mask")
        return
    options.drop("it needs --use-tis", "--tis-clip --tis-clip-low")
    if "--use-rollout-logprobs" in options:
        draft.set(CORRECTION, True, "the nearest to --use-rollout-logprobs")
    else:
        set_no_correction(options)


def _dynamic_sampling(options: Options) -> None:
    draft, flag, size = options.draft, "--dynamic-sampling-filter-path", "--over-sampling-batch-size"
    if not (path := options.text(flag, DYNAMIC_SAMPLING)):
        if options.peek(size) == options.peek("--rollout-batch-size"):
            options.drop("it equals --rollout-batch-size, so nothing more is generated", size)
        return
    set_unlimited_rounds(options)
    options.drop("vime draws as many prompts as the step still needs", size)
    draft.notes.append(
        f"{options.framework} fills a step with the groups that finish first, and discards the rest. "
        "vime takes groups in the order of their rows, so that short responses are not favoured."
    )
    if path.endswith(f"{_REWARDS_DIFFER}_with_fallback"):
        options.refuse(flag, "vime never fills a step with groups whose rewards are equal")
    elif not path.endswith(_REWARDS_DIFFER):
        draft.set(f"{DYNAMIC_SAMPLING}.function", path, "must take `args` and `samples`, and return true or false")
