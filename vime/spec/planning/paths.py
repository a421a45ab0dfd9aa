"""The paths that a job reads and writes, and the nodes that need them."""

import os
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from vime.spec.job_file import JobFile
from vime.spec.models import Job
from vime.spec.models.algorithm import CustomFunction
from vime.spec.models.defaults import with_values
from vime.spec.models.inputs import is_folder

# In their order of precedence, each with the cache's place below the folder that it names.
HUB_CACHE_VARIABLES = {"HF_HUB_CACHE": "", "HF_HOME": "/hub"}


def with_absolute_paths(job: Job) -> Job:
    """Resolves the job's relative paths against the working folder, which a hook may change later."""
    paths = {
        "output_root": job.output_root,
        "python_path": job.python_path,
        "data.path": job.data.path,
        "model.chat_template": job.model.chat_template,
        "tracking.tensorboard.path": job.tracking.tensorboard and job.tracking.tensorboard.path,
    }
    models = {f"model.{name}": getattr(job.model, name) for name in ("path", "weights", "reference")}
    paths |= {key: path for key, path in models.items() if is_folder(path)}
    values: dict[str, Any] = {key: _absolute(path) for key, path in paths.items() if path}
    for key, entries in {"data.sources": job.data.mixed, "eval.data": job.eval and job.eval.sets}.items():
        if entries:
            values[key] = {name: with_values(each, {"path": _absolute(each.path)}) for name, each in entries.items()}
    return with_values(job, values)


def _absolute(paths: Any) -> str | tuple[str, ...]:
    """Resolves one path or several. An absolute path is not changed."""
    if isinstance(paths, str):
        return paths if os.path.isabs(paths) else str(Path(paths).absolute())
    return tuple(str(_absolute(path)) for path in paths)


def paths_by_key(key: str, paths: str | tuple[str, ...]) -> dict[str, str]:
    return {key: paths} if isinstance(paths, str) else {f"{key}.{at}": path for at, path in enumerate(paths)}


def data_paths(job: Job) -> Iterator[tuple[list[str], str]]:
    """Yields each file, folder or pattern of data, with the keys under which it may be written."""
    for section, rows in job.all_rows.items():
        # A source or a set is written as a map with a path, or as the path alone.
        for key, path in paths_by_key(f"{section}.path", rows.path).items():
            yield [key, *[key.replace(f"{section}.path", section, 1)] * (section != "data")], path


def is_pattern(path: str) -> bool:
    return re.search(r"[*?[]", path) is not None


def path_to_mount(path: str) -> str:
    """A data path, or the folder that it searches if it is a pattern. The host's root is never mounted."""
    parts = list(takewhile(lambda part: not is_pattern(part), PurePosixPath(path).parts))
    return str(PurePosixPath(*parts)) if len(parts) > 1 else path


def models_by_key(job: Job) -> dict[str, str]:
    """The job's distinct model paths by key. Weights default to the path, and the reference to the weights."""
    keys = {getattr(job.model, name): f"model.{name}" for name in ("reference", "weights", "path")}
    return {key: path for path, key in keys.items()}


def hub_cache(job: Job) -> tuple[str, str] | None:
    """The variable in `env` that places Hugging Face's cache, and the cache's folder. None if no model is a hub id."""
    if all(map(is_folder, models_by_key(job).values())):
        return None
    folders = ((name, job.env[name] + below) for name, below in HUB_CACHE_VARIABLES.items() if job.env.get(name))
    return next(folders, None)


def node_paths(job: Job) -> Iterator[tuple[list[str], str]]:
    """Yields each path that the spec names on the nodes, with the keys under which it may be written."""
    paths = {"output_root": job.output_root, **paths_by_key("python_path", job.python_path)}
    paths |= {key: path for key, path in models_by_key(job).items() if is_folder(path)}
    if job.model.chat_template:
        paths["model.chat_template"] = job.model.chat_template
    if job.hardware.is_ascend:
        paths["cluster.cann_path"] = job.cluster.cann_path
    if job.runtime == "upstream":
        paths["upstream.path"] = job.upstream.path
    if job.container and job.container.npu_smi:
        paths["container.npu_smi"] = job.container.npu_smi
    if job.tracking.tensorboard and job.tracking.tensorboard.path:
        paths["tracking.tensorboard.path"] = job.tracking.tensorboard.path
    yield from (([key], path) for key, path in paths.items())
    yield from data_paths(job)


def imports_policy_loss(compiled: JobFile, node: str) -> bool:
    """Whether this node has a trainer rank that imports the user's policy loss, and so needs `python_path`."""
    is_custom = isinstance(compiled.job.algorithm.policy_loss, CustomFunction)
    return is_custom and any(slot.node == node for slot in compiled.layout.trainer)


class ModelNeed(NamedTuple):
    key: str
    path: str
    reads_weights: bool  # and not only the config


def models_by_node(compiled: JobFile) -> dict[str, list[ModelNeed]]:
    job, layout, model = compiled.job, compiled.layout, compiled.job.model
    is_megatron = job.train.backend == "megatron"
    training = {slot.node for slot in layout.trainer}
    generating = {part.node for engine in layout.engines for part in engine.parts}
    loaded = {model.weights: "model.weights"}
    if job.loads_reference:
        loaded.setdefault(model.reference, "model.reference")
    needs: dict[str, list[ModelNeed]] = {node.name: [] for node in layout.nodes}
    if job.runtime == "upstream":  # whose actors land where Ray puts them
        training = generating = set(needs)
    for node in training | generating:
        is_read_whole = node in generating or (node in training and (is_megatron or model.path in loaded))
        needs[node].append(ModelNeed("model.path", model.path, is_read_whole))
    for node in training:
        needs[node] += [ModelNeed(key, path, True) for path, key in loaded.items() if path != model.path]
    return needs
