"""Validates a tree against the models, and explains each mistake."""

import copy
import typing
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import islice
from typing import Any, NamedTuple, NoReturn

from pydantic import ValidationError
from pydantic_core import ErrorDetails, PydanticSerializationError

from vime.spec.credentials import masked_source, may_be_credential, suspicion_of
from vime.spec.findings import MAX_FINDINGS, Finding, nearest
from vime.spec.loading.exposure import secrets_hint, takes_secret_name
from vime.spec.loading.other_names import choice_hint, key_for, key_for_flag, missing_feature
from vime.spec.loading.parser import FULL_WIDTH_COLON, USE_ASCII_COLON
from vime.spec.loading.tree import KeyPath, YamlNode, dotted
from vime.spec.models import Job
from vime.spec.models.base import Section
from vime.spec.models.defaults import with_defaults
from vime.spec.models.values import SHAPE_TAGS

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
_GENERIC_NAMES = ("name", "path", "args", "mode")  # they mean something else in each section
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}

# What using a hole raises. A rule that raises one of these is skipped.
UNDECIDED = (TypeError, AttributeError, PydanticSerializationError)


class Fault(NamedTuple):
    finding: Finding
    path: KeyPath  # what was written
    doubted: KeyPath  # the key whose value is not known because of it


def validate(tree: YamlNode, data: dict[str, Any]) -> tuple[Job | None, list[Fault]]:
    job, errors = None, []
    try:
        job = Job.model_validate(_trimmed(data, ()))
    except ValidationError as failure:
        errors = [(_path(error), error) for error in failure.errors(include_url=False)[:MAX_FINDINGS]]
    unknown = [path for path, error in errors if error["type"] == "extra_forbidden"]
    unknown += islice(_unknown_null_keys(tree, ()), MAX_FINDINGS)
    faults = [_unknown_key(tree, path) for path in unknown]
    meant = {fault.doubted[:depth] for fault in faults for depth in range(1, len(fault.doubted) + 1)}
    meant |= {(*fault.doubted, "function") for fault in faults}  # as in verl's `policy_loss: {loss_mode: gspo}`
    parents = {path[:depth] for path, _ in errors for depth in range(len(path))}
    # A misspelt key also leaves the right one missing, and a bad item also leaves its list short.
    echoes = {"missing": meant, "too_short": parents}
    for path, error in errors:
        if error["type"] != "extra_forbidden" and path not in echoes.get(error["type"], ()):
            faults.append(Fault(_finding(tree, path, error), path, path))
    return job, faults


def _trimmed(data: Any, path: KeyPath) -> Any:
    """Drops the unknown keys beyond those that will be reported, since pydantic is slow to describe them."""
    if not isinstance(data, dict) or not (fields := fields_at(path)) or path == ("model", "architecture"):
        return data
    unknown = islice((name for name in data if name not in fields), MAX_FINDINGS)
    known = {name: _trimmed(data[name], (*path, name)) for name in fields if name in data}
    return known | {name: data[name] for name in unknown}


def _unknown_null_keys(node: YamlNode, path: KeyPath) -> Iterator[KeyPath]:
    """Finds misspelt keys whose value is null. The models never see those."""
    if isinstance(node.value, list) and path == ("cluster", "nodes"):
        for index, item in enumerate(node.value):
            yield from _unknown_null_keys(item, (*path, index))
    elif isinstance(node.value, dict) and path != ("model", "architecture"):
        for name, (_, inner) in node.value.items():
            if inner.value is None and fields_at(path) and name not in fields_at(path):
                yield (*path, name)
            elif isinstance(inner.value, (dict, list)) and len(path) < 4:
                yield from _unknown_null_keys(inner, (*path, name))


def _unknown_key(tree: YamlNode, path: KeyPath) -> Fault:
    entry = tree.find(path[:-1])[0].node.child(path[-1])
    key, (meant, hint) = dotted(path), _meaning(path)
    position = entry.key_position if entry else tree.position
    finding = Finding(position, "error", "unknown-key", key, f"unknown key {key}", hint)
    return Fault(finding, path, meant or path[:-1])


