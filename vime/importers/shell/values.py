"""Shell values: text of one character a byte, in which a hole stands for what is known only at run time."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

# A hole carries its own description, in characters that no byte has and that no pattern of a script matches.
_SHIFT, _OPEN, _CLOSE = 0xE000, "\ue100", "\ue101"
_HOLE = re.compile(f"{_OPEN}([\ue000-\ue0ff]*){_CLOSE}")

NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,17})")  # within 64 bits, and not octal
USUAL_IFS = " \t\n"

# None is a result that only a real run could tell.
Status = bool | None


class ScriptError(Exception):
    """A script cannot be imported. The message names the cause and the fix."""


def hole(description: str) -> str:
    return _OPEN + "".join(chr(_SHIFT + ord(char)) for char in description[:80] if char <= "\xff") + _CLOSE


def hole_for(name: str) -> str:
    """A variable's value."""
    return hole(f"${name}")


def is_known(text: str) -> bool:
    return _OPEN not in text


def is_empty(text: str) -> Status:
    return not text if is_known(text) else (False if _HOLE.sub("", text) else None)


def to_shell(text: str) -> str:
    return text.encode(errors="surrogateescape").decode("latin-1")


def from_shell(text: str, fill: Callable[[str], str]) -> str:
    """Ordinary text, with `fill(description)` for each hole."""
    parts = _HOLE.split(text)
    parts[1::2] = ["".join(chr(ord(char) - _SHIFT) for char in part) for part in parts[1::2]]
    decoded = [part.encode("latin-1", "replace").decode(errors="replace") for part in parts]
    return "".join(fill(part) if index % 2 else part for index, part in enumerate(decoded))


class Variable(NamedTuple):
    items: tuple[str, ...]  # none when it is unset, and one unless it is an array
    is_exported: bool = False
    is_opaque: bool = False  # its length is not known, or it is of a kind that is not followed


Variables = dict[str, Variable]


def merge(states: Sequence[Variables]) -> Variables:
    """What holds in all of them. Where they differ there is a hole, after an array's common start."""
    merged = dict(states[0])
    for state in states[1:]:
        for name in sorted(merged.keys() | state.keys()):
            ours, theirs = merged.get(name), state.get(name)
            if ours != theirs:
                merged[name] = _either(name, ours or Variable(()), theirs or Variable(()))
    return merged


def _either(name: str, ours: Variable, theirs: Variable) -> Variable:
    is_exported, unknown = ours.is_exported or theirs.is_exported, hole_for(name)
    if ours.items == theirs.items:
        return Variable(ours.items, is_exported, ours.is_opaque or theirs.is_opaque)
    common = []
    for left, right in zip(ours.items, theirs.items, strict=False):
        if left != right or left == unknown:
            break
        common.append(left)
    is_array = max(len(ours.items), len(theirs.items)) > 1 or ours.is_opaque or theirs.is_opaque
    return Variable((*common, unknown), is_exported, is_array)


class Budget:
    """Bounds the work, so that no script takes more than a moment. Real ones use under a fifth of it."""

    def __init__(self) -> None:
        self.left = 60_000

    def spend(self, steps: int = 1, characters: int = 0) -> None:
        self.left -= steps + characters // 32
        if self.left < 0:
            raise ScriptError("it loops or expands without end; remove that part, which no launch needs")
