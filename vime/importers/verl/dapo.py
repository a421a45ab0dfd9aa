"""Imports DAPO's two additions to verl's loop: the group filter and the length penalty."""

from vime.importers.algorithm import DYNAMIC_SAMPLING, OVERLONG, set_unlimited_rounds
from vime.importers.options import computed, is_number
from vime.importers.verl.overrides import Overrides
from vime.spec.loading.placeholders import placeholder

_FILTER, _GENERATED = "algorithm.filter_groups", "data.gen_batch_size"
_METRICS_BEFORE_PENALTY = ("acc", "score")
_METRICS_AFTER_PENALTY = ("reward", "seq_reward", "seq_final_reward")
# Where versions keep the buffer's settings and the length at which it ends. verl prefers the legacy names.
_BUFFERS = {
    "reward_model.reward_kwargs.overlong_buffer_cfg": "reward_model.reward_kwargs.max_resp_len",
    "reward.reward_kwargs.overlong_buffer_cfg": "reward.reward_kwargs.max_resp_len",
    "reward_model.overlong_buffer": "data.max_response_length",
}
_MANAGERS = ("reward_model.reward_manager", "reward.reward_manager.name")


def import_dynamic_sampling(options: Overrides) -> None:
    """Imports `algorithm.filter_groups`. The length penalty must be in the draft already."""
    draft, is_recipe = options.draft, options.loop in ("dapo", "dapo_queue")
    if not options.is_on(f"{_FILTER}.enable", DYNAMIC_SAMPLING):
        options.drop("groups are not filtered", f"{_FILTER}.*")
    elif not is_recipe and not options.has_v1_loop:
        options.drop("this loop of verl's does not read it", f"{_FILTER}.*")
        draft.notes.append(f"This loop of verl's ignores {_FILTER}, so there is no dynamic sampling here either.")
    else:
        draft.set(DYNAMIC_SAMPLING, True)
        _metric(options)
        (_rounds_of_the_recipe if is_recipe else _rounds_of_main_ppo)(options)
        return
    if _GENERATED in options.unread() and options.peek(_GENERATED) == draft.settings["rollout.prompts_per_step"]:
        options.drop("it equals data.train_batch_size", _GENERATED)


def _metric(options: Overrides) -> None:
    metric = options.text(name := f"{_FILTER}.metric", DYNAMIC_SAMPLING) or "reward"
    if metric in _METRICS_AFTER_PENALTY and options.draft.has(OVERLONG):
        options.refuse(name, "it includes the length penalty, and vime filters by the reward before that", metric)
    elif metric not in (*_METRICS_BEFORE_PENALTY, *_METRICS_AFTER_PENALTY):
        options.refuse(name, f"vime filters by the reward, or by {DYNAMIC_SAMPLING}.function")
    elif metric == "acc" and options.draft.has("reward.function"):
        options.draft.notes.append(
            f"Groups are filtered by the function's score. If its acc differs, write {DYNAMIC_SAMPLING}.function."
        )


def _rounds_of_the_recipe(options: Overrides) -> None:
    """Imports the limit on a step's prompts. verl counts batches of gen_batch_size, and vime of a step's size."""
    draft, key = options.draft, f"{DYNAMIC_SAMPLING}.max_rounds"
    prompts = draft.settings["rollout.prompts_per_step"]
    generated, batches = (
        options.value(_GENERATED, key, prompts),
        options.value(f"{_FILTER}.max_num_gen_batches", key, 0),
    )
    if is_number(batches) and batches <= 0:
        set_unlimited_rounds(options)
    else:
        rounds = computed("the rounds of a step", lambda n, a, b: -(-n * a // b), batches, generated, prompts)
        draft.set(key, rounds, f"{batches} batches of {generated} prompts")
    draft.notes.append("verl discards the groups beyond a step's need. vime returns their rows to the data.")


def _rounds_of_main_ppo(options: Overrides) -> None:
    draft = options.draft
    set_unlimited_rounds(options)
    options.drop("main_ppo ignores it when it filters groups", f"{_GENERATED} {_FILTER}.max_num_gen_batches")
    options.drop("vime draws as many prompts as the step still needs", f"{_FILTER}.max_inflight_gen_batches")
    draft.notes.append(f"main_ppo reads {_FILTER} only since verl 0.9. Before that, it trained on every group.")
    if "train.epochs" in draft.settings:
        draft.notes.append("Filtered rows count towards train.epochs, and not towards main_ppo's. Steps will be fewer.")


def import_length_penalty(options: Overrides) -> None:
    draft = options.draft
    buffer = next((name for name in _BUFFERS if options.peek(f"{name}.enable", False) is not False), None)
    if buffer is None or not options.is_on(f"{buffer}.enable", OVERLONG):
        return
    default = "dapo" if any(name.startswith("dapo") for name in options.configs) else "naive"
    if next((options.peek(name) for name in _MANAGERS if name in options), default) == "naive":
        options.drop("only the reward manager dapo reads it", f"{buffer}.*")
        draft.notes.append("verl's length penalty needs the reward manager dapo, so there is none here either.")
        return
    _buffer(options, buffer)


def _buffer(options: Overrides, buffer: str) -> None:
    draft, limit = options.draft, options.draft.settings["rollout.max_response_tokens"]
    tokens, penalty = options.require(f"{buffer}.len", OVERLONG), options.value(f"{buffer}.penalty_factor", OVERLONG, 0)
    name = _BUFFERS[buffer]
    end = options.peek(name, 512) if name.startswith("data.") else options.value(name, OVERLONG, limit)
    comment = ""
    if end != limit:  # the same start and slope, in a buffer that ends at the limit
        comment = f"the script's buffer of {tokens} ends at {end}"
        if all(map(is_number, (limit, tokens, penalty, end))) and tokens > 0:
            kept = max(tokens + limit - end, 0)
            tokens, penalty = kept, penalty * kept / tokens
        else:
            tokens, penalty = placeholder("the tokens before the limit"), placeholder("the penalty at the limit")
    if penalty == 0:
        options.drop("the penalty is 0 for every length up to the limit", f"{buffer}.*")
        return
    draft.set(f"{OVERLONG}.buffer_tokens", tokens, comment)
    draft.set(f"{OVERLONG}.penalty", penalty)
