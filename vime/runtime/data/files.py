"""Expands the data paths of a spec, which are files, folders and glob patterns, into files."""

import glob
import os
import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from vime.runtime.system.errors import JobError, located
from vime.runtime.system.storage import read_json
from vime.spec.models.base import as_tuple
from vime.spec.planning.paths import is_pattern

_DATA_ENDING = re.compile(r"\.(parquet|arrow|(jsonl?|ndjson|csv|tsv)(\.gz)?)$", re.IGNORECASE)
# What tools and people leave beside the shards. Any other file might hold rows, so it is not skipped.
_NOT_DATA = re.compile(r"[._].*|(readme|licen[cs]e)(\.txt|\.rst)?|.*\.(md|py|lock)|dataset_infos?\.json", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?![a-z])")


def data_files(paths: str | tuple[str, ...]) -> list[str]:
    """Lists the files in the order in which they are read. A missing file is left for its reader to report."""
    return [file for path in as_tuple(paths) for match in _matches(path) for file in _files_at(match)]


def _matches(path: str) -> list[str]:
    if os.path.exists(path) or not is_pattern(path):
        return [path]
    num_fixed = len(list(takewhile(lambda part: not is_pattern(part), Path(path).parts)))
    found = [match for match in glob.glob(path, recursive=True) if _may_be_data(Path(match).parts[num_fixed:])]
    if "**" in path:  # it matches each folder, and the files in it too
        found = [match for match in found if not os.path.isdir(match)]
    if not found:
        raise JobError(f"no file matches {located(path)}; check the pattern, and that its storage is mounted")
    return sorted(found, key=_numbers_in_order)


def _files_at(path: str) -> list[str]:
    if not (folder := Path(path)).is_dir():
        return [path]
    if splits := read_json(folder / "dataset_dict.json").get("splits"):
        raise JobError(f"{path} holds the splits {', '.join(splits)}; name one, such as {folder / splits[0]}")
    if saved := read_json(folder / "state.json").get("_data_files"):  # by save_to_disk, beside which caches may lie
        return [str(folder / entry["filename"]) for entry in saved]
    return [str(folder / name) for name in _shards(folder)]


def _shards(folder: Path) -> list[str]:
    """The names of a folder's files, at any depth. They must be of one format and one split."""
    names = sorted(glob.glob("**", root_dir=folder, recursive=True), key=_numbers_in_order)
    names = [name for name in names if not (folder / name).is_dir() and _may_be_data(Path(name).parts)]
    endings = {name: found[0] for name in names if (found := _DATA_ENDING.search(name))}
    if not endings:
        raise JobError(f"the folder {folder} holds no data file{f', only such as {names[0]}' if names else ''}")
    sizes = Counter[str]()
    for name, ending in endings.items():
        sizes[ending] += (folder / name).stat().st_size
    main = max(sorted(sizes), key=sizes.__getitem__)
    splits = {split: name for name in endings for split in _SPLIT.findall(name.lower())[-1:]}
    if len(splits) > 1:
        problem = f"mixes the splits {' and '.join(sorted(splits))}"
        pattern = _pattern_of_split(split := "train" if "train" in splits else min(splits), splits[split], main)
    elif other := next((name for name in names if endings.get(name) != main), None):
        problem, pattern = f"has {other} beside its {main} files", f"**/*{main}"
    else:
        return names
    raise JobError(f"the folder {folder} {problem}; choose its files with a pattern, such as {folder}/{pattern}")


def _pattern_of_split(split: str, name: str, ending: str) -> str:
    """Suggests a glob for one split. `name` is one of its files, with the split in its own name or a folder's."""
    return f"**/*{split}*{ending}" if split in Path(name).name.lower() else f"**/*{split}*/**/*{ending}"


def _may_be_data(parts: Sequence[str]) -> bool:
    return not any(map(_NOT_DATA.fullmatch, parts))


def _numbers_in_order(name: str) -> list[str | int]:
    """A sort key by which part-2 comes before part-10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name))]
