"""Turns a checkpoint into a Hugging Face model, on a CPU and without Ray."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from vime.runtime.models.checkpoint import trained_shapes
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
from vime.runtime.trainers.checkpoint.weights import fsdp_weights, megatron_weights
from vime.runtime.transports.completeness import whole_model
from vime.spec.job_file import JobFile
from vime.spec.loading.tree import put
from vime.spec.models import Job
from vime.spec.models.defaults import with_values
from vime.spec.models.inputs import is_folder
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
    """Returns the step that was exported. `model` has the keys of the job's model that are elsewhere here."""
    if folder.exists() and (
        not folder.is_dir() or any(not each.name.startswith(_PARTIAL) for each in contents(folder))
    ):
        raise JobError(f"{folder} already exists; give a new or an empty folder")
    if not output.job_file.exists():
        raise JobError(f"{output.root} has no job.json; give a job's output, which is <output_root>/<name>")
    job = JobFile.read(output.job_file).job
    checkpoint = output.checkpoint(step := _choose_step(job, output, step))
    try:
        job = with_absolute_paths(with_values(_as_saved(job, manifest := Manifest.read(checkpoint)), model))
        original, chat_template = _model_files(job)
        if not accepts_changes:
            _require_same_files(job, manifest)
        manifest.verify(checkpoint)
    except Damaged as error:
        raise JobError(f"{checkpoint} is damaged: {error}; choose another with --step") from None
    if job.train.backend == "megatron":
        tensors = megatron_weights(checkpoint / TRAINER, transformers_config(original, job.model.config_overrides))
    else:
        tensors = fsdp_weights(checkpoint / TRAINER, getattr(torch, job.model.dtype))
    folder.mkdir(parents=True, exist_ok=True)
    # Inside the folder, which may be a mount point. config.json comes last, so a part is never taken for a model.
    with tempfile.TemporaryDirectory(dir=folder, prefix=_PARTIAL) as partial:
        tensors = whole_model(tensors, trained_shapes(original), original)
        write_model(tensors, job, chat_template, Path(partial), file_bytes)
        for path in sorted(Path(partial).iterdir(), key=lambda path: path.name == "config.json"):
            shutil.move(path, folder)
    return step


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
    """The job may have been resumed with other settings since the checkpoint."""
    overrides: dict[str, Any] = {}
    for key, value in manifest.settings.items():
        if key.startswith(prefix := "model.config_overrides."):
            put(overrides, key.removeprefix(prefix), value)
    saved = {"model.dtype": manifest.settings["model.dtype"], "model.config_overrides": overrides}
    saved |= {} if "model.chat_template" in manifest.settings else {"model.chat_template": None}
    saved["data.chat_template"] = manifest.settings.get("data.chat_template", job.data.chat_template)
    return with_values(job, saved)


def _model_files(job: Job) -> tuple[Path, str | None]:
    """The starting model's folder and the job's chat template, from which all but the weights are taken."""
    path = job.model.path
    if is_folder(path) and not any(Path(path).glob("*.safetensors")):
        raise JobError(f"{path} is not here, or lacks its weights; give the whole starting model with --model")
    if job.model.chat_template and not Path(job.model.chat_template).is_file():
        raise JobError(f"the job's template {job.model.chat_template} is not here; give it with --chat-template")
    return model_folder(path), read_chat_template(job.model)


def _require_same_files(job: Job, manifest: Manifest) -> None:
    """Other files would give the weights another config, tokenizer or template. A hub id counts by its name."""
    saved, template = manifest.settings, job.model.chat_template
    now = model_fingerprint(job.model.path)
    is_comparable = now.startswith("content ") == saved["model.path"].startswith("content ")
    differs = {
        "--model": is_comparable and not is_same_content(saved["model.path"], now),
        "--chat-template": saved.get("model.chat_template") != (template and files_fingerprint([template])),
    }
    if flag := next(filter(differs.get, differs), None):
        what = "starting model" if flag == "--model" else "chat template"
        raise JobError(
            f"step {manifest.step} was trained with another {what} than this one; give that with {flag}, "
            "or pass --accept-changes"
        )
