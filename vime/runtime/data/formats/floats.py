"""Reads Parquet's 16-bit and 32-bit floats as the decimals that were saved: 0.1, not 0.10000000149011612."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from pyarrow import types

Reader = Callable[[Any], Any]


def decimal_reader(kind: Any) -> Reader | None:
    """Returns a converter for values of this Arrow type, or None if it has no narrow float at any depth."""
    read = _reader(getattr(kind, "storage_type", kind))
    return read and (lambda value: None if value is None else read(value))


def _reader(kind: Any) -> Reader | None:
    if types.is_float16(kind) or types.is_float32(kind):
        return partial(_as_decimal, np.float16 if types.is_float16(kind) else np.float32)
    if types.is_struct(kind):
        readers = {field.name: read for field in kind if (read := decimal_reader(field.type))}
        return partial(_with_fields, readers) if readers else None
    if types.is_map(kind):
        read_item = decimal_reader(kind.item_type)
        return read_item and (lambda items: {key: read_item(item) for key, item in items.items()})
    if not (hasattr(kind, "value_type") and (read_value := decimal_reader(kind.value_type))):
        return None
    return read_value if types.is_dictionary(kind) else lambda values: list(map(read_value, values))


def _with_fields(readers: dict[str, Reader], fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {name: read(fields[name]) for name, read in readers.items()}


def _as_decimal(narrow: Any, value: float) -> float:
    """The shortest decimal that gives the same float. A whole number such as 2^30 keeps all its digits."""
    shortest = float(str(narrow(value)))
    is_round = shortest == float(f"{shortest:.{np.finfo(narrow).precision}g}")
    return float(value) if float(value).is_integer() and not is_round else shortest