def _meaning(path: KeyPath) -> tuple[KeyPath | None, str]:
    """Returns the key that an unknown key probably means, if any, and the hint."""
    name = str(path[-1]).lower().replace("-", "_").lstrip("_")
    spelt = dotted((*path[:-1], name))
    if lacking := missing_feature(spelt):
        return None, lacking
    if suspicion_of(name) == "certain" or name in ("key", "token", "headers", "auth"):
        return None, secrets_hint(path)
    other = key_for(spelt) if name not in fields_at(path[:-1]) else None
    if not other and (meant := _nearest_key(path)):
        return meant, f"did you mean {dotted(meant)}?"
    if other := other or key_for_flag(name):
        return tuple(other.split(".")), f"vime's key for that is {other}. {_description(tuple(other.split('.')))}"
    return None, f"the keys here are {', '.join(_keys_at(path[:-1]))}"


def _path(error: ErrorDetails) -> KeyPath:
    return tuple(part for part in error["loc"] if part not in SHAPE_TAGS and part != "[key]")


def _finding(tree: YamlNode, path: KeyPath, error: ErrorDetails) -> Finding:
    entry, _ = tree.find(path)
    key = dotted(path)
    if error["type"] == "missing":
        inner = next((name for name, field in fields_at(path).items() if field.is_required()), None)
        path = (*path, inner) if inner and path != ("reward",) else path
        key = dotted(path)
        hint = f"add it. {_description(path)}"
        return Finding(entry.key_position, "error", "missing-key", key, f"{key} is required", hint)
    if error["type"] == "faulty":
        what, hint = error["ctx"]["what"], error["ctx"]["hint"]
        return Finding(entry.key_position, "error", "invalid-value", key, f"{key} {what}", hint)
    expected, advice = _expectation(error)
    hint = advice or _description(path)
    position = entry.key_position if "[key]" in error["loc"] else entry.node.position
    message = f"{key} must be {expected}, not {_shown(error['input'])}"
    if takes_secret_name(path):
        # The value may be the secret itself.
        message = f"{key} must be {expected}"
        hint = "write `secrets: [NAME]`, and export NAME" if path == ("secrets",) else secrets_hint(path)
    elif isinstance(error["input"], str) and may_be_credential(str(path[-1]), error["input"]):
        message = f"{key} must be {expected}"
    elif _is_bare_function(path, error["input"]):
        hint = f"for your own function, write {{function: {error['input']}}}"
    elif isinstance(error["input"], str) and "：" in error["input"] and "map" in expected:
        message, hint = f"{message}: {FULL_WIDTH_COLON}", USE_ASCII_COLON
    elif isinstance(error["input"], str) and "，" in error["input"]:
        hint = "a full-width comma (，) does not separate items; type an ASCII comma"
    return Finding(position, "error", "invalid-value", key, message, hint)


def _is_bare_function(path: KeyPath, value: object) -> bool:
    """Whether a function's dotted path was written where a map with the key `function` belongs."""
    names = value.split(".") if isinstance(value, str) and len(value) < 200 else []
    return len(names) > 1 and all(map(str.isidentifier, names)) and "function" in fields_at(path)


def _expectation(error: ErrorDetails) -> tuple[str, str | None]:
    kind, context = error["type"], error.get("ctx", {})
    if kind == "expected":
        return context["expected"], context["hint"]
    if kind == "literal_error":
        choices = context["expected"].replace("'", "")
        close = nearest(str(error["input"]), choices.replace(" or ", ", ").split(", "))
        known = choice_hint(str(_path(error)[-1]), str(error["input"]))
        return choices, known or (f"did you mean {close}?" if close else None)
    for bound, words in _BOUNDS.items():
        if bound in context:
            return f"{words} {context[bound]}", None
    if kind in ("too_short", "too_long"):
        limit = f"at least {context['min_length']:,}" if kind == "too_short" else f"at most {context['max_length']:,}"
        return f"a {'map' if context['field_type'] == 'Dictionary' else 'list'} of {limit}", None
    return _EXPECTED.get(kind.split("_")[0], "another value"), None


