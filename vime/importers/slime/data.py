"""Imports train.py's flags for the training data and the reward."""

from vime.importers.options import Options, json_or_typed
from vime.spec.backends.upstream import REWARDS
from vime.spec.loading.placeholders import placeholder


def import_data(options: Options) -> None:
    draft = options.draft
    draft.set("data.path", options.text("--prompt-data", "data.path") or placeholder("the prompts' file"))
    draft.set("data.shuffle", options.switch("--rollout-shuffle", "data.shuffle"), options.if_default())
    if not options.switch("--apply-chat-template", "data.chat_template"):
        draft.set("data.chat_template", False, options.if_default())
        options.drop("it needs --apply-chat-template", "--apply-chat-template-kwargs")
    elif text := options.text("--apply-chat-template-kwargs", "data.chat_template"):
        draft.set("data.chat_template", json_or_typed(text) or True)
    seed = options.copy("--seed", "seed") if "--seed" in options else options.copy("--rollout-seed", "seed")
    if options.value("--rollout-seed", "seed", seed) != seed:
        options.drop("vime has one seed, and takes --seed", "--rollout-seed")


def import_reward(options: Options) -> None:
    draft, kind = options.draft, options.text("--rm-type", "reward")
    if function := options.text("--custom-rm-path", "reward.function"):
        draft.set("reward.function", function)
        options.drop("--custom-rm-path takes its place", "--rm-type --rm-url")
        _reward_key(options)
    elif kind == "remote_rm":
        draft.set("reward.url", options.text("--rm-url", "reward.url") or placeholder("the service's URL"))
        _reward_key(options)
    elif kind in REWARDS:
        draft.set("reward", kind)
        if kind == "dapo" and options.peek("--reward-key") in ("score", "acc"):
            options.mark_mapped("--reward-key", "reward")
            options.drop("an evaluation reports the share of right answers", "--eval-reward-key")
    else:
        draft.set("reward", placeholder("a scorer's name, or {function: my.module.score}"))
        if kind:
            options.refuse("--rm-type", "vime has no such scorer")


def _reward_key(options: Options) -> None:
    """vime takes a map's `reward`, or else its `score`. Upstream's train.py takes the flag itself."""
    if not options.draft.is_upstream and options.peek("--reward-key") in ("reward", "score"):
        options.mark_mapped("--reward-key", "reward")
