"""Shell values and variables. Text has one character for each byte, and holes for what only a real run would know.

The script's arguments are the array `@`, and its working folder is `PWD`.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vime.spec import InputError

# A hole carries its own description, in characters that no byte has and that no pattern of a script matches.
_SHIFT, _OPEN, _CLOSE = 0xE000, "\ue100", "\ue101"
_HOLE = re.compile(f"{_OPEN}([\ue000-\ue0ff]*){_CLOSE}")
# Any hole but another variable's, whose description is `$` and a name.
_OUTPUT_HOLE = re.compile(f"{_OPEN}(?!\ue024[^\ue028])")

NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,17})")  # within 64 bits, and not octal
USUAL_IFS = " \t\n"

# None is a result that only a real run could tell.
Status = bool | None

# Set in any shell that would run the script, so a default for one of them is never taken.
_ALWAYS_SET = re.compile(r"HOME|USER|PATH|PWD|HOSTNAME|S?RANDOM|SECONDS|E?UID|PPID|SHELL|SLURM\w+|[?$!_-]")


class ScriptError(InputError):
    """A script cannot be imported."""


def hole(description: str) -> str:
    """Returns text that stands for an unknown value. In the spec, it becomes a placeholder with this description."""
    return _OPEN + "".join(chr(_SHIFT + ord(char)) for char in description[:80] if char <= "\xff") + _CLOSE


def hole_for(name: str) -> str:
    """Returns the hole for a variable's unknown value."""
    return hole(f"${name}")


def is_known(text: str) -> bool:
    return _OPEN not in text


def is_empty(text: str) -> Status:
    return not text if is_known(text) else (False if _HOLE.sub("", text) else None)


def to_shell(text: str) -> str:
    return text.encode(errors="surrogateescape").decode("latin-1")


def from_shell(text: str, fill: Callable[[str], str]) -> str:
    """Converts to ordinary text, with `fill(description)` for each hole."""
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
    """Merges the variables of several branches. A value that differs becomes a hole, after an array's common start."""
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
    """Limits the work, so that every script ends quickly. Real scripts use less than a fifth of it."""

    def __init__(self) -> None:
        self.left = 60_000

    def spend(self, steps: int = 1, characters: int = 0) -> None:
        self.left -= steps + characters // 32
        if self.left < 0:
            raise ScriptError("it loops or expands without end; remove that part, which no launch needs")


class Scope:
    def __init__(self, variables: Variables, budget: Budget) -> None:
        self.variables, self.budget = variables, budget
        self.exports_all = False
        self.given: dict[str, str] = {}  # by --env
        self.has_npus: bool | None = None
        self.assumed_unset: dict[str, None] = {}  # read before any assignment, and taken not to be inherited
        self.history: dict[tuple[str, str], None] = {}  # every assignment, for finding credentials

    def find(self, name: str) -> Variable | None:
        """Looks up a variable. None if the script has not set it, since the launching shell may or may not have it."""
        if name.isdecimal() and name != "0":
            arguments = self.variables["@"]
            if arguments.is_opaque:
                return Variable((hole_for(name),))
            position = int(name[:9])
            return Variable(arguments.items[position - 1 : position]) if arguments.items else None
        if name == "#":
            arguments = self.variables["@"]
            return Variable((hole("$#") if arguments.is_opaque else str(len(arguments.items)),))
        if name in self.given and name in self.variables:
            return self._settled(name, self.variables[name])
        if name in self.variables or not _ALWAYS_SET.fullmatch(name):
            return self.variables.get("@" if name == "*" else name)
        return Variable((hole_for(name),))

    def _settled(self, name: str, variable: Variable) -> Variable:
        """Puts the given value in place of one that the script finds at run time, unless it only extends the given."""
        given, text = self.given.get(name), "".join(variable.items)
        if given is None or len(variable.items) != 1 or (given and given in text):
            return variable
        is_found = hole_for(name) in text or _OUTPUT_HOLE.search(text)
        return Variable((given,), variable.is_exported) if is_found else variable

    def value(self, name: str) -> str:
        variable = self.find(name)
        return hole_for(name) if variable is None else "".join(variable.items[:1])

    def assign(self, name: str, value: str) -> None:
        old = self.variables.get(name, Variable(()))
        self.history[name, value] = None
        if old.is_opaque:
            self.forget(name)
        else:
            self.store(name, (value, *old.items[1:]))

    def store(self, name: str, items: tuple[str, ...], is_opaque: bool = False) -> None:
        self.budget.spend(1, len(items) + sum(map(len, items)) // 8)
        is_exported = self.exports_all or self.variables.get(name, Variable(())).is_exported
        self.variables[name] = Variable(items, is_exported, is_opaque)

    def forget(self, name: str) -> None:
        """Marks a variable's items and their number as unknown."""
        self.store(name, (hole_for(name),), is_opaque=True)

    def exported(self) -> dict[str, str]:
        self.budget.spend(len(self.variables) // 8)
        exported = ((name, v) for name, v in self.variables.items() if v.is_exported and len(v.items) == 1)
        return {name: self._settled(name, variable).items[0] for name, variable in exported}
