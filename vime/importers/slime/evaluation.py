"""Imports `eval` from train.py's flags, or from the file of --eval-config."""

from typing import Any

from vime.importers.nearby import Nearby, below
from vime.importers.options import Options, import_top_k, typed
from vime.importers.shell.values import ScriptError
from vime.spec.backends.upstream import REWARDS

_CONFIG, _SETS = "--eval-config", "eval.data"
# The keys of a set in that file. Other keys are unsupported.
_SET_KEYS = {
    "path": "path",
    "input_key": "prompt_key",
    "label_key": "label_key",
    "rm_type": "reward",
    "n_samples_per_eval_prompt": "samples_per_prompt",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "max_response_len": "max_response_tokens",
}


def import_eval(options: Options, nearby: Nearby) -> None:
    draft = options.draft
    sets: dict[str, dict[str, Any]] = {}
    if "--eval-interval" in options:
        sets = _sets_of_file(options, nearby) if _CONFIG in options else _sets_of_flag(options)
    if not sets:
        options.drop("nothing is evaluated without both an interval and data", "--*eval-*")
        return
    flags = (("--eval-input-key", "prompt_key"), ("--eval-label-key", "label_key"))
    keys = {key: text for flag, key in flags if (text := options.text(flag, _SETS))}
    sets = {name: {"path": each["path"]} | keys | each for name, each in sets.items()}
    draft.set(_SETS, {name: each if len(each) > 1 else each["path"] for name, each in sets.items()})
    options.copy("--eval-interval", "eval.every")
    options.copy("--n-samples-per-eval-prompt", "eval.samples_per_prompt", 1)
    options.copy("--eval-temperature", "eval.temperature")
    options.copy("--eval-top-p", "eval.top_p")
    if not draft.is_upstream:
        import_top_k(options, "--eval-top-k", "eval.top_k")
    options.copy("--eval-max-response-len", "eval.max_response_tokens")
    draft.set("eval.at_start", not options.switch("--skip-eval-before-train", "eval.at_start"))


def _sets_of_flag(options: Options) -> dict[str, dict[str, Any]]:
    words = options.words("--eval-prompt-data", _SETS)
    words = ["aime", *words] if len(words) == 1 else words  # as train.py names a lone path
    if len(words) % 2:
        options.refuse("--eval-prompt-data", "these are not pairs of a name and a path")
    return {name: {"path": path} for name, path in zip(words[::2], words[1::2], strict=False)}


def _sets_of_file(options: Options, nearby: Nearby) -> dict[str, dict[str, Any]]:
    options.drop(f"{_CONFIG} takes its place", "--eval-prompt-data")
    try:
        if not (file := nearby.find(options.text(_CONFIG, _SETS) or "")):
            raise ScriptError("this file is not here")
        settings = {key.removeprefix("eval."): value for key, value in nearby.read(file).items() if value != "null"}
        labels = dict.fromkeys(key.partition(".")[0] for key in below("datasets.", settings))
        written = [{"name": at} | below("defaults.", settings) | below(f"datasets.{at}.", settings) for at in labels]
        if not written or not all("path" in each for each in written):
            raise ScriptError("it does not list datasets with paths")
    except ScriptError as error:
        options.refuse(_CONFIG, f"{error}; write its sets under eval.data")
        return {}
    sets = {each.pop("name"): each for each in written}
    return {name: kept for name, each in sets.items() if (kept := _set_of(options, name, each))}


def _set_of(options: Options, name: str, written: dict[str, str]) -> dict[str, Any]:
    if (scorer := written.get("rm_type")) not in (None, *REWARDS):
        options.draft.account(f"the set {name}, scored by {scorer}", "unsupported", "vime has no such scorer")
        return {}
    for key in sorted(written.keys() - _SET_KEYS.keys()):
        options.draft.account(f"{key} of the set {name}", "unsupported", "an evaluation set has no such setting")
    if "--custom-rm-path" in options:  # which train.py prefers
        written.pop("rm_type", None)
    known = ((_SET_KEYS[key], text) for key, text in written.items() if key in _SET_KEYS)
    return {key: text if key.endswith(("path", "_key")) else typed(text) for key, text in known}
