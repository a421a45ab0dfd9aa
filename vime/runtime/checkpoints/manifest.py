"""manifest.json: what makes a folder a whole checkpoint, or a final model, and what it was trained with."""

import errno
import json
import os
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from vime.runtime.errors import JobError
from vime.runtime.heartbeat import report_progress
from vime.runtime.supervisor.records import write_whole

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class Damaged(Exception):
    pass


class Manifest(BaseModel, frozen=True):
    """With the seed among the settings, `step` and `data_position` are all the random state that a run has."""

    format_version: int = FORMAT_VERSION
    step: int = 0
    data_position: int = 0
    settings: dict[str, Any]
    accepted_changes: list[str] = []
    metrics: dict[str, Any] = {}  # the step's so far, in case the run dies before it has written their line
    files: dict[str, int] = {}  # each one's CRC-32

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Other errors than a missing file are the storage's, and say nothing of the checkpoint."""
        try:
            fields = json.loads((folder / MANIFEST).read_bytes())
            if (version := fields["format_version"]) != FORMAT_VERSION:
                raise JobError(f"{folder} has format {version}, and this vime reads {FORMAT_VERSION}; upgrade vime")
            return cls.model_validate(fields)
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            raise Damaged(f"its {MANIFEST} is missing or unreadable") from None

    def seal(self, folder: Path, known: Mapping[Path, int] | None = None) -> None:
        """`known` has the checksums that the files' writers took, on their own nodes."""
        files = dict(known or {})
        files |= checksums([path for path in folder.rglob("*") if path.is_file() and path not in files], flush=True)
        names = {str(path.relative_to(folder)): value for path, value in sorted(files.items())}
        write_whole(folder / MANIFEST, self.model_copy(update={"files": names}).model_dump_json(indent=2) + "\n")

    def verify(self, folder: Path) -> None:
        try:
            found = checksums([folder / name for name in self.files], flush=False)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EIO):
                raise Damaged(f"{error.filename or 'a file'}: {error.strerror}") from None
            raise
        if changed := [name for name, checksum in self.files.items() if found[folder / name] != checksum]:
            raise Damaged(f"{changed[0]} is not as it was saved")


def checksums(paths: list[Path], flush: bool) -> dict[Path, int]:
    def checksum(path: Path) -> int:
        value = 0
        with open(path, "rb") as file:
            while block := file.read(16 << 20):
                report_progress(f"checking {path.parent}")
                value = zlib.crc32(block, value)
            if flush:
                os.fsync(file.fileno())
        return value

    with ThreadPoolExecutor(16) as pool:
        return dict(zip(paths, pool.map(checksum, paths), strict=True))
