"""manifest.json: the step, the settings and the file checksums of a checkpoint or a final model."""

import json
import os
import zlib
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from vime.runtime.system.errors import JobError
from vime.runtime.system.heartbeat import report_progress
from vime.runtime.system.storage import StorageError, retry_storage, write_whole

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
READERS = 16  # the files that a node reads at once


class Damaged(Exception):
    pass


class Manifest(BaseModel, frozen=True):
    """A run's state besides the trainer's. Its random state is only the seed, `step` and `data_position`."""

    format_version: int = FORMAT_VERSION
    step: int = 0
    data_position: int = 0
    settings: dict[str, Any]
    hooks: dict[str, str] = {}  # fingerprints of the user's code and of reward URLs
    accepted_changes: list[str] = []
    metrics: dict[str, Any] = {}  # the step's so far, in case the run dies before it has written their line
    is_extra: bool = False  # saved only because it was the best so far
    best_basis: str = ""  # a fingerprint of what checkpoint.best is measured on
    best_since: int = 0  # the values up to this step were measured on something else
    files: dict[str, int] = {}  # each one's CRC-32

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Raises Damaged for a missing or invalid file. Any other error is the storage's, not the checkpoint's."""
        try:
            fields = json.loads(retry_storage(folder, (folder / MANIFEST).read_bytes))
            if (version := fields["format_version"]) != FORMAT_VERSION:
                raise JobError(f"{folder} has format {version}, and this vime reads {FORMAT_VERSION}; upgrade vime")
            return cls.model_validate(fields)
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            raise Damaged(f"its {MANIFEST} is missing or unreadable") from None

    def with_changes(self, changes: list[str]) -> Self:
        """Records changes that take effect after this step."""
        lines = [f"after step {self.step}, {change}" for change in changes]
        return self.model_copy(update={"accepted_changes": [*self.accepted_changes, *lines]})

    def seal(self, folder: Path, known: Mapping[Path, int] | None = None) -> None:
        """Writes the manifest with every file's checksum. `known` has those that the ranks have computed."""
        files = dict(known or {})
        files |= checksums([path for path in folder.rglob("*") if path.is_file() and path not in files], flush=True)
        names = {str(path.relative_to(folder)): value for path, value in sorted(files.items())}
        write_whole(folder / MANIFEST, self.model_copy(update={"files": names}).model_dump_json(indent=2) + "\n")

    def verify(self, folder: Path, names: Collection[str] | None = None) -> None:
        """Raises Damaged unless the files, by default all, are as they were saved."""
        names = self.files if names is None else names
        try:
            found = checksums([folder / name for name in names], flush=False)
        except FileNotFoundError as error:
            raise Damaged(f"{error.filename}: {error.strerror}") from None
        except StorageError as error:
            self.read(folder)  # raises too if the whole storage is down
            raise Damaged(str(error).partition(";")[0]) from None
        if changed := [name for name in names if found[folder / name] != self.files[name]]:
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

    def patiently(path: Path) -> int:
        return retry_storage(path, lambda: checksum(path))

    # A flush is never repeated: after a failure it reports success, though the data may be lost.
    with ThreadPoolExecutor(READERS) as pool:
        return dict(zip(paths, pool.map(checksum if flush else patiently, paths), strict=True))
