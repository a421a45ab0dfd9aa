"""Expands a word into text, or into the fields that a program would receive."""

import fnmatch
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tree_sitter import Node

from vime.importers.shell.arithmetic import calculate
from vime.importers.shell.values import USUAL_IFS, Scope, Variable, hole, hole_for, is_empty, is_known
from vime.importers.shell.words import DEFAULT_OPERATORS, Arithmetic, Literal, Parameter, Parts, Substitution

_BRACES = re.compile(r"\{(?:([^{},]*,[^{}]*)|(-?(?:0|[1-9]\d{0,17}))\.\.(-?(?:0|[1-9]\d{0,17})))\}")
_CASE_CHANGES: dict[str, Callable[[str], str]] = {
    "^^": lambda text: text.encode("latin-1").upper().decode("latin-1"),
    ",,": lambda text: text.encode("latin-1").lower().decode("latin-1"),
}


class Piece(NamedTuple):
    text: str
    is_quoted: bool
    is_split: bool = False  # the result of an expansion outside quotes
    starts_field: bool = False  # an array's item after its first


class Expander:
    def __init__(self, scope: Scope, capture: Callable[[Node], str]) -> None:
        self.scope, self.budget, self.capture = scope, scope.budget, capture

    def text(self, parts: Parts) -> str:
        """Expands without field splitting, as on the right of an assignment."""
        return "".join(" " * piece.starts_field + piece.text for piece in self._pieces(parts))

    def number(self, parts: Parts) -> int | None:
        return calculate(self.text(parts), self.scope)

    def pattern(self, parts: Parts) -> str:
        """Expands into an fnmatch pattern, in which quoted characters match only themselves."""
        return "".join(
            re.sub(r"[*?[]", r"[\g<0>]", piece.text) if piece.is_quoted else piece.text.replace("[^", "[!")
            for piece in self._pieces(parts)
        )

    def matches(self, text: str, pattern: str) -> bool:
        self.budget.spend(1 + len(pattern) // 4, len(text) * len(pattern) // 8)
        return fnmatch.fnmatchcase(text, pattern)

    def fields(self, parts: Parts) -> list[str]:
        return [field for word in self._braces(parts) for field in self._split(self._pieces(word))]

    def _braces(self, parts: Parts) -> Iterator[Parts]:
        for at, part in enumerate(parts):
            if isinstance(part, Literal) and not part.is_quoted and "{" in part.text:
                self.budget.spend(1, len(part.text) * part.text.count(","))
                if match := _BRACES.search(part.text):
                    for choice in self._choices(match):
                        self.budget.spend(4)
                        text = part.text[: match.start()] + choice + part.text[match.end() :]
                        yield from self._braces((*parts[:at], Literal(text, False), *parts[at + 1 :]))
                    return
        bare = "".join(p.text for p in parts if isinstance(p, Literal) and not p.is_quoted)
        is_tangled = re.search(r"\{[^{},]*(,|\.\.)", bare) and "}" in bare
        yield (Literal(hole("a brace expansion"), True),) if is_tangled else parts

    def _choices(self, match: re.Match[str]) -> Iterator[str]:
        if match[1] is not None:
            return iter(match[1].split(","))
        first, last = int(match[2]), int(match[3])
        step = 1 if first <= last else -1
        return map(str, range(first, last + step, step))

    def _split(self, pieces: list[Piece]) -> list[str]:
        separators, fields, is_open = self.scope.value("IFS"), [], False
        for piece in pieces:
            chunks = [piece.text]
            if piece.is_split and any(char in piece.text for char in separators):
                is_usual = not separators.strip(USUAL_IFS)
                chunks = re.split(f"[{separators}]+", piece.text) if is_usual else [hole("words split by IFS")]
                self.budget.spend(len(chunks))
            for at, chunk in enumerate(chunks):
                is_open = is_open and not at and not piece.starts_field
                if not is_open and (chunk or piece.is_quoted):
                    fields.append("")
                    is_open = True
                if is_open:
                    # A pattern after `key=` names no folder, so bash leaves it alone.
                    is_glob = not piece.is_quoted and re.match(r"[^=]*[*?]", chunk) and "=" not in fields[-1]
                    fields[-1] += hole("the files that a pattern matches") if is_glob else chunk
        return fields

    def _pieces(self, parts: Parts) -> list[Piece]:
        pieces = []
        for part in parts:
            if isinstance(part, Parameter):
                pieces += self._parameter(part)
            elif isinstance(part, Literal):
                is_home = part is parts[0] and not part.is_quoted and part.text.partition("/")[0] == "~"
                text = self.scope.value("HOME") + part.text[1:] if is_home else part.text
                pieces.append(Piece(text, part.is_quoted))
            else:
                pieces.append(Piece(self._computed(part), part.is_quoted, not part.is_quoted))
            self.budget.spend(1, len(pieces[-1].text) if pieces else 0)
        return pieces

    def _computed(self, part: Substitution | Arithmetic) -> str:
        if isinstance(part, Substitution):
            return self.capture(part.node) if part.node else hole("a command's output")
        text = self.text(part.expression)
        number = calculate(text, self.scope)
        return hole(f"$(({' '.join(text.split()) if is_known(text) else '...'}))") if number is None else str(number)

    def _parameter(self, part: Parameter) -> list[Piece]:
        index = None if part.subscript is None else self.text(part.subscript)
        spread = index if index in ("@", "*") else part.name if part.name in ("@", "*") else ""
        items = self._items(part, index, bool(spread))
        if part.operator.lstrip(":") in DEFAULT_OPERATORS:
            if (chosen := self._default(part, items)) is not None:
                return chosen
        elif items is None and spread:
            self.scope.assumed_unset[part.name] = None
            items = ()
        if items is None:
            items = (hole_for(part.name),)
        items = self._changed(part, items if spread else items or ("",), bool(spread))
        self.budget.spend(len(items), sum(map(len, items)))
        if spread == "*":
            items = (self.scope.value("IFS")[:1].join(items),) if part.is_quoted else items
        return [Piece(item, part.is_quoted, not part.is_quoted, at > 0) for at, item in enumerate(items)]

    def _items(self, part: Parameter, index: str | None, is_spread: bool) -> tuple[str, ...] | None:
        variable: Variable | None = self.scope.find(part.name)
        if variable is None:
            return None
        if part.name in ("@", "*") and not variable.items:
            self.scope.assumed_unset["@"] = None
        if variable.is_opaque and (index is not None or is_spread):
            is_plain = is_spread and not part.prefix and not part.operator
            return variable.items if is_plain else (hole_for(part.name),)
        if is_spread:
            return variable.items
        position = 0 if index is None else calculate(index, self.scope)
        return (hole_for(part.name),) if position is None else variable.items[position:][:1]

    def _default(self, part: Parameter, items: tuple[str, ...] | None) -> list[Piece] | None:
        """Expands `${name:-word}` and similar forms. None if the result is the variable's own value."""
        kind = part.operator[-1]
        if kind == "?":
            return None
        if items is None:
            self.scope.assumed_unset[part.name] = None
        is_missing = is_empty(" ".join(items or ()))
        if is_missing is not None and part.operator == kind:
            is_missing = not items
        if is_missing is None:
            return [Piece(hole_for(part.name), True)] if kind == "+" else None
        if is_missing == (kind == "+"):
            return [Piece("", part.is_quoted)] if kind == "+" else None
        if kind == "=":
            self.scope.assign(part.name, self.text(part.argument))
            return [Piece(self.scope.value(part.name), part.is_quoted, not part.is_quoted)]
        pieces = [piece._replace(is_split=not piece.is_quoted) for piece in self._pieces(part.argument)]
        return pieces if part.argument else [Piece("", part.is_quoted)]

    def _changed(self, part: Parameter, items: tuple[str, ...], is_spread: bool) -> tuple[str, ...]:
        unknown = (hole_for(part.name),)
        if part.prefix:
            if part.operator or not all(map(is_known, items)):
                return unknown
            if part.prefix == "#":
                return (str(len(items if is_spread else items[0])),)
            return tuple(map(str, range(len(items)))) if is_spread else (self.scope.value(items[0]),)
        if part.operator.lstrip(":") in DEFAULT_OPERATORS or not part.operator:
            return items
        if part.operator == ":":
            if not is_spread and not is_known(items[0]):
                return unknown
            whole = (self.scope.value("0"), *items) if part.name in ("@", "*") else items
            bounds = self._bounds(self.text(part.argument), len(whole if is_spread else items[0]))
            return unknown if bounds is None else whole[bounds] if is_spread else (items[0][bounds],)
        edited = [self._edited(part, item) for item in items]
        return tuple(unknown[0] if item is None else item for item in edited)

    def _bounds(self, text: str, size: int) -> slice | None:
        offset, colon, length = text.partition(":")
        start, count = calculate(offset, self.scope), calculate(length, self.scope) if colon else size
        if start is None or count is None:
            return None
        start = start if start >= 0 else size + start if -start <= size else size
        return slice(start, start + count if count >= 0 else count)

    def _edited(self, part: Parameter, text: str) -> str | None:
        operator, pattern = part.operator, self.pattern(part.argument)
        if not is_known(text) or not is_known(pattern):
            is_folder = operator == "%" and pattern in ("/", "/*") and "/" in text and is_known(text.rpartition("/")[2])
            return (text.removesuffix("/") if pattern == "/" else text.rpartition("/")[0]) if is_folder else None
        if operator in _CASE_CHANGES and not pattern:
            return _CASE_CHANGES[operator](text)
        if operator in ("/", "//"):
            return self._replaced(text, pattern, self.text(part.replacement), operator == "//")
        if operator not in ("#", "##", "%", "%%"):
            return None
        for size in range(len(text) + 1)[:: -1 if operator[1:] else 1]:
            cut = size if operator[0] == "#" else len(text) - size
            removed, kept = (text[:cut], text[cut:])[:: 1 if operator[0] == "#" else -1]
            if self.matches(removed, pattern):
                return kept
        return text

    def _replaced(self, text: str, pattern: str, replacement: str, is_everywhere: bool) -> str | None:
        if "&" in replacement or not text:  # what `&` means depends on bash's version
            return None if text or self.matches("", pattern) else ""
        if not re.search(r"[*?[]", pattern):
            self.budget.spend(1, text.count(pattern) * len(replacement))
            return text.replace(pattern, replacement, -1 if is_everywhere else 1) if pattern else text
        done, start = "", 0
        while start < len(text):
            ends = (end for end in range(len(text), start, -1) if self.matches(text[start:end], pattern))
            if (end := next(ends, None)) and not is_everywhere:
                return done + replacement + text[end:]
            done, start = done + (replacement if end else text[start]), end or start + 1
            self.budget.spend(1, len(replacement))
        return done
