"""The paths that a job reads and writes, and the nodes that need them."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vime.spec.job_file import JobFile
from vime.spec.models import Job
from vime.spec.models.algorithm import CustomFunction
from vime.spec.models.defaults import with_values
from vime.spec.models.inputs import is_folder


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
    if job.eval:
        sets = job.eval.sets.items()
        values["eval.data"] = {name: with_values(entry, {"path": _absolute(entry.path)}) for name, entry in sets}
    return with_values(job, values)


def _absolute(paths: Any) -> str | tuple[str, ...]:
    """Resolves one path or several. An absolute path is not changed."""
    if isinstance(paths, str):
        return paths if os.path.isabs(paths) else str(Path(paths).absolute())
    return tuple(str(_absolute(path)) for path in paths)


def paths_by_key(key: str, paths: str | tuple[str, ...]) -> dict[str, str]:
    return {key: paths} if isinstance(paths, str) else {f"{key}.{at}": path for at, path in enumerate(paths)}


def data_files(job: Job) -> Iterator[tuple[list[str], str]]:
    yield from (([key], path) for key, path in paths_by_key("data.path", job.data.path).items())
    for name, entry in job.eval.sets.items() if job.eval else ():
        # A set is written as a map with a path, or as the path alone.
        for key, path in paths_by_key(f"eval.data.{name}.path", entry.path).items():
            yield [key, key.replace(f"{name}.path", name, 1)], path


def models_by_key(job: Job) -> dict[str, str]:
    """The job's distinct model paths by key. Weights default to the path, and the reference to the weights."""
    keys = {getattr(job.model, name): f"model.{name}" for name in ("reference", "weights", "path")}
    return {key: path for path, key in keys.items()}


def node_paths(job: Job) -> Iterator[tuple[list[str], str]]:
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
    yield from data_files(job)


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
    training, generating = ({role.node for role in roles} for roles in (layout.trainer, layout.engines))
    loading = training if is_megatron else {layout.trainer[0].node}  # FSDP's first rank reads for all
    loaded = {model.weights: "model.weights"}
    if job.algorithm.kl_loss_coef:
        loaded.setdefault(model.reference, "model.reference")
    needs: dict[str, list[ModelNeed]] = {node.name: [] for node in layout.nodes}
    if job.runtime == "upstream":  # whose actors land where Ray puts them
        training = generating = loading = set(needs)
    for node in training | generating:
        is_read_whole = node in generating or (node in loading and (is_megatron or model.path in loaded))
        needs[node].append(ModelNeed("model.path", model.path, is_read_whole))
    for node in loading:
        needs[node] += [ModelNeed(key, path, True) for path, key in loaded.items() if path != model.path]
    return needs
