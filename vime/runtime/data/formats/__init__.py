"""A reader for each file format. It yields a row's number with its columns, or with a JobError for a bad row."""

from collections.abc import Iterator
from typing import Any

Numbered = Iterator[tuple[int, Any]]
