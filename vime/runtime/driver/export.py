"""Turns a checkpoint into a Hugging Face model, on a CPU and without Ray."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vime.runtime.models.adapter import with_adapters, write_adapter
from vime.runtime.models.checkpoint import Checkpoint, TensorStream, trained_shapes
from vime.runtime.models.config import transformers_config
from vime.runtime.models.export import write_model
from vime.runtime.models.files import model_folder
from vime.runtime.models.tokenizer import read_chat_template
from vime.runtime.output.checkpoints.fingerprints import files_fingerprint, is_same_content, model_fingerprint
from vime.runtime.output.checkpoints.manifest import Damaged, Manifest
from vime.runtime.output.checkpoints.store import TRAINER, best_checkpoint
from vime.runtime.output.paths import Output
from vime.runtime.system.errors import JobError
from vime.runtime.system.results import checkpoints_by_step, contents
from vime.runtime.trainers.checkpoint.weights import fsdp_weights, in_dtype, megatron_adapters, megatron_weights
from vime.runtime.transports.completeness import whole_model
from vime.spec.job_file import JobFile
from vime.spec.loading.tree import put
from vime.spec.models import Job
from vime.spec.models.defaults import with_values
from vime.spec.models.inputs import is_folder
from vime.spec.models.training import Lora
from vime.spec.planning.paths import with_absolute_paths

_PARTIAL = ".partial-"  # a killed export leaves such a folder


def export(
    output: Output,
    step: int | str | None,
    folder: Path,
    file_bytes: int,
    model: dict[str, str],
    accepts_changes: bool = False,
) -> int:
    """Writes a checkpoint as a model in `folder`, and returns its step.

    `model` has new values for the job's `model.*` paths, for files that have moved.
    """
    if folder.exists() and (
        not folder.is_dir() or any(not each.name.startswith(_PARTIAL) for each in contents(folder))
    ):
        raise JobError(f"{folder} already exists; give a new or an empty folder")
    if not output.job_file.exists():
        raise JobError(f"{output.root} has no job.json; give a job's output, which is <output_root>/<name>")
    job = JobFile.read(output.job_file).job
    if "model.path" in model and job.model.weights == job.model.path:
        model = {"model.weights": model["model.path"]} | model
    checkpoint = output.checkpoint(step := _choose_step(job, output, step))
    try:
        job = with_absolute_paths(with_values(_as_saved(job, manifest := Manifest.read(checkpoint)), model))
        original, chat_template = _model_files(job)
        if not accepts_changes:
            _require_same_files(job, manifest)
        manifest.verify(checkpoint)
    except Damaged as error:
        raise JobError(f"{checkpoint} is damaged: {error}; choose another with --step") from None
    adapters = _adapters(job, checkpoint / TRAINER)
    tensors = _weights(job, checkpoint / TRAINER, adapters)
    folder.mkdir(parents=True, exist_ok=True)
    # Inside the folder, which may be a mount point. config.json comes last, so a part is never taken for a model.
    with tempfile.TemporaryDirectory(dir=folder, prefix=_PARTIAL) as partial:
        tensors = whole_model(tensors, trained_shapes(original), original)
        write_model(tensors, job, chat_template, Path(partial), file_bytes)
        if adapters:
            write_adapter(adapters, job, Path(partial))
        for path in sorted(Path(partial).iterdir(), key=lambda path: path.name == "config.json"):
            shutil.move(path, folder)
    return step


def _adapters(job: Job, saved: Path) -> dict[str, Tensor]:
    if not job.train.lora:
        return {}
    is_megatron = job.train.backend == "megatron"
    return dict(megatron_adapters(saved) if is_megatron else fsdp_weights(saved, getattr(torch, job.model.dtype)))


def _weights(job: Job, saved: Path, adapters: dict[str, Tensor]) -> TensorStream:
    """Reads the trained weights. With LoRA, it merges the checkpoint's adapters into the starting weights."""
    dtype = getattr(torch, job.model.dtype)
    if job.train.lora:
        frozen = Checkpoint(_frozen_folder(job)).trained()
        return with_adapters(((name, in_dtype(name, each, dtype)) for name, each in frozen), adapters, job.train.lora)
    if job.train.backend == "megatron":
        return megatron_weights(saved, transformers_config(model_folder(job.model.path), job.model.config_overrides))
    return fsdp_weights(saved, dtype)