def _shown(value: object) -> str:
    if isinstance(value, dict):
        return "a map" if value else "an empty map"
    if isinstance(value, list | tuple):
        return f"a list of {len(value):,}"
    text = "null" if value is None else repr(masked_source(str(value)[:2000]))
    return text if len(text) <= 60 else f"{text[:57]}..."


def _alternatives(annotation: Any) -> Iterator[Any]:
    """Yields the sections, maps and lists in a type, without unions and annotations."""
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


@lru_cache(256)
def fields_at(path: KeyPath) -> dict[str, Any]:
    annotation: Any = Job
    for part in path:
        if part in (fields := _own_fields(annotation)):
            annotation = fields[str(part)].annotation
        else:
            containers = [typing.get_args(o) for o in _alternatives(annotation) if typing.get_origin(o)]
            annotation = next((args[0] if args[-1] is ... else args[-1] for args in containers), None)
    return _own_fields(annotation)


def choices_at(path: KeyPath) -> list[str]:
    """The literal values that a key takes, such as grpo."""
    field = fields_at(path[:-1]).get(str(path[-1]))
    return [option for option in _alternatives(field.annotation) if isinstance(option, str)] if field else []


def _keys_at(path: KeyPath) -> list[str]:
    return [*fields_at(path), *([] if path else ["extends"])]


def _description(path: KeyPath) -> str:
    if not path:
        return ""
    field = fields_at(path[:-1]).get(str(path[-1]))
    return field.description if field else _description(path[:-1])


@cache
def all_keys(path: KeyPath = ()) -> tuple[KeyPath, ...]:
    names = () if path[-1:] == ("otherwise",) else fields_at(path)  # a reward again, and so without an end
    return tuple(key for name in names for key in ((*path, name), *all_keys((*path, name))))


def _nearest_key(path: KeyPath) -> KeyPath | None:
    """Finds a similar name in the same section, or the same name in another."""
    name, siblings = str(path[-1]).lower().replace("-", "_"), _keys_at(path[:-1])
    elsewhere = [key for key in all_keys() if name in (key[-1], dotted(key))]
    if elsewhere and name not in _GENERIC_NAMES and not nearest(name, siblings, 0.85):
        return max(elsewhere, key=lambda key: (key[0] == path[0], -len(key)))
    close = nearest(name, siblings, 0.9 if key_for_flag(name) else 0.7)
    return (*path[:-1], close) if close else None


class _Hole:
    """A value that could not be read. Every use raises TypeError or AttributeError."""

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("this value is not known")

    __bool__ = __eq__ = __hash__ = __repr__ = _refuse


def job_with_holes(data: dict[str, Any], faulty: Iterable[KeyPath], doubted: Iterable[KeyPath]) -> Job | None:
    """Builds a partial job, so that one typo does not hide unrelated findings.

    It lacks the `faulty` keys, and has holes at the `doubted` ones. Returns None if the defaults need those.
    """
    data = copy.copy(data)
    for path in faulty:
        _remove(data, path)
    try:
        job = Job.model_validate(data)
        for path in doubted:
            job = _with_hole(job, path)
        return with_defaults(job)
    except (ValidationError, *UNDECIDED):
        return None


def _remove(section: dict[Any, Any], path: KeyPath) -> None:
    if path and path[0] in section:
        if path[1:] and isinstance(section[path[0]], dict):
            section[path[0]] = dict(section[path[0]])
            _remove(section[path[0]], path[1:])
        else:
            del section[path[0]]


def _with_hole(value: Any, path: KeyPath) -> Any:
    if not (path and isinstance(value, Section) and path[0] in type(value).model_fields):
        return _Hole()
    name = str(path[0])
    return value.model_copy(update={name: _with_hole(getattr(value, name), path[1:])})
