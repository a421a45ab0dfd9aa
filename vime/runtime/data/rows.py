"""Reads the rows of data files. No row is skipped."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from vime.runtime.data.formats import Numbered
from vime.runtime.data.formats.csv_rows import read_csv_rows
from vime.runtime.data.formats.json_rows import read_json_rows
from vime.runtime.system.errors import JobError, located
from vime.runtime.system.nested import column_value, from_json_text

_GZIP = b"\x1f\x8b"
_OTHER_FORMATS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data; run `git lfs pull`",
    b"PK\x03\x04": "is a zip archive or a spreadsheet; save its rows as JSON Lines or CSV",
}
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_MEDIA_COLUMN = re.compile(r"(image|img|video|audio)(_?\d+|_url|_path|_file|_base64|_bytes)?(s?)")
_MEDIA_TEXT = re.compile(
    r"https?://|data:\w+/|iVBOR|/9j/|.*\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|avi|mov|wav|flac)(\?|$)", re.I
)


class Row(NamedTuple):
    origin: str  # for messages: "train.jsonl, row 7"
    columns: dict[str, Any]

    def get(self, key: str) -> Any:
        return column_value(self.columns, key)

    @property
    def metadata(self) -> dict[str, Any]:
        value = from_json_text(self.columns.get("metadata"))
        return value if isinstance(value, dict) else {} if value is None else {"value": value}

    def column(self, key: str, setting: str) -> Any:
        if (value := self.get(key)) is not None:
            return value
        if key in self.columns:
            raise JobError(f"{self.origin} has null for {key!r}; fill it in, or remove the row")
        names = ", ".join(map(repr, _names(self.columns))) or "nothing"
        raise JobError(f"{self.origin} has no {key!r}, only {names:.400}; set {setting}")

    def chosen_tools(self, offered: list[str]) -> list[str]:
        """The tools that the row's `tools` column names, or else all. It may hold names, or OpenAI's descriptions."""
        if (listed := from_json_text(self.columns.get("tools"))) in (None, ""):
            return offered
        items = re.findall(r"[^\s,'\"\[\]]+", listed) if isinstance(listed, str) else listed
        names = [
            column_value(item, "function.name") or item.get("name") if isinstance(item, dict) else item
            for item in (items if isinstance(items, list) else [items])
        ]
        if unknown := [name for name in names if name not in offered]:
            raise JobError(
                f"{self.origin} has the tool {unknown[0]!r:.80}, and rollout.tools has only {', '.join(offered)}; "
                "add it there, or correct the row's `tools` column"
            )
        return [name for name in offered if name in names]

    def require_text_only(self) -> None:
        if name := next((name for name, value in self.columns.items() if _is_media(name, value)), None):
            raise JobError(
                f"{self.origin} has {name!r}, but vime trains on text alone, so the model would never see it; "
                "remove such rows, or remove that column if their text is enough"
            )


def _names(columns: dict[str, Any]) -> Iterator[str]:
    for name, value in columns.items():
        if isinstance(value, dict) and value:
            yield from (f"{name}.{inner}" for inner in value if value[inner] is not None)
        else:
            yield name


def _is_media(name: str, value: Any) -> bool:
    """Whether a column holds images, video or sound. Under `image`, a coding task may name a container instead."""
    if not (value and (found := _MEDIA_COLUMN.fullmatch(name.lower()))):
        return False
    value = from_json_text(value)
    if isinstance(value, list):
        return any(_is_media("image", item) for item in value) or bool(found[3] and any(value))
    if isinstance(value, dict):
        return any(value.values())
    return isinstance(value, bytes) or (isinstance(value, str) and bool(_MEDIA_TEXT.match(value)))


def read_rows(path: str) -> Iterator[Row]:
    """Yields a file's rows, or raises JobError."""
    for row in read_rows_or_errors(path):
        if isinstance(row, JobError):
            raise row
        yield row


def read_rows_or_errors(path: str) -> Iterator[Row | JobError]:
    """Yields each row, or an error for an invalid one. It raises only if the rest of the file cannot be read."""
    number = 0
    try:
        for number, columns in _numbered_rows(path):
            if isinstance(columns, dict):
                yield Row(f"{path}, row {number}", columns)
            elif isinstance(columns, JobError):
                yield columns
            else:
                yield JobError(f'{path}, row {number} is not a JSON object, such as {{"prompt": ...}}')
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise JobError(f"{path} is truncated or damaged after row {number}: {error}") from None
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise JobError(f"cannot read the data file {located(path)}: {cause}") from None
    if not number:
        raise JobError(f"{path} holds no rows")


def _numbered_rows(path: str) -> Numbered:
    with open(path, "rb") as file:
        start, name = file.read(32), path.lower().removesuffix(".gz")
    for magic, problem in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise JobError(f"{path} {problem}")
    if (is_parquet := start.startswith(b"PAR1") or name.endswith(".parquet")) or name.endswith(".arrow"):
        try:
            from vime.runtime.data.formats.arrow_rows import read_arrow_rows
        except ImportError:
            raise JobError(f"reading {path} needs pyarrow; install vime[runtime]") from None
        yield from read_arrow_rows(path, "Parquet" if is_parquet else "Arrow")
        return
    opener: Any = gzip.open if start.startswith(_GZIP) else open
    with opener(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4))
    # With surrogateescape, a bad byte is an error of its own row, and the other rows can still be read.
    with opener(path, "rt", encoding=encoding, errors="surrogateescape") as text:
        separator = _SEPARATORS.get(name[-4:])
        yield from read_csv_rows(path, text, separator) if separator else read_json_rows(path, text)