def _frozen_folder(job: Job) -> Path:
    path = job.model.weights
    if is_folder(path) and not (Path(path) / "config.json").exists():
        raise JobError(
            f"this checkpoint has only adapters, and {path} is not the Hugging Face folder of their frozen weights; "
            "give that with --weights, and pass --accept-changes if it is a converted copy"
        )
    return model_folder(path)


def _choose_step(job: Job, output: Output, step: int | str | None) -> int:
    if job.runtime == "upstream":
        raise JobError("upstream's train.py wrote these checkpoints; convert them with its own tools")
    if not (saved := list(checkpoints_by_step(output.root))):
        raise JobError(f"{output.root} has no checkpoint{'; its final model is in model/' * output.model.exists()}")
    choose = f"give --step one of {', '.join(map(str, reversed(saved)))}"
    if step == "best":
        if not (metric := job.checkpoint and job.checkpoint.best):
            raise JobError(f"the job has no checkpoint.best to compare its steps by; {choose}")
        if not (best := best_checkpoint(output, metric)):
            raise JobError(f"no checkpoint's step has a value of {metric}; {choose}")
        return best.step
    if step not in (None, *saved):
        raise JobError(f"{output.root} has no checkpoint of step {step}; {choose}")
    return int(saved[0] if step is None else step)


def _as_saved(job: Job, manifest: Manifest) -> Job:
    """The job with the checkpoint's model settings. It may have been resumed with others since."""
    overrides: dict[str, Any] = {}
    for key, value in manifest.settings.items():
        if key.startswith(prefix := "model.config_overrides."):
            put(overrides, key.removeprefix(prefix), value)
    saved = {"model.dtype": manifest.settings["model.dtype"], "model.config_overrides": overrides}
    saved |= {} if "model.chat_template" in manifest.settings else {"model.chat_template": None}
    saved["data.chat_template"] = manifest.settings.get("data.chat_template", job.data.chat_template)
    lora = {key.rpartition(".")[2]: value for key, value in manifest.settings.items() if key.startswith("train.lora.")}
    return with_values(job, saved | {"train.lora": Lora(**lora) if lora else None})


def _model_files(job: Job) -> tuple[Path, str | None]:
    """The starting model's folder and the job's chat template, from which all but the weights are taken."""
    path = job.model.path
    if is_folder(path) and not any(Path(path).glob("*.safetensors")):
        raise JobError(f"{path} is not here, or lacks its weights; give the whole starting model with --model")
    if job.model.chat_template and not Path(job.model.chat_template).is_file():
        raise JobError(f"the job's template {job.model.chat_template} is not here; give it with --chat-template")
    return model_folder(path), read_chat_template(job.model)


def _require_same_files(job: Job, manifest: Manifest) -> None:
    """Checks that the model's files and the template are those that were trained with. A hub id counts by its name."""
    saved, template = manifest.settings, job.model.chat_template
    differs = {
        ("--model", "starting model"): _has_changed(saved["model.path"], job.model.path),
        ("--weights", "frozen model"): job.train.lora
        and _has_changed(saved["model.weights"], str(_frozen_folder(job))),
        ("--chat-template", "chat template"): saved.get("model.chat_template")
        != (template and files_fingerprint([template])),
    }
    for flag, what in filter(differs.get, differs):
        raise JobError(
            f"step {manifest.step} was trained with another {what} than this one; give that with {flag}, "
            "or pass --accept-changes"
        )


def _has_changed(saved: str, path: str) -> bool:
    now = model_fingerprint(path)
    return now.startswith("content ") == saved.startswith("content ") and not is_same_content(saved, now)
