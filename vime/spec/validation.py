"""Checks a tree against the models, and says what is wrong in a user's words."""

import difflib
import typing
from collections.abc import Iterator
from functools import cache
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from vime.spec.findings import Finding, SpecError
from vime.spec.models import Job
from vime.spec.models.base import SHAPE_TAGS, Section
from vime.spec.tree import KeyPath, Node, dotted

_EXPECTED = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "string": "text",
    "dict": "a map of keys",
    "model": "a map of keys",
    "list": "a list",
    "tuple": "a list",
}
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


def validate(tree: Node) -> Job:
    try:
        return Job.model_validate(tree.data())
    except ValidationError as failure:
        errors = [(_path(error), error) for error in failure.errors(include_url=False)]
    # A misspelt key is one mistake, though it also leaves the right key missing.
    meant = {_nearest_key(path) for path, error in errors if error["type"] == "extra_forbidden"}
    raise SpecError(
        *(
            _finding(tree, path, error)
            for path, error in errors
            if not (error["type"] == "missing" and dotted(path) in meant)
        )
    )


def _path(error: ErrorDetails) -> KeyPath:
    return tuple(part for part in error["loc"] if part not in SHAPE_TAGS and part != "[key]")


def _finding(tree: Node, path: KeyPath, error: ErrorDetails) -> Finding:
    entry, _ = tree.find(path)
    key = dotted(path)
    if error["type"] == "extra_forbidden":
        nearest = _nearest_key(path)
        hint = (
            f"did you mean {nearest}?" if nearest else f"the keys here are {', '.join(_keys_at(path[:-1]))}"
        )
        return Finding(entry.key_position, "error", "unknown-key", key, f"unknown key {key}", hint)
    if error["type"] == "missing":
        inner = next((name for name, field in _fields_at(path).items() if field.is_required()), None)
        path = (*path, inner) if inner and path != ("reward",) else path
        key = dotted(path)
        hint = f"add it. {_description(path)}"
        return Finding(entry.key_position, "error", "missing-key", key, f"{key} is required", hint)
    expected, hint = _expectation(error)
    position = entry.key_position if "[key]" in error["loc"] else entry.node.position
    message = f"{key} must be {expected}, not {_shown(error['input'])}"
    return Finding(position, "error", "invalid-value", key, message, hint or _description(path))


def _expectation(error: ErrorDetails) -> tuple[str, str | None]:
    kind, context = error["type"], error.get("ctx", {})
    if kind == "expected":
        return context["expected"], context["hint"]
    if kind == "literal_error":
        choices = context["expected"].replace("'", "")
        close = difflib.get_close_matches(str(error["input"]), choices.replace(" or ", ", ").split(", "), 1)
        return choices, f"did you mean {close[0]}?" if close else None
    for bound, words in _BOUNDS.items():
        if bound in context:
            return f"{words} {context[bound]}", None
    if kind in ("too_short", "too_long"):
        limit = (
            f"at least {context['min_length']:,}"
            if kind == "too_short"
            else f"at most {context['max_length']:,}"
        )
        return f"a list of {limit}", None
    return _EXPECTED.get(kind.split("_")[0], "another value"), None


def _shown(value: object) -> str:
    if isinstance(value, dict):
        return "a map"
    if isinstance(value, list | tuple):
        return f"a list of {len(value):,}"
    text = "null" if value is None else repr(str(value))
    return text if len(text) <= 60 else f"{text[:57]}..."


def _alternatives(annotation: Any) -> Iterator[Any]:
    """A type's sections, maps and lists, with unions and annotations peeled off."""
    origin = typing.get_origin(annotation)
    if origin in (None, dict, tuple):
        yield annotation
    else:
        for inner in typing.get_args(annotation)[: 1 if origin is typing.Annotated else None]:
            yield from _alternatives(inner)


def _own_fields(annotation: Any) -> dict[str, Any]:
    for option in _alternatives(annotation):
        if isinstance(option, type) and issubclass(option, Section):
            return option.model_fields
    return {}


def _fields_at(path: KeyPath) -> dict[str, Any]:
    annotation: Any = Job
    for part in path:
        if part in (fields := _own_fields(annotation)):
            annotation = fields[str(part)].annotation
        else:
            containers = [typing.get_args(o) for o in _alternatives(annotation) if typing.get_origin(o)]
            annotation = next((args[0] if args[-1] is ... else args[-1] for args in containers), None)
    return _own_fields(annotation)


def _keys_at(path: KeyPath) -> list[str]:
    return [*_fields_at(path), *([] if path else ["extends"])]


def _description(path: KeyPath) -> str:
    field = _fields_at(path[:-1]).get(str(path[-1]))
    return field.description if field else _description(path[:-1])


@cache
def _all_keys(path: KeyPath = ()) -> tuple[KeyPath, ...]:
    return tuple(key for name in _fields_at(path) for key in ((*path, name), *_all_keys((*path, name))))


def _nearest_key(path: KeyPath) -> str | None:
    """A close spelling in the same section, or the same name in another."""
    name, siblings = str(path[-1])[:64].lower().replace("-", "_"), _keys_at(path[:-1])
    elsewhere = [key for key in _all_keys() if name in (key[-1], dotted(key))]
    if elsewhere and not difflib.get_close_matches(name, siblings, 1, 0.85):
        return dotted(max(elsewhere, key=lambda key: (key[0] == path[0], -len(key))))
    close = difflib.get_close_matches(name, siblings, 1)
    return dotted((*path[:-1], close[0])) if close else None
