"""Reads the rows of data files. No row is skipped."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from vime.runtime.errors import JobError


class Row(NamedTuple):
    origin: str  # for messages: "train.jsonl, row 7"
    columns: dict[str, Any]

    def column(self, key: str, setting: str) -> Any:
        value: Any = self.columns
        for part in [key] if key in self.columns else key.split("."):
            if not isinstance(value, dict) or value.get(part) is None:
                raise JobError(f"{self.origin} has no {key!r}, only {', '.join(self.columns)}; set {setting}")
            value = value[part]
        return value


def read_rows(path: str) -> Iterator[Row]:
    if not path.endswith(".jsonl"):
        raise JobError(f"{path} is not a .jsonl file, and this version's runtime reads no other")
    try:
        with open(path, encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield _parse(line, f"{path}, row {number}")
    except (OSError, UnicodeDecodeError) as error:
        raise JobError(f"cannot read the data file {path}: {getattr(error, 'strerror', error)}") from None


def _parse(line: str, origin: str) -> Row:
    try:
        columns = json.loads(line)
    except ValueError as error:
        raise JobError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(columns, dict):
        raise JobError(f"{origin} is not a JSON object")
    return Row(origin, columns)
