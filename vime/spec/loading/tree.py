"""A YAML document as a tree, with the position of each value."""

import math
import re
from typing import Any, NamedTuple

from vime.spec.findings import Position

KeyPath = tuple[str | int, ...]

_INDEX = re.compile(r"\d{1,9}", re.ASCII)
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Bare(str):
    """An unquoted scalar. It stays text until its key asks for a type, so `010` or `off` is never lost."""

    __slots__ = ()

    def guess(self) -> bool | int | float | str:
        """Infers the type from the text alone, for keys that take any type."""
        if len(self) < 64:
            if _INTEGER.fullmatch(self):
                return int(self)
            if _FLOAT.fullmatch(self) and math.isfinite(float(self)):
                return float(self)
        return _BOOLEANS.get(self.lower(), str(self))


class Entry(NamedTuple):
    key_position: Position
    node: "YamlNode"


class YamlNode(NamedTuple):
    """A map, a list, text, or None for YAML's null."""

    position: Position
    value: "dict[str, Entry] | list[YamlNode] | str | None"

    def child(self, part: str | int) -> Entry | None:
        if isinstance(self.value, dict):
            return self.value.get(str(part))
        if isinstance(self.value, list) and _INDEX.fullmatch(str(part)) and int(part) < len(self.value):
            item = self.value[int(part)]
            return Entry(item.position, item)
        return None

    def find(self, path: KeyPath) -> tuple[Entry, bool]:
        """Returns the entry at `path` and True, or the nearest enclosing entry and False."""
        entry = Entry(self.position, self)
        for part in path:
            inner = entry.node.child(part)
            if inner is None or inner.node.value is None:
                return entry, False
            entry = inner
        return entry, True

    def data(self) -> Any:
        """Converts to plain containers and text. A null key is left out, which restores its default."""
        if isinstance(self.value, dict):
            return {key: node.data() for key, (_, node) in self.value.items() if node.value is not None}
        if isinstance(self.value, list):
            return [item.data() for item in self.value]
        return self.value


def is_reward(path: KeyPath) -> bool:
    """Whether this is the key of the job's reward, or of a data source's or an evaluation set's."""
    is_of_rows = len(path) == 4 and path[:2] in (("data", "sources"), ("eval", "data"))
    return path[-1:] == ("reward",) and (len(path) == 1 or is_of_rows)


def is_in_reward(path: KeyPath) -> bool:
    return len(path) > 1 and (is_reward(path[:1]) or (len(path) > 4 and is_reward(path[:4])))


def merge(base: YamlNode, over: YamlNode, path: KeyPath = ()) -> YamlNode:
    """Merges two trees. Maps merge, but a reward and any other value replace."""
    if is_reward(path) or not (isinstance(base.value, dict) and isinstance(over.value, dict)):
        return over
    entries = base.value | over.value
    for key in base.value.keys() & over.value.keys():
        key_position, node = over.value[key]
        entries[key] = Entry(key_position, merge(base.value[key].node, node, (*path, key)))
    return YamlNode(over.position, entries)


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def put(tree: dict[str, Any], dotted_key: str, value: Any) -> None:
    *outer, name = dotted_key.split(".")
    for part in outer:
        tree = tree.setdefault(part, {})
    tree[name] = value
