"""The spec that import builds, and its report on each flag and variable of the script."""

import copy
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from vime.spec.findings import printable
from vime.spec.loading.annotated import flow
from vime.spec.loading.placeholders import hide_credentials
from vime.spec.loading.tree import KeyPath, put
from vime.spec.loading.validation import fields_at

Fate = Literal["mapped", "derived", "dropped", "unsupported"]

_WIDTH = 110
# Readers look for these, so they are written even at their defaults.
_ALWAYS_WRITTEN = {
    *("rollout.prompts_per_step", "rollout.samples_per_prompt", "rollout.max_response_tokens"),
    "algorithm.overlong.penalty",
}


class Disposition(NamedTuple):
    fate: Fate
    detail: str  # the key that it went to, or the reason


@dataclass
class Draft:
    origin: str
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key
    comments: dict[str, str] = field(default_factory=dict)
    entries: dict[str, Disposition] = field(default_factory=dict)  # by flag or variable
    notes: list[str] = field(default_factory=list)  # what was assumed, or differs a little

    @property
    def is_upstream(self) -> bool:
        """Whether the job runs upstream's train.py, which takes the flags that vime has no key for."""
        return self.settings.get("runtime") == "upstream"

    def set(self, key: str, value: Any, comment: str = "") -> None:
        """Sets a key. None or vime's default is not written, and leaves an earlier value in place."""
        *section, name = key.split(".")
        default = getattr(fields_at(tuple(section)).get(name), "default", None)
        is_default = (tuple(value) if isinstance(value, list) else value) == default
        if value is not None and (key in _ALWAYS_WRITTEN or not is_default):
            self.settings[key], self.comments[key] = value, comment

    def unset(self, key: str) -> None:
        self.settings.pop(key, None)
        self.comments.pop(key, None)

    def has(self, key: str) -> bool:
        """Whether a key is set to something other than false, or has a key set below it."""
        return bool(self.settings.get(key)) or any(inner.startswith(f"{key}.") for inner in self.settings)

    def set_output_root(self, folder: str) -> None:
        """Sets output_root to the script's results folder, if that is absolute or starts with a placeholder."""
        if folder.startswith(("/", "<")):
            self.set("output_root", folder, "results go to a new folder here, beside the script's")
        else:
            self.set("output_root", "/data/runs", "assumed: the script names no fixed folder")

    def account(self, name: str, fate: Fate, detail: str) -> None:
        """Records what became of a flag or variable, for the report."""
        self.entries[name] = Disposition(fate, detail)

    def grouped(self, fate: Fate) -> dict[str, list[str]]:
        """Groups the names with this fate by their key or reason."""
        groups: dict[str, list[str]] = {}
        for name, entry in self.entries.items():
            if entry.fate == fate:
                groups.setdefault(entry.detail, []).append(name)
        return groups

    def as_report(self) -> str:
        """Lists every flag and variable, grouped by its fate."""
        lines = []
        for fate in get_args(Fate):
            groups = self.grouped(fate)
            lines += [f"{fate}:"] if groups else []
            for detail, names in groups.items():
                text = f"{', '.join(names)} -> {detail}" if fate == "mapped" else f"{detail}: {', '.join(names)}"
                lines += wrapped(text, "  ", "      ")
        return "\n".join([*lines, "", ""])

    def as_yaml(self) -> str:
        """Returns the spec, under a header that lists what is unsupported and what to check."""
        lines = [f"# {printable(self.origin)}"]
        unsupported = [f"{', '.join(names)}: {why}" for why, names in self.grouped("unsupported").items()]
        for title, items in (
            ("NOT IMPORTED. The job trains differently from the script:", unsupported),
            ("To check:", self.notes),
        ):
            lines += ["#", f"# {title}"] if items else []
            lines += [line for item in items for line in wrapped(item, "# - ", "#   ")]
        tree: dict[str, Any] = {}
        for key, value in self.settings.items():
            put(tree, key, copy.deepcopy(value))
        hide_credentials(tree)
        return "\n".join([*lines, *self._lines(tree, ())]) + "\n"

    def _lines(self, section: dict[str, Any], path: KeyPath) -> Iterator[str]:
        order, indent = list(fields_at(path)), "  " * len(path)
        for name in sorted(section, key=lambda name: order.index(name) if name in order else len(order)):
            value, key = section[name], ".".join(map(str, (*path, name)))
            start, comment = f"{indent}{flow(name)}:", self.comments.get(key)
            comment = f"  # {printable(comment)}" if comment else ""
            has_comments = any(text and inner.startswith(f"{key}.") for inner, text in self.comments.items())
            is_long = len(f"{start} {_flow(value)}") > _WIDTH - 20
            if isinstance(value, dict) and (has_comments or is_long or (not path and len(value) > 2)):
                yield start + comment
                yield from self._lines(value, (*path, name))
            elif isinstance(value, list) and is_long:
                yield start + comment
                yield from (f"{indent}  - {_flow(item)}" for item in value)
            else:
                yield f"{start} {_flow(value)}{comment}"


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(name)}: {_flow(inner)}" for name, inner in value.items()) + "}"
    return re.sub(r"e-0", "e-", repr(value)) if isinstance(value, float) else flow(value)


def wrapped(text: str, first: str, others: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=others,
        break_on_hyphens=False,
        break_long_words=False,
    )


def job_name(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-.")[:100] or "imported"
