"""Looks up values in a row's nested columns, and writes such values as JSON."""

import json
from typing import Any


def column_value(columns: dict[str, Any], key: str) -> Any:
    """Looks up a column. A dotted key goes into maps and lists, also those that were saved as JSON text."""
    if key in columns:
        return columns[key]
    value: Any = columns
    for part in key.split("."):
        value = from_json_text(value)
        if isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            value = value.get(part) if isinstance(value, dict) else None
    return value


def from_json_text(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return json.loads(value, strict=False)
        except (ValueError, RecursionError):
            pass
    return value


def to_json_text(value: Any) -> str:
    """Writes any value that a row or a hook may hold. What JSON has no form for becomes text."""
    try:
        return json.dumps(value, ensure_ascii=False, default=as_json)
    except (TypeError, ValueError, RecursionError):  # a key that is not text, or a cycle
        return json.dumps(repr(value), ensure_ascii=False)


def as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
