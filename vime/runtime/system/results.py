"""Finds, compares and moves aside an output's earlier results, for both runtimes."""

import errno
import json
import os
import re
import shutil
from collections.abc import Collection
from itertools import count
from pathlib import Path
from typing import Any

from .records import BEACON, CHECKPOINTS, LAUNCH, LOCK

_ASIDE = "previous"
_FILE_SYSTEMS_OWN = "lost+found"  # at the top of a disk, and only root may move it


def differences(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"{key}: {json.dumps(earlier.get(key), ensure_ascii=False)} -> {json.dumps(now.get(key), ensure_ascii=False)}"
        for key in sorted({*earlier, *now})
        if earlier.get(key) != now.get(key)
    ]


def unused_path(path: Path) -> Path:
    candidates = (path.with_name(f"{path.name}-{number}") if number > 1 else path for number in count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def contents(folder: Path) -> list[Path]:
    """Lists a folder, without lost+found. A missing folder is empty."""
    return [path for path in folder.glob("*") if path.name != _FILE_SYSTEMS_OWN]


def checkpoints_by_step(output: Path) -> dict[int, Path]:
    """The bundled runtime's checkpoint folders, newest first."""
    folders = [path for path in (output / CHECKPOINTS).glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return dict(sorted(((int(folder.name.removeprefix("step-")), folder) for folder in folders), reverse=True))


def move_aside(output: Path, staying: Collection[str] = ()) -> None:
    """Moves the results to previous/. That is inside the output, which in a container is a mount point."""
    results = [
        path
        for path in contents(output)
        if path.name not in {LOCK, LAUNCH, BEACON, *staying} and path.name.partition("-")[0] != _ASIDE
    ]
    if not results:
        return
    aside = new_aside_folder(output)
    for path in results:
        move(path, aside / path.name)
    print(f"starting over; the earlier results are now in {aside}")


def new_aside_folder(output: Path) -> Path:
    (aside := unused_path(output / _ASIDE)).mkdir()
    return aside


def move(source: Path, target: Path) -> None:
    """Moves a file or folder. Of a mount point, such as checkpoints/ on its own disk, it moves the contents."""
    try:
        source.rename(target)
    except OSError as error:
        if error.errno == errno.EBUSY:  # `is_mount` would miss a bind mount from the same disk
            target.mkdir()
            for inner in contents(source):
                shutil.move(inner, target / inner.name)
        else:
            shutil.move(source, target)
