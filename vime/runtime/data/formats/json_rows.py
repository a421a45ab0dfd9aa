"""Reads JSON Lines, a JSON array, or a series of indented objects. In JSON Lines, a row's number is its line's."""

import json
import re
from typing import Any, TextIO

from vime.runtime.data.formats import Numbered
from vime.runtime.system.errors import JobError

_BETWEEN_ROWS = re.compile(r"\s*,?\s*")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(columns := dict(pairs)) < len(pairs):
        repeated = next(name for name, value in pairs if sum(name == other for other, _ in pairs) > 1)
        raise ValueError(f"the key {repeated!r} appears twice")
    return columns


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats)


def read_json_rows(path: str, file: TextIO) -> Numbered:
    is_document = re.match(r"\s*(\[|\{\s*\n)", file.read(4096))
    file.seek(0)
    if is_document:
        yield from _document(path, file.read().strip())
        return
    for number, line in enumerate(file, 1):
        # Concatenated files keep their byte-order marks.
        if line := line.strip().lstrip("\ufeff"):
            yield number, _line(line, f"{path}, row {number}")


def _line(line: str, origin: str) -> Any:
    """Parses one line of JSON Lines. Returns a JobError for an invalid one."""
    try:
        value, end = _decode(line, 0, origin)
    except JobError as error:
        return error
    if line[end:].strip() not in ("", ","):
        return JobError(f"{origin} has text after its value; put each row on its own line")
    return value


def _document(path: str, text: str) -> Numbered:
    """Parses an array, or a series of indented objects, a row at a time. json.loads would hold all rows at once."""
    end, number = int(is_array := text.startswith("[")), 0
    while (gap := _BETWEEN_ROWS.match(text, end)) and not text.startswith("]", gap.end()) and gap.end() < len(text):
        number += 1
        columns, end = _decode(text, gap.end(), f"{path}, row {number}")
        yield number, columns
    if (rest := text[end:].lstrip(", \t\n")) != "]" * is_array:
        problem = "has text after its array" if rest else "is truncated"
        raise JobError(f"{path} {problem}, after row {number}; it must hold one array, or an object a line")


def _decode(text: str, start: int, origin: str) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
        text[start:end].encode()
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, start) : error.pos + 20]
        raise JobError(f"{origin} is not valid JSON: {error.msg}, near {near!r}") from None
    except UnicodeError:
        raise JobError(f"{origin} is not UTF-8; save the file in that encoding") from None
    except (ValueError, RecursionError) as error:
        raise JobError(f"{origin} cannot be read: {error}") from None
    return value, end
