"""Parses YAML into a tree with positions, and explains syntax errors.

It reads the parser's events, so that size limits apply before the work is done. PyYAML's own errors point a line late
and name no cause, so common typing mistakes are looked for first.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from vime.spec.credentials import may_be_credential
from vime.spec.findings import MAX_FINDINGS, Finding, Position, SpecError, spec_error
from vime.spec.loading.files import split_lines
from vime.spec.loading.tree import Bare, Entry, KeyPath, YamlNode, dotted

MAX_DEPTH = 32
MAX_VALUES = 100_000

# Long text counts as several values, or aliases of it would pass the limit and fill the memory.
_TEXT_PER_VALUE = 64
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = {"", "~", "null", "Null", "NULL"}

FULL_WIDTH_COLON = "a full-width colon (：) does not end a key"
USE_ASCII_COLON = "type an ASCII colon and a space"

_KEY = r"\s*(?:- +)?[A-Za-z_][\w.-]*"
_TYPOS = [
    (re.compile(rf"(?:{_KEY}|[^#\"']*[{{,] *\w+) *(：)", re.ASCII), FULL_WIDTH_COLON, USE_ASCII_COLON),
    (re.compile(r" *(\t)\s*[^\s#]"), "a tab cannot indent YAML", "indent with spaces"),
    (re.compile(r" *([\xa0\u3000])"), "a wide or no-break space cannot indent YAML", "use plain spaces"),
    (re.compile(rf"{_KEY}:([\xa0\u3000])", re.ASCII), "this is a wide or no-break space", "use a plain one"),
    (re.compile(rf"{_KEY}(:)[^\s/]", re.ASCII), "a key's colon needs a space after it", "add the space"),
    (re.compile(r"(```)"), "this is a Markdown fence", "remove it, and the one that closes it"),
    (re.compile(r"(<{7}|={7}|>{7})"), "this is a merge conflict's marker", "finish the merge"),
]
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]")


class Document(NamedTuple):
    root: YamlNode | None
    duplicates: list[Finding]
    num_values: int


def parse(text: str, file: str) -> Document:
    builder = _Builder(yaml.parse(text, Loader=_Loader), file)
    try:
        return Document(builder.document(), builder.duplicates, builder.num_values)
    except (yaml.YAMLError, UnicodeError) as error:
        # libyaml reads ahead, so it may reach its own, higher limit before we see an event.
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark and "nesting" in str(error.problem):
            raise _too_deep(Position(file, error.problem_mark.line + 1)) from None
        raise syntax_error(error, text, file) from None


def _too_deep(position: Position) -> SpecError:
    message = f"values are nested more than {MAX_DEPTH} levels deep"
    return spec_error(position, "spec-too-large", message, "flatten them")


def _unless_secret(text: str, path: KeyPath) -> str:
    """Masks a password that starts with `!` or `*`, which YAML reads as a tag or an alias."""
    return "***" if path and may_be_credential(str(path[-1]), text) else text


def _scalar(event: yaml.ScalarEvent, position: Position) -> YamlNode:
    if event.style or event.tag == "tag:yaml.org,2002:str":
        return YamlNode(position, event.value)
    return YamlNode(position, None if event.value in _NULLS else Bare(event.value))


class _Builder:
    def __init__(self, events: Iterator[yaml.Event], file: str) -> None:
        self.events = events
        self.file = file
        self.duplicates: list[Finding] = []
        self.anchors: dict[str, tuple[YamlNode, int, int]] = {}  # the node, its values and its depth
        self.num_values = 0
        self.deepest = 0

    def document(self) -> YamlNode | None:
        root = None
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self._node(next(self.events), ())
                if root is not None and node.value is not None:
                    message = "a second YAML document starts here"
                    raise spec_error(self._at(event), "yaml-syntax", message, "keep one job in a file")
                if node.value is not None:
                    root = node
        return root

    def _at(self, event: yaml.Event) -> Position:
        mark: Any = event.start_mark
        return Position(self.file, mark.line + 1, mark.column + 1)

    def _count(self, position: Position, values: int, depth: int) -> None:
        self.num_values += values
        if depth > self.deepest:
            self.deepest = depth
        if depth > MAX_DEPTH:
            raise _too_deep(position)
        if self.num_values > MAX_VALUES:
            message = f"the file holds more than {MAX_VALUES:,} values once its aliases are expanded"
            raise spec_error(position, "spec-too-large", message, "remove aliases that repeat other aliases")

    def _node(self, event: yaml.Event, path: KeyPath) -> YamlNode:
        position = self._at(event)
        if isinstance(event, yaml.ScalarEvent) and not (event.anchor or event.tag):
            self._count(position, 1 + len(event.value) // _TEXT_PER_VALUE, len(path))
            return _scalar(event, position)  # by far the most common, so it skips what follows
        assert isinstance(event, yaml.NodeEvent)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), position, path)
        values_before, deepest_outside, self.deepest = self.num_values, self.deepest, 0
        self._count(position, 1 + len(getattr(event, "value", "")) // _TEXT_PER_VALUE, len(path))
        tag = getattr(event, "tag", None)
        if tag and not tag.startswith("tag:yaml.org,2002:"):
            message = f"the YAML tag {_unless_secret(tag, path)} means nothing in a spec"
            raise spec_error(position, "yaml-syntax", message, "quote text that starts with `!`", dotted(path))
        if isinstance(event, yaml.ScalarEvent):
            node = _scalar(event, position)
        elif isinstance(event, yaml.SequenceStartEvent):
            items = enumerate(self._until(yaml.SequenceEndEvent))
            node = YamlNode(position, [self._node(item, (*path, index)) for index, item in items])
        else:
            node = YamlNode(position, self._entries(path))
        if event.anchor:
            self.anchors[event.anchor] = (node, self.num_values - values_before, self.deepest - len(path))
        self.deepest = max(self.deepest, deepest_outside)
        return node

    def _alias(self, name: str, position: Position, path: KeyPath) -> YamlNode:
        if name not in self.anchors:
            name = _unless_secret(name, path)
            hint = f"define &{name} above, or quote text that starts with `*`"
            raise spec_error(position, "yaml-syntax", f"no finished anchor is named {name}", hint, dotted(path))
        node, values, depth = self.anchors[name]
        self._count(position, values, len(path) + depth)
        return node

    def _until(self, end: type[yaml.Event]) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self.events), end):
            yield event

    def _key(self, event: yaml.Event, position: Position, path: KeyPath) -> str:
        if not isinstance(event, yaml.ScalarEvent):
            message, hint = "a key must be plain text", "quote text that starts with `{` or `[`"
        elif not event.style and "：" in event.value:
            message, hint = FULL_WIDTH_COLON, USE_ASCII_COLON
        elif not event.style and event.value[:1].isspace():
            message, hint = "a wide or no-break space stands before this key", "use plain spaces"
        else:
            self.num_values += len(event.value) // _TEXT_PER_VALUE
            return event.value
        raise spec_error(position, "yaml-syntax", message, hint, dotted(path))

    def _entries(self, path: KeyPath) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        merged: dict[str, Entry] = {}
        for event in self._until(yaml.MappingEndEvent):
            position = self._at(event)
            key = self._key(event, position, path)
            node = self._node(next(self.events), (*path, key))
            if key == "<<":
                for name, entry in _merge_key_entries(node, path):
                    merged.setdefault(name, entry)
                continue
            if key in entries:
                name = dotted((*path, key))
                message = f"{name} is set twice, first on line {entries[key].key_position.line}"
                self.duplicates.append(
                    Finding(position, "error", "duplicate-key", name, message, "keep one of the two")
                )
                if len(self.duplicates) >= MAX_FINDINGS:
                    raise SpecError(*self.duplicates)
                if isinstance(node.value, dict) and isinstance(first := entries[key].node.value, dict):
                    # Both halves are still checked, so that one mistake gives one finding.
                    node = YamlNode(node.position, first | node.value)
            entries[key] = Entry(position, node)
        return merged | entries


def _merge_key_entries(node: YamlNode, path: KeyPath) -> Iterator[tuple[str, Entry]]:
    for source in node.value if isinstance(node.value, list) else [node]:
        if not isinstance(source.value, dict):
            message, hint = "`<<` takes a map or a list of maps", "give it the alias of a map"
            raise SpecError(Finding(source.position, "error", "yaml-syntax", dotted(path), message, hint))
        yield from source.value.items()


def find_typo(text: str, file: str, lines: range) -> SpecError | None:
    """Finds the first common typing mistake in these lines, which count from 0."""
    for number, line in list(enumerate(split_lines(text)))[max(lines.start, 0) : lines.stop]:
        for pattern, message, hint in _TYPOS:
            if match := pattern.match(line[:1000]):
                return spec_error(Position(file, number + 1, match.start(1) + 1), "yaml-syntax", message, hint)
    return None


def syntax_error(error: Exception, text: str, file: str) -> SpecError:
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        # Text that lacks its colon runs on, so the parser fails at the next line that is not empty.
        lines = split_lines(text)[: mark.line]
        before = (at for at in reversed(range(len(lines))) if lines[at].strip()[:1] not in ("", "#"))
        start = next(before, 0)
        if error.context_mark and "simple key" in str(error.context):
            start = min(start, error.context_mark.line)
        if typo := find_typo(text, file, range(start, mark.line + 1)):
            return typo
        opened = error.context_mark
        since = f" (from line {opened.line + 1})" if opened and opened.line != mark.line else ""
        cause = f"{error.problem} {error.context or ''}".strip()
        hint = "check the indentation and brackets, and quote text that holds `: ` or starts with a symbol"
        position = Position(file, mark.line + 1, mark.column + 1)
        return spec_error(position, "yaml-syntax", f"this is not valid YAML: {cause}{since}", hint)
    found = _UNPRINTABLE.search(text)
    lines = split_lines(text[: found.start() if found else 0])
    what = f"the character U+{ord(found[0]):04X}" if found else str(error).splitlines()[0]
    position = Position(file, len(lines), len(lines[-1]) + 1)
    return spec_error(position, "yaml-syntax", f"YAML does not allow {what}", "remove it")
