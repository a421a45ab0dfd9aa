"""The model's files, and its config.json against the spec."""

import json
import os
from importlib.util import find_spec
from pathlib import Path

from pydantic import ValidationError

from vime.runtime.doctor.base import Problem, Problems, Site, error, listed
from vime.runtime.errors import located
from vime.runtime.supervisor.records import read_json
from vime.spec import rules
from vime.spec.defaults import with_values
from vime.spec.model_needs import models_by_node
from vime.spec.models.architecture import FAMILIES, Architecture
from vime.spec.models.inputs import is_folder

_DOWNLOAD_AGAIN = "download the model again"


def local_folder(path: str) -> Path | None:
    """Nothing is downloaded, so a hub model counts only if the cache has it whole."""
    if is_folder(path):
        return Path(path).absolute() if os.path.isdir(path) else None
    folder = _cached_folder(path)
    is_whole = folder and (folder / "tokenizer_config.json").exists() and not any(_check_weights(folder))
    return folder if is_whole else None


def _cached_folder(hub_id: str) -> Path | None:
    if find_spec("huggingface_hub") is None:
        return None
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(hub_id, "config.json")
    return Path(config).parent if isinstance(config, str) else None


def real_architecture(site: Site) -> Architecture | None:
    folder = local_folder(site.job.model.path)
    try:
        return Architecture.from_config(read_json(folder / "config.json")) if folder else None
    except ValidationError:  # transformers knows models that name their sizes otherwise
        return None


def real_shape(site: Site) -> Architecture | None:
    """For estimates: the model's own, or else the spec's."""
    shape = real_architecture(site) or site.job.model.architecture
    return shape if shape and shape.model_type in FAMILIES else None


def check_files(site: Site) -> Problems:
    for need in models_by_node(site.compiled)[site.node.name]:
        yield from _check_model(site, *need)


def _check_model(site: Site, key: str, path: str, reads_weights: bool) -> Problems:
    if not is_folder(path):
        is_offline = os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
        if is_offline and not _cached_folder(path):
            yield error(f"{path} is not in the hub's cache, and HF_HUB_OFFLINE is set", "download it first")
    elif not (folder := local_folder(path)):
        yield error(f"{key} is {located(path)}, which is no folder on this node", "copy the model there, or correct it")
    elif key != "model.path" and _is_torch_dist(folder):
        if site.job.train.backend != "megatron":
            yield error(f"{path} is a Megatron checkpoint", f"give {key} a Hugging Face folder")
    else:
        if not read_json(folder / "config.json"):
            yield error(f"{path} has no config.json that can be read", f"give {key} a Hugging Face folder")
        if reads_weights:
            yield from _check_weights(folder)


def _is_torch_dist(folder: Path) -> bool:
    has_marker = (folder / "latest_checkpointed_iteration.txt").exists()
    return any(folder.glob("*/.metadata" if has_marker else ".metadata"))


def _check_weights(folder: Path) -> Problems:
    present = {path.name for path in folder.glob("*.safetensors")}
    index = read_json(folder / "model.safetensors.index.json").get("weight_map", {})
    names = sorted({"model.safetensors"} & present or set(index.values()) or present)
    if not present and any(folder.glob("pytorch_model*.bin")):
        return
    if not names:
        yield error(f"{folder} holds no weights", _DOWNLOAD_AGAIN)
    faults: dict[str, list[str]] = {}
    for name in names:
        if fault := _fault(folder / name):
            faults.setdefault(fault, []).append(name)
    for fault, files in faults.items():
        yield error(f"in {folder}, {listed(files)}: {fault}", _DOWNLOAD_AGAIN)


def _fault(path: Path) -> str | None:
    """A safetensors file starts with its header's length, and the header says where the file ends."""
    try:
        with open(path, "rb") as file:
            if (start := file.read(8)) == b"version ":
                return "a Git LFS pointer, not the weights"
            length = int.from_bytes(start, "little")
            header = json.loads(file.read(min(length, 100 << 20)))
        ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
        return "cut short" if path.stat().st_size < 8 + length + max(ends, default=0) else None
    except FileNotFoundError:
        return "a link to a file that is not there" if path.is_symlink() else "missing"
    except OSError as failure:
        return failure.strerror
    except (ValueError, LookupError, TypeError, AttributeError):
        return "damaged"


def check_shape(site: Site) -> Problems:
    if not (real := real_architecture(site)):
        return
    job, stated = site.job, site.job.model.architecture
    if stated and (differences := stated.differences(real)):
        values = ", ".join(f"{name} is {theirs}, not {ours}" for name, (ours, theirs) in differences.items())
        yield error(
            f"the config.json of {job.model.path} differs from model.architecture: {values}",
            "correct model.path, or set model.architecture to that file",
        )
    if site.is_head and real != stated and real.model_type in FAMILIES:
        known = {(violation.rule, violation.severity) for violation in rules.check(job)}
        for found in rules.check(with_values(job, {"model.architecture": real})):
            if (found.rule, found.severity) not in known:
                yield Problem(found.severity, f"{found.key}: {found.message}; {found.hint} [{found.rule}]")
