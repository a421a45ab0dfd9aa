"""Imports verl's reward: a function of the user's, or the scorer that a row's data_source selects."""

import posixpath
import re
from typing import Any

from vime.importers.algorithm import OVERLONG, has_unnormalized_advantage
from vime.importers.draft import Draft
from vime.importers.verl.overrides import Overrides
from vime.spec.loading.placeholders import has_placeholder, placeholder

# The values of data_source for which verl has a scorer that vime has too. It also takes any that starts with aime.
_SCORER_BY_SOURCE = {
    "openai/gsm8k": "gsm8k",
    **dict.fromkeys(("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500"), "math"),
    **dict.fromkeys(("math_dapo", "math", "math_dapo_reasoning"), "dapo"),
}
# What the rows of verl's own files of these names select.
_SCORER_BY_FILE_NAME = {"gsm8k": "gsm8k", "dapo": "dapo", "aime": "dapo", "/math/": "math"}
_VERLS_OWN_FILE = re.compile(r"(^|/)((gsm8k|math)/[^/]+|(dapo[-_]math[-_]17k|aime[-_]?\d*)(/[^/]+|\.parquet))$")
_CUSTOM = ("reward.custom_reward_function", "custom_reward_function")


def import_reward(options: Overrides, paths: list[str]) -> None:
    draft, rewards = options.draft, {_reward_by_name(path) for path in paths}
    column = options.text("data.reward_fn_key", "reward.by") or "data_source"
    for section in _CUSTOM:
        if path := options.text(f"{section}.path", "reward.function"):
            _import_function(options, section, path)
            if column != "data_source":
                options.refuse("data.reward_fn_key", "a function gets the column data_source")
            return
        options.drop("it names no file", f"{section}.name")
    if len(rewards) == 1 and all(_VERLS_OWN_FILE.search(path.lower()) for path in paths):
        draft.set("reward", rewards.pop(), "assumed from the file's name: verl goes by each row's data_source")
    else:
        draft.set("reward.by", column, "as in verl; a row with another value is refused at the start")
        draft.set("reward.cases", dict(_SCORER_BY_SOURCE))


def _import_function(options: Overrides, section: str, path: str) -> None:
    draft, name = options.draft, options.text(f"{section}.name", "reward.function") or "compute_score"
    folder, file = posixpath.split(path)
    if path.startswith("pkg://"):
        module = path.removeprefix("pkg://").replace("/", ".")
    else:
        module = file.removesuffix(".py")
        draft.set("python_path", [options.nearby.absolute(folder.removeprefix("file://") or ".")])
        if "." in module or has_placeholder(module):
            module = placeholder(f"the module {file}, under a name without a dot")
    draft.set("reward.function", f"{module}.{name}")
    for unread in options.unread():
        if unread.startswith(f"{section}.reward_kwargs."):
            options.refuse(unread, "vime passes no further arguments; make it the parameter's default")


def reward_of_eval_set(options: Overrides, path: str) -> str | dict[str, Any] | None:
    """Returns an evaluation set's own reward, where the job's would not score it as verl does."""
    of_the_job = options.draft.settings.get("reward")
    if options.draft.has("reward.function"):
        return None
    if _VERLS_OWN_FILE.search(path.lower()):
        return reward if (reward := _reward_by_name(path)) != of_the_job else None
    column = options.peek("data.reward_fn_key", "data_source")
    return {"by": column, "cases": dict(_SCORER_BY_SOURCE)} if of_the_job else None


def _reward_by_name(path: str) -> str | None:
    nearest = "/" + "/".join(path.lower().split("/")[-2:])
    return next((reward for word, reward in _SCORER_BY_FILE_NAME.items() if word in nearest), None)


def match_signed_cases(draft: Draft) -> None:
    """Doubles the `dapo` cases where the scale matters, since verl's scorer gives -1 and 1, and vime's 0 and 1."""
    if draft.has("reward.cases") and (draft.has(OVERLONG) or has_unnormalized_advantage(draft)):
        doubled = {"sum": {"dapo": "dapo"}, "weights": {"dapo": 2}}
        cases = {value: doubled if case == "dapo" else case for value, case in _SCORER_BY_SOURCE.items()}
        draft.set("reward.cases", cases, "dapo is doubled, since verl's gives -1 and 1")
