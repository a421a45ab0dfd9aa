"""Reads an output's JSON Lines files, which a crash may have cut short and a person may have edited."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

from vime.runtime.system.storage import retry_storage

JsonObject = dict[str, Any]
_LISTED_LINES = 5


class JsonLines(NamedTuple):
    rows: list[JsonObject]
    problem: str | None  # says which lines were left out

    @classmethod
    def read(cls, path: Path, is_valid: Callable[[JsonObject], bool] = bool) -> Self:
        # As bytes, since a response may hold characters at which text is split into lines.
        lines = enumerate(read_bytes(path).splitlines(), 1)
        rows = {number: parse_row(line, is_valid) for number, line in lines if line.strip()}
        problem = None
        if unread := [str(number) for number, row in rows.items() if row is None]:
            more = f" and {len(unread) - _LISTED_LINES} more" if len(unread) > _LISTED_LINES else ""
            problem = f"{path}: line {', '.join(unread[:_LISTED_LINES])}{more} could not be read"
        return cls([row for row in rows.values() if row is not None], problem)


def read_bytes(path: Path) -> bytes:
    """Reads a file, with retries. A missing one is empty."""
    return retry_storage(path, lambda: path.read_bytes() if path.exists() else b"")


def parse_row(line: bytes, is_valid: Callable[[JsonObject], bool]) -> JsonObject | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and is_valid(row) else None
