"""Reads Parquet, and the Arrow files of a Hugging Face dataset."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow
from pyarrow.parquet import ParquetFile

from vime.runtime.data.formats import Numbered
from vime.runtime.data.formats.floats import decimal_reader
from vime.runtime.system.errors import JobError

_BATCH_ROWS = 1024
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def read_arrow_rows(path: str, kind: str) -> Numbered:
    """`kind` is Parquet or Arrow."""
    number = 0
    try:
        # Opened here, so that pyarrow never takes the path for the address of a remote store.
        with open(path, "rb") as file:
            for batch in _batches(file, kind):
                if len(set(names := batch.schema.names)) < len(names):
                    raise JobError(f"{path} has the column {max(names, key=names.count)!r} twice; rename one")
                as_decimals = decimal_reader(pyarrow.struct(batch.schema))
                for start in range(0, len(batch), _BATCH_ROWS):
                    for columns in batch.slice(start, _BATCH_ROWS).to_pylist(maps_as_pydicts="strict"):
                        number += 1
                        yield number, as_decimals(columns) if as_decimals else columns
    except (pyarrow.ArrowException, ValueError, KeyError) as error:
        where = f" after row {number}" if number else ""
        raise JobError(f"{path} is truncated, damaged or not {kind}{where}: {error}") from None


def _batches(file: IO[bytes], kind: str) -> Iterator[Any]:
    is_random_access = file.read(6) == b"ARROW1"
    file.seek(0)
    if kind == "Parquet":
        yield from ParquetFile(file, buffer_size=1 << 20).iter_batches(_BATCH_ROWS)
    elif is_random_access:
        reader = pyarrow.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pyarrow.ipc.open_stream(file)
        file.seek(-len(_END_OF_STREAM), 2)
        if file.read() != _END_OF_STREAM:  # pyarrow takes a file that is cut between two batches for a whole one
            raise ValueError("its end marker is missing")
