"""Lint findings as plain data. The commands format them."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from vime.spec.credentials import masked

Severity = Literal["error", "warning"]

# The limit for one kind of finding in one spec, so that even a huge file is refused quickly.
MAX_FINDINGS = 100


class Position(NamedTuple):
    """Where something was written. Lines and columns count from 1."""

    file: str
    line: int = 1
    column: int = 1

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


@dataclass(frozen=True, order=True)
class Finding:
    position: Position
    severity: Severity
    rule: str
    key: str
    message: str
    hint: str

    def __post_init__(self) -> None:
        """Masks credentials: a finding may quote any value, and may appear in public CI logs."""
        for name in ("key", "message", "hint"):
            object.__setattr__(self, name, masked(getattr(self, name)))


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(word[:64], list(choices), 1, cutoff)), None)


class SpecError(Exception):
    """A spec cannot be read as a job."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__("\n".join(f"{found.position}: {found.message}" for found in findings))
        self.findings = sorted(set(findings))


def spec_error(position: Position, rule: str, message: str, hint: str, key: str = "") -> SpecError:
    return SpecError(Finding(position, "error", rule, key, message, hint))


def printable(text: str) -> str:
    """Escapes control characters, so that a user's text cannot control the terminal or end a comment."""
    return "".join(char if char.isprintable() or char in "\xa0\u3000" else repr(char)[1:-1] for char in text)
