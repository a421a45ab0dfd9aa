"""Reads a verl command: which training loop it starts, and its Hydra overrides."""

import re
from typing import Literal

from vime.importers.draft import Draft
from vime.importers.launch import TrainingCommand
from vime.importers.options import Options
from vime.spec.loading.placeholders import has_placeholder, placeholder

MODEL, ACTOR, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("model", "actor", "rollout"))

Loop = Literal["ppo", "dapo", "one_step_off", "fully_async"]
# By the end of the module's name. The asynchronous loops are under `recipe` or `verl.experimental`.
_LOOPS: dict[str, Loop] = {
    "verl.trainer.main_ppo": "ppo",
    "recipe.dapo.main_dapo": "dapo",
    ".one_step_off_policy.main_ppo": "one_step_off",
    ".fully_async_policy.fully_async_main": "fully_async",
}
_ASYNC_CONFIGS = r"(one_step_off_|fully_async_)?ppo"
_CONFIGS: dict[Loop, str] = {
    "ppo": "ppo",
    "dapo": "ppo|dapo",
    "one_step_off": _ASYNC_CONFIGS,
    "fully_async": _ASYNC_CONFIGS,
}


class Overrides(Options):
    """The overrides, with the loop and the config file that decide their defaults."""

    def __init__(self, draft: Draft, launch: TrainingCommand) -> None:
        loop = next((loop for end, loop in _LOOPS.items() if launch.entry.endswith(end)), None)
        self.loop: Loop = loop or "ppo"
        values, config = _read_words(draft, launch.arguments)
        self.config = config or ("dapo_trainer" if loop == "dapo" else "ppo_trainer")
        self.nulls = {name for name, value in values.items() if value == "null"}
        for name in filter(self.nulls.__contains__, values):
            draft.account(name, "derived", "null leaves it to the default")
        super().__init__(draft, {name: [value] for name, value in values.items() if name not in self.nulls}, "verl")
        if loop is None:
            draft.account(launch.entry, "unsupported", "its loop and its defaults are not those of verl's main_ppo")
        if not re.fullmatch(f"({_CONFIGS[self.loop]})_(megatron_)?trainer", self.config):
            draft.account(f"--config-name={self.config}", "unsupported", "the settings in this file are not read")

    @property
    def is_async(self) -> bool:
        return self.loop in ("one_step_off", "fully_async")

    def is_on(self, name: str, key: str, default: bool = False) -> bool:
        """Reads a switch. One whose value is unknown is reported, and taken as its default."""
        value = self.value(name, key, default)
        if value in (True, False):
            return bool(value)
        self.refuse(name, "this is neither true nor false; a variable can be given with --env")
        return default

    def paths(self, name: str, key: str) -> list[str]:
        """Reads a list of paths. verl expands a leading `~` itself."""
        paths = hydra_list(self.text(name, key) or "") or [placeholder(f"the path that {name} would have")]
        return [placeholder("$HOME") + path[1:] if path.startswith("~/") else path for path in paths]


def hydra_list(text: str) -> list[str]:
    items = text[1:-1].split(",") if text.startswith("[") and text.endswith("]") else [text]
    return [_unquoted(item) for item in items if item.strip()]


def _read_words(draft: Draft, words: list[str]) -> tuple[dict[str, str], str]:
    """Returns the overrides' values by name, and the config's name if one is given."""
    values: dict[str, str] = {}
    config, rest = "", iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        if name in ("--config-name", "-cn", "--config-path", "-cp"):
            value = value if equals else next(rest, "")
            config = value.removesuffix(".yaml") if name in ("--config-name", "-cn") else config
            draft.account(name, "mapped", "train.backend")
        elif equals and re.fullmatch(r"\+{0,2}[\w.]+", name, re.ASCII):
            values[name.lstrip("+")] = _unquoted(value)
        elif word.strip():
            shown = name if has_placeholder(name) or name.startswith(("-", "~")) else "a loose word"
            draft.account(shown, "unsupported", "this is not read as an override; a variable can be given with --env")

    def resolved(match: re.Match[str]) -> str:
        value = values.get(match[1], "$")
        return placeholder(f"Hydra's {match[1]}") if "$" in value or len(value) > 256 else value

    return {name: re.sub(r"\$\{([^{}]*)\}", resolved, value) for name, value in values.items()}, config


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
