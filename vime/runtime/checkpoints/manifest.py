"""manifest.json: what makes a folder a whole checkpoint, or a final model, and what it was trained with."""

import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from vime.runtime.errors import JobError
from vime.runtime.heartbeat import report_progress
from vime.runtime.supervisor.records import read_json, write_whole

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
    files: dict[str, int] = {}  # each one's CRC-32

    @classmethod
    def read(cls, folder: Path) -> Self:
        fields = read_json(folder / MANIFEST)
        if (version := fields.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise JobError(
                f"{folder} has format {version}, and this vime reads {FORMAT_VERSION}; upgrade vime"
            )
        try:
            return cls.model_validate(fields)
        except ValueError:
            raise Damaged(f"its {MANIFEST} is missing or unreadable") from None

    def seal(self, folder: Path) -> None:
        names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
        sealed = self.model_copy(update={"files": _checksums(folder, names, flush=True)})
        write_whole(folder / MANIFEST, sealed.model_dump_json(indent=2) + "\n")

    def verify(self, folder: Path) -> None:
        try:
            found = _checksums(folder, list(self.files), flush=False)
        except FileNotFoundError as error:
            raise Damaged(f"{error.filename} is missing") from None
        if changed := [name for name, checksum in self.files.items() if found[name] != checksum]:
            raise Damaged(f"{changed[0]} is not as it was saved")


def _checksums(folder: Path, names: list[str], flush: bool) -> dict[str, int]:
    def checksum(name: str) -> int:
        value = 0
        with open(folder / name, "rb") as file:
            while block := file.read(16 << 20):
                report_progress(f"checking {folder}")
                value = zlib.crc32(block, value)
            if flush:
                os.fsync(file.fileno())
        return value

    with ThreadPoolExecutor(16) as pool:
        return dict(zip(names, pool.map(checksum, names), strict=True))
