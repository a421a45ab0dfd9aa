"""Reads CSV and TSV. Every value stays text, so 007 keeps its zeros. The header is row 1, as in a spreadsheet."""

import csv
import re
import sys
from collections import Counter
from typing import Any, TextIO

from vime.runtime.data.formats import Numbered
from vime.runtime.system.errors import JobError

_QUOTING = 'put a value that has a separator, a line break or a " in quotes, and write each " in it twice'
_HEADER = "The first row must name the columns, so remove any title above it"


def read_csv_rows(path: str, file: TextIO, separator: str) -> Numbered:
    csv.field_size_limit(sys.maxsize)
    reader = csv.reader(file, strict=True, **_dialect(file, separator))
    header: list[str] = []
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            if not "".join(cells).strip():
                continue
            if not header:
                header = _header(path, cells)
            elif [cell.strip().lstrip("\ufeff") for cell in cells] != header:  # concatenated files repeat it
                yield number, _row(f"{path}, row {number}", header, cells)
    except csv.Error as error:
        raise JobError(f"{path}, row {number + 1} cannot be read ({error}); {_QUOTING}") from None


def _dialect(file: TextIO, separator: str) -> dict[str, Any]:
    """Reads from the header how values are separated. Leaves the file at its start, or after Excel's `sep=` line."""
    if stated := re.fullmatch(r"sep=(.)\n", file.readline()):
        return {"delimiter": stated[1]}
    file.seek(0)
    header = next((line for line in iter(file.readline, "") if line.strip()), "")
    file.seek(0)
    # Where the decimal mark is a comma, spreadsheets separate with semicolons.
    separator = next((each for each in (separator, "\t", ";", ",") if each in header), separator)
    return {"delimiter": separator, "skipinitialspace": f"{separator} " in header}


def _header(path: str, cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise JobError(f"{path} has the column {repeated[0]!r} twice in its first row, which must name the columns")
    return names


def _row(origin: str, header: list[str], cells: list[str]) -> dict[str, str] | JobError:
    if len(cells) != len(header):
        return JobError(f"{origin} has {len(cells)} values for {len(header)} columns; {_QUOTING}. {_HEADER}")
    try:
        "".join(cells).encode()
    except UnicodeError:
        return JobError(f"{origin} is not UTF-8; save the file in that encoding")
    # A value in a column without a name belongs to no key. It is an index, or what a stray separator has cut off.
    if not header[-1] and cells[-1]:
        return JobError(f"{origin} has a value beyond its last named column; {_QUOTING}. {_HEADER}")
    return {name: cell for name, cell in zip(header, cells, strict=True) if name}
