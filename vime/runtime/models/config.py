"""The config.json that a job's model is built from: the file's, with `model.config_overrides`."""

from pathlib import Path
from typing import Any, NamedTuple

from vime.runtime.models.files import model_folder
from vime.runtime.system.errors import JobError
from vime.runtime.system.storage import read_json
from vime.spec.families import TEXT_CONFIG, Config, family_of, is_nested, language_config
from vime.spec.families.adapters import target_refusal
from vime.spec.families.limits import model_refusal, storage_refusal
from vime.spec.families.overrides import overridden
from vime.spec.models import Job
from vime.spec.models.architecture import Architecture


def read_config(folder: Path) -> dict[str, Any]:
    if not (config := read_json(folder / "config.json")):
        raise JobError(f"{folder} has no config.json that can be read; check `model` in the spec")
    return config


def transformers_config(folder: Path, overrides: Config) -> Any:
    """Builds transformers' config of the language model. Overrides come first: it derives some keys from others."""
    from transformers import AutoConfig

    config = overridden(read_config(folder), overrides)
    if is_nested(config):
        config = language_config(config) | {"model_type": f"{config['model_type']}_text"}
    try:
        return AutoConfig.for_model(**config)
    except Exception as error:  # its validators raise errors of their own
        raise JobError(
            f"transformers cannot read {folder / 'config.json'}: {' '.join(str(error).split()):.300}"
        ) from None


def shape_of(folder: Path, overrides: Config) -> Architecture:
    """The shape that transformers gives the model, with its defaults for what config.json leaves out."""
    return _shape(folder, transformers_config(folder, overrides))


def _shape(folder: Path, config: Any) -> Architecture:
    return Architecture.from_config(config.to_dict() | {"model_type": read_config(folder)["model_type"]})


class TrainableModel(NamedTuple):
    shape: Architecture
    config: Any  # transformers'. It is new in each call, so the caller may change it


def trainable_model(job: Job) -> TrainableModel:
    """Describes the job's model. Fails if a backend does not support it, or it lacks a layer that LoRA is to adapt."""
    folder = model_folder(job.model.path)
    if refusal := model_refusal(job, read_config(folder)):
        raise JobError(f"{job.model.path}: {refusal}")
    shape = _shape(folder, config := transformers_config(folder, job.model.config_overrides))
    if job.train.lora and (refusal := target_refusal(shape, job.train.lora)):
        raise JobError(f"train.lora.targets: {refusal}")
    return TrainableModel(shape, config)


def vllm_model_arguments(job: Job) -> dict[str, Any]:
    """The arguments with which vLLM computes the trainer's model. Merge their `hf_overrides` into the user's."""
    folder, overrides = model_folder(job.model.path), job.model.config_overrides
    config = read_json(folder / "config.json")
    family, written = family_of(config), language_config(config)
    changes = {name: value for name, value in (family.vllm_config if family else {}).items() if name not in written}
    if overrides:  # with the values that follow from them, since vLLM derives nothing from an override
        before, after = (transformers_config(folder, each).to_dict() for each in ({}, overrides))
        changes |= {name: after.get(name) for name in sorted(before | after) if after.get(name) != before.get(name)}
    arguments = {
        "hf_overrides": {TEXT_CONFIG: changes} if changes and is_nested(config) else changes,
        "language_model_only": is_nested(config),
        "trust_remote_code": job.model.trust_remote_code,
    }
    return {name: value for name, value in arguments.items() if value}


def require_plain_weights(folder: Path) -> None:
    if refusal := storage_refusal(read_config(folder)):
        raise JobError(f"{folder}: {refusal}")
