"""A command's flags or overrides, and the settings that slime and verl share.

Reading an option records it as mapped. `settle` then classifies the options that were not read.
"""

import fnmatch
import json
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

from vime.importers.draft import Draft, Fate
from vime.importers.masking import is_credential_name
from vime.spec.backends.upstream import known_flags
from vime.spec.loading.placeholders import has_placeholder, is_placeholder, placeholder
from vime.spec.loading.tree import Bare


class Case(NamedTuple):
    """The fate of some options that have no spec key."""

    names: str  # patterns, with spaces between them
    fate: Fate
    reason: str
    harmless: str = ""  # values at which an unsupported option asks for nothing that vime does not do

    def allows(self, text: str) -> bool:
        return typed(text.lower()) in map(typed, self.harmless.split())


def derived(reason: str, names: str) -> Case:
    return Case(names, "derived", reason)


def dropped(reason: str, names: str) -> Case:
    return Case(names, "dropped", reason)


def unsupported(reason: str, names: str, unless: str = "") -> Case:
    return Case(names, "unsupported", reason, unless)


def find_case(name: str, cases: list[Case]) -> Case | None:
    """Returns the first case whose patterns match the name."""
    return next((case for case in cases if _pattern(case.names).match(name)), None)


@cache
def _pattern(names: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, names.split())))


def typed(text: str) -> Any:
    """Converts text as YAML would. A whole float, such as 1.0, becomes an int."""
    value = Bare(text).guess()
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e9 else value


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e18


def computed(description: str, formula: Callable[..., int], *numbers: Any) -> int | str:
    """Applies the formula, or returns a placeholder if any number is unknown."""
    is_known = all(type(number) is int and number > 0 for number in numbers)
    return formula(*numbers) if is_known else placeholder(description)


