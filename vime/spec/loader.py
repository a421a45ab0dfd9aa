"""From files and `--set` flags to a frozen job that knows where its values came from."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from vime.spec.defaults import with_defaults
from vime.spec.files import read_text
from vime.spec.findings import Finding, Position, SpecError, refusal
from vime.spec.models import Job
from vime.spec.overrides import apply_override
from vime.spec.parser import parse
from vime.spec.tree import Node, merge
from vime.spec.validation import validate

MAX_EXTENDS_DEPTH = 16


@dataclass(frozen=True)
class Spec:
    """A job with every default filled in, and the text that it was read from."""

    job: Job
    tree: Node

    def is_written(self, key: str) -> bool:
        return self.tree.find(tuple(key.split(".")))[1]

    def position(self, key: str) -> Position:
        """Where the value was written; for a default, the nearest enclosing section."""
        entry, is_written = self.tree.find(tuple(key.split(".")))
        is_block = isinstance(entry.node.value, dict | list)
        return entry.node.position if is_written and not is_block else entry.key_position


def load(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Spec:
    """Raises SpecError with every structural mistake. The rules are a separate pass."""
    path = os.fspath(path)
    layers = _Layers()
    tree = layers.read(path, Position(path), ())
    for number, override in enumerate(overrides, 1):
        tree = apply_override(tree, override, number)
    try:
        job = validate(tree)
    except SpecError as error:
        raise SpecError(*layers.duplicates, *error.findings) from None
    if layers.duplicates:
        raise SpecError(*layers.duplicates)
    return Spec(with_defaults(job), tree)


class _Layers:
    """Follows `extends`. Each file is read once, however many others name it."""

    def __init__(self) -> None:
        self.duplicates: list[Finding] = []
        self.merged: dict[str, Node] = {}

    def read(self, path: str, named_at: Position, chain: tuple[str, ...]) -> Node:
        identity = path if "\0" in path else os.path.realpath(path)
        if identity in map(os.path.realpath, chain):
            message = f"`extends` runs in a circle: {' -> '.join([*chain, path])}"
            raise refusal(named_at, "extends-cycle", message, "remove one of the links", "extends")
        if len(chain) > MAX_EXTENDS_DEPTH:
            message = f"`extends` is more than {MAX_EXTENDS_DEPTH} levels deep"
            raise refusal(named_at, "spec-too-large", message, "list the files in one `extends`", "extends")
        if identity not in self.merged:
            self.merged[identity] = self._read_with_bases(path, named_at, chain)
        return self.merged[identity]

    def _read_with_bases(self, path: str, named_at: Position, chain: tuple[str, ...]) -> Node:
        root, duplicates = parse(read_text(path, named_at), path)
        self.duplicates += duplicates
        if root is None or not isinstance(root.value, dict):
            message = (
                "the file is empty" if root is None else "a spec is a map of keys, such as `name: my-job`"
            )
            position = root.position if root else Position(path)
            raise refusal(position, "yaml-syntax", message, "`vime init` prints a spec to start from")
        entries = dict(root.value)
        extends = entries.pop("extends", None)
        tree = Node(root.position, {})
        for base in _base_names(extends.node) if extends else []:
            base_path = os.path.join(os.path.dirname(path), str(base.value))
            if os.path.realpath(os.path.dirname(path)) == os.path.abspath(os.path.dirname(path)):
                base_path = os.path.normpath(base_path)  # `..` may only be folded where no link is involved
            tree = merge(tree, self.read(base_path, base.position, (*chain, path)))
        return merge(tree, Node(root.position, entries))


def _base_names(extends: Node) -> list[Node]:
    if extends.value is None:
        return []
    names = extends.value if isinstance(extends.value, list) else [extends]
    for name in names:
        if not isinstance(name.value, str):
            message = "`extends` takes a path or a list of paths"
            raise refusal(name.position, "invalid-value", message, "write `extends: base.yaml`", "extends")
    return names
