"""Loads spec files and `--set` flags into a frozen job, and keeps the position of each value."""

import gc
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from vime.spec.findings import MAX_FINDINGS, Finding, Position, SpecError, spec_error
from vime.spec.loading.files import beside, read_text
from vime.spec.loading.parser import MAX_DEPTH, MAX_VALUES, find_typo, parse
from vime.spec.loading.placeholders import with_placeholders
from vime.spec.loading.tree import Entry, KeyPath, YamlNode, dotted, is_reward, merge
from vime.spec.loading.validation import Fault, job_with_holes, validate
from vime.spec.models import Job
from vime.spec.models.architecture import Architecture
from vime.spec.models.defaults import with_defaults
from vime.spec.models.rewards import KINDS

MAX_EXTENDS_DEPTH = 16
MAX_BASES = 64

# Used as the file name in a position. The line is the flag's number among the `--set` flags.
SET_FLAG = "--set"


@dataclass(frozen=True)
class Spec:
    """A job with every default filled in, and the text that it was read from."""

    job: Job
    tree: YamlNode

    def is_written(self, key: str) -> bool:
        return self.tree.find(tuple(key.split(".")))[1]

    def position(self, key: str) -> Position:
        """Where the value was written. For a default, it is the nearest enclosing section."""
        entry, is_written = self.tree.find(tuple(key.split(".")))
        is_block = isinstance(entry.node.value, dict | list)
        return entry.node.position if is_written and not is_block else entry.key_position

    def with_overrides(self, overrides: Sequence[str]) -> "Spec":
        """Applies more `--set` flags, and derives the defaults again."""
        return _resolve(self.tree, overrides, [])


class FaultySpecError(SpecError):
    """Some keys are invalid. `partial` is the rest of the spec, with holes, for use by the rules only."""

    def __init__(self, findings: Sequence[Finding], partial: Spec | None) -> None:
        super().__init__(*findings)
        self.partial = partial