class Options:
    """A command's options by name. A method that takes a spec `key` records the option as mapped to that key."""

    def __init__(self, draft: Draft, values: Mapping[str, list[str]], framework: str) -> None:
        self.draft, self.values, self.framework = draft, dict(values), framework

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def peek(self, name: str, default: Any = None) -> Any:
        """Returns an option's value, and records nothing."""
        return typed(self.values[name][0]) if self.values.get(name) else default

    def mark_mapped(self, name: str, key: str) -> None:
        if name in self.values:
            self.draft.account(name, "mapped", key)

    def words(self, name: str, key: str) -> list[str]:
        """Reads an option that takes any number of words."""
        self.mark_mapped(name, key)
        return self.values.get(name, [])

    def switch(self, name: str, key: str) -> bool:
        """Reads a flag that takes no value, and returns whether it is given."""
        self._refuse_extra(name, self.words(name, key))
        return name in self.values

    def text(self, name: str, key: str) -> str | None:
        """Reads an option's one value as it is written."""
        first, *extra = self.words(name, key) or [placeholder(f"the value of {name}")]
        self._refuse_extra(name, extra)
        return first if name in self.values else None

    def value(self, name: str, key: str, default: Any = None) -> Any:
        """Reads an option's one value as a number, a boolean or text."""
        text = self.text(name, key)
        return default if text is None else typed(text)

    def copy(self, name: str, key: str, default: Any = None) -> Any:
        """Copies an option to a key. `default` is the framework's, and is written out if vime's differs."""
        value = self.text(name, key) if key.endswith("_key") else self.value(name, key)
        self.draft.set(key, default if value is None else value, self.if_default(name))
        return default if value is None else value

    def choose(self, name: str, key: str, choices: dict[str, str], default: str) -> str | None:
        """Sets a key to vime's word for the option's value, and returns it. Other values are refused."""
        text = self.text(name, key) or default
        if text not in choices and not has_placeholder(text):
            self.refuse(name, f"vime has {', '.join(choices)}")
            return None
        self.draft.set(key, choices.get(text, text), self.if_default(name))
        return choices.get(text, text)

    def if_default(self, *names: str) -> str:
        """Returns the spec's comment for a value that none of these options has set."""
        return "" if any(name in self.values for name in names) else f"{self.framework}'s default"

    def require(self, name: str, key: str) -> Any:
        """Reads an option that has no default. Without it, the value is a placeholder."""
        return self.value(name, key, placeholder(f"the value that {name} would have"))

    def drop(self, reason: str, patterns: str) -> None:
        """Records the matching options as having no effect on what is learnt."""
        for name in filter(_pattern(patterns).match, self.values):
            self.draft.account(name, "dropped", reason)

    def refuse(self, name: str, reason: str, default: Any = None) -> None:
        """Records an option as unsupported. The report shows `default`, the framework's, if the script has no value."""
        if default is not None:
            self.values.setdefault(name, [str(default)])
        self.draft.entries.pop(name, None)
        self.draft.account(self._shown(name), "unsupported", reason)
        self.values.pop(name, None)

    def unread(self) -> list[str]:
        return [name for name in self.values if name not in self.draft.entries]

    def settle(self, cases: list[Case]) -> None:
        """Gives each unread option the fate of its first matching case. Without one, it is unsupported."""
        for name in self.unread():
            case, words = find_case(name, cases), self.values[name]
            if case is None:
                self.refuse(name, "vime has no such setting, and cannot tell what it changes")
            elif case.fate != "unsupported":
                self.draft.account(name, case.fate, case.reason)
                has_value = known_flags().get(name, not name.startswith("-"))
                self._refuse_extra(name, list(filter(is_placeholder, words[has_value:])))
            elif len(words) == 1 and case.allows(words[0]):
                self.draft.account(name, "derived", "vime always does what this value asks for")
            else:
                self.refuse(name, case.reason)

    def _shown(self, name: str) -> str:
        value = " ".join(self.values.get(name, []))
        if not value or is_credential_name(name) or len(value) > 60:
            return name
        return f"{name}{' ' if name.startswith('-') else '='}{value}"

    def _refuse_extra(self, name: str, words: list[str]) -> None:
        if words:
            what = words[0] if has_placeholder(words[0]) and not is_credential_name(name) else "a word"
            reason = "it may be more flags; give its variable with --env, or remove it"
            self.draft.account(f"{what} after {name}", "unsupported", reason)


def import_top_k(options: Options, name: str, key: str, default: int | None = None) -> None:
    """Imports a top-k limit. Both frameworks write -1 for none. An evaluation's is written if it is not rollout's."""
    count = options.value(name, key, default)
    count = 0 if count == -1 else count
    if count == 1 and key == "eval.top_k":
        options.draft.set("eval.temperature", 0, "greedy, as a top-k of 1 is")
        options.draft.unset("eval.top_p")
        options.mark_mapped(name, "eval.temperature")
    elif count != options.draft.settings.get("rollout.top_k", 0):
        options.draft.set(key, count, options.if_default(name))


def import_fused_kernels(options: Options, wishes: dict[str, bool]) -> None:
    """Imports the kernel switches as vime's single one. `wishes` says whether each turns a kernel on."""
    is_on = any(wishes.values())
    for name, wish in wishes.items():
        if wish == is_on:
            (options.switch if name.startswith("-") else options.value)(name, "train.fused_kernels")
        else:
            options.drop("the script turns other fused kernels on, and train.fused_kernels covers them all", name)
    if wishes and not is_on:
        options.draft.set("train.fused_kernels", False, "the script turns some off; true is likely to be faster")


def import_recompute(options: Options, name: str) -> None:
    """Imports activation recomputation. Megatron's default is none, and vime's is full."""
    recompute = options.value(name, "train.recompute", "none")
    options.draft.set("train.recompute", None if recompute == "full" else recompute, options.if_default(name))


def json_or_typed(text: str) -> Any:
    is_shallow = text.count("[") + text.count("{") < 30
    try:
        return json.loads(text) if text.startswith(("{", "[")) and is_shallow else typed(text)
    except ValueError:
        return text