def load(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Spec:
    """Loads a spec. Raises SpecError with every structural mistake. The rules are a separate pass."""
    path = os.fspath(path)
    layers = _Layers()
    with _collector_paused():
        tree, _ = layers.read(path, Position(path), ())
        return _resolve(tree, overrides, layers.duplicates)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses the garbage collector. A tree has no cycles, and looking for them takes a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _resolve(tree: YamlNode, overrides: Sequence[str], duplicates: list[Finding]) -> Spec:
    for number, override in enumerate(overrides, 1):
        tree = apply_override(tree, override, number)
    data = tree.data()
    faults = [Fault(found, (), tuple(found.key.split("."))) for found in duplicates]
    faults += _read_architecture(tree, data)
    job, invalid = validate(tree, data)
    faults = with_placeholders(tree, faults + invalid)
    if job is not None and not faults:
        return Spec(with_defaults(job), tree)
    paths, doubted = [fault.path for fault in faults], [fault.doubted for fault in faults]
    job = job_with_holes(data, paths, doubted) if len(faults) < MAX_FINDINGS else None
    raise FaultySpecError([fault.finding for fault in faults], Spec(job, tree) if job else None)


def _read_architecture(tree: YamlNode, data: dict[str, Any]) -> list[Fault]:
    """Replaces the path of a config.json by its shape, so that the job holds no path of this machine."""
    path, key = ("model", "architecture"), "model.architecture"
    (_, node), is_written = tree.find(path)
    if not (is_written and isinstance(node.value, str) and node.value.lower().endswith(".json")):
        return []
    file = beside(node.position.file, node.value)
    del data["model"]["architecture"]
    try:
        config = json.loads(read_text(file, node.position, key))
        data["model"]["architecture"] = Architecture.from_config(config if isinstance(config, dict) else {})
    except SpecError as error:
        return [Fault(error.findings[0], path, path)]
    except ValidationError as error:
        names = ", ".join(sorted({str(found["loc"][0]) for found in error.errors() if found["loc"]}))
        message = f"{file} has no usable {names or 'shape'}"
        hint = "give a decoder model's config.json, or leave the key out to skip the rules on shapes"
    except (ValueError, RecursionError) as error:
        message, hint = f"{file} is not JSON: {error}", "give the model's config.json"
    else:
        return []
    return [Fault(Finding(node.position, "error", "invalid-value", key, message, hint), path, path)]


class _Layers:
    """Reads and merges the files of `extends`. Each file is read once, however many others name it."""

    def __init__(self) -> None:
        self.duplicates: list[Finding] = []
        self.merged: dict[str, tuple[YamlNode, int]] = {}  # with the levels of `extends` below it
        self.num_values = 0

    def read(self, path: str, named_at: Position, chain: tuple[str, ...]) -> tuple[YamlNode, int]:
        identity = path if "\0" in path else os.path.realpath(path)
        if identity not in self.merged and identity in map(os.path.realpath, chain):
            message = f"`extends` forms a cycle: {' -> '.join([*chain, path])}"
            raise spec_error(named_at, "extends-cycle", message, "remove one of the links", "extends")
        if len(chain) + (self.merged[identity][1] if identity in self.merged else 0) > MAX_EXTENDS_DEPTH:
            message = f"`extends` is more than {MAX_EXTENDS_DEPTH} levels deep"
            raise spec_error(named_at, "spec-too-large", message, "list the files in one `extends`", "extends")
        if identity not in self.merged:
            self.merged[identity] = self._read_with_bases(path, named_at, chain)
        return self.merged[identity]

    def _read_with_bases(self, path: str, named_at: Position, chain: tuple[str, ...]) -> tuple[YamlNode, int]:
        position, entries = self._read_map(path, named_at, "extends" if chain else "")
        extends = entries.pop("extends", None)
        tree, levels = YamlNode(position, {}), 0
        for base in _base_names(extends.node) if extends else []:
            layer, below = self.read(beside(path, str(base.value)), base.position, (*chain, path))
            tree, levels = merge(tree, layer), max(levels, below + 1)
        return merge(tree, YamlNode(position, entries)), levels

    def _read_map(self, path: str, named_at: Position, key: str) -> tuple[Position, dict[str, Any]]:
        text = read_text(path, named_at, key)
        root, duplicates, num_values = parse(text, path)
        self.duplicates += duplicates
        self.num_values += num_values
        if self.num_values > MAX_VALUES:
            message = f"the spec's files hold more than {MAX_VALUES:,} values together"
            raise spec_error(named_at, "spec-too-large", message, "extend fewer files", key)
        hint = "`vime init` prints a spec to start from"
        if root is None:
            raise spec_error(Position(path), "yaml-syntax", "the file is empty", hint)
        if not isinstance(root.value, dict):
            typo = find_typo(text, path, range(root.position.line - 1, root.position.line))
            message = "a spec is a map of keys, such as `name: my-job`"
            raise typo or spec_error(root.position, "yaml-syntax", message, hint)
        return root.position, dict(root.value)


def _base_names(extends: YamlNode) -> list[YamlNode]:
    if extends.value is None:
        return []
    names = extends.value if isinstance(extends.value, list) else [extends]
    for name in names:
        if not isinstance(name.value, str):
            message = "`extends` takes a path or a list of paths"
            raise spec_error(name.position, "invalid-value", message, "write `extends: base.yaml`", "extends")
    if len(names) > MAX_BASES:
        message = f"`extends` lists {len(names):,} files, and the limit is {MAX_BASES}"
        raise spec_error(extends.position, "spec-too-large", message, "list each file once", "extends")
    return names


def apply_override(root: YamlNode, override: str, number: int) -> YamlNode:
    key, _, text = override.partition("=")
    key = key.strip()
    position = Position(SET_FLAG, number)
    path = tuple(key.split("."))
    if not all(path) or not key.isprintable() or len(path) > MAX_DEPTH or path[0] == "extends":
        hint = "give a dotted key of the job, such as --set train.steps=10"
        if path[0] == "extends":
            hint = "the files are merged before any --set; write `extends` in the spec"
        raise spec_error(position, "unknown-key", f"--set cannot change {key!r}", hint, key)
    try:
        value, problems, _ = parse(text, SET_FLAG)
    except SpecError as error:
        value, problems = None, error.findings
    if problems:
        raise SpecError(*(Finding(position, "error", p.rule, key, p.message, p.hint) for p in problems))
    return _replace(root, path, 0, _placed(value or YamlNode(position, None), position))


def _placed(node: YamlNode, position: Position) -> YamlNode:
    if isinstance(node.value, dict):
        entries = {key: Entry(position, _placed(entry.node, position)) for key, entry in node.value.items()}
        return YamlNode(position, entries)
    if isinstance(node.value, list):
        return YamlNode(position, [_placed(item, position) for item in node.value])
    return YamlNode(position, node.value)


def _replace(node: YamlNode, path: KeyPath, depth: int, value: YamlNode) -> YamlNode:
    if depth == len(path):
        return merge(node, value, path)
    part = str(path[depth])
    old = node.child(part)
    if isinstance(node.value, list):
        if old is None:
            message = f"{dotted(path[:depth])} is a list of {len(node.value)}, with no item {part!r}"
            hint = "count items from 0, or set the whole list"
            raise spec_error(value.position, "unknown-key", message, hint, dotted(path))
        items = list(node.value)
        items[int(part)] = _replace(old.node, path, depth + 1, value)
        return YamlNode(node.position, items)
    # Another kind of scorer replaces the reward, and so does a URL, which must not get the old one's token.
    is_new_reward = is_reward(path[:depth]) and (part == "url" or (part in KINDS and not old))
    old = old or Entry(value.position, YamlNode(value.position, None))
    entry = Entry(old.key_position, _replace(old.node, path, depth + 1, value))
    if not isinstance(node.value, dict) or is_new_reward:
        return YamlNode(value.position, {part: entry})
    return YamlNode(node.position, node.value | {part: entry})
