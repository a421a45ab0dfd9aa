"""The settings that decide what a job learns. Files count by their content, so they may move."""

import hashlib
import os
from pathlib import Path
from typing import Any

from vime.runtime.errors import located
from vime.spec.models import Job
from vime.spec.models.base import as_tuple
from vime.spec.models.inputs import is_folder

_LEARNING_KEYS: dict[str, Any] = {
    "seed": True,
    "model": {"dtype"},
    "data": {"prompt_key", "label_key", "prompt_suffix", "chat_template", "shuffle", "max_prompt_tokens"},
    "reward": {"function"},  # a URL only says where the scorer is today
    "rollout": {
        *("prompts_per_step", "samples_per_prompt", "max_response_tokens", "max_context_tokens"),
        *("temperature", "top_p", "generate", "generate_args"),
    },
    "train": {"backend", "samples_per_update", "optimizer", "overlap", "backend_args"},
    "algorithm": True,
}
MISSING = "nothing can be read at"  # stands for a fingerprint; on a first start, doctor says more
_SAMPLED_BYTES = 1 << 16


def learning_settings(job: Job) -> dict[str, Any]:
    settings = flattened(job.model_dump(mode="json", include=_LEARNING_KEYS))
    models = {"model.path": job.model.path, "model.weights": job.model.weights}
    if job.algorithm.kl_loss_coef:
        models["model.reference"] = job.model.reference
    fingerprints = {key: _model_fingerprint(path) for key, path in models.items()}
    return settings | fingerprints | {"data.path": _data_fingerprint(as_tuple(job.data.path))}


def flattened(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted key."""
    flat: dict[str, Any] = {}
    for name, value in section.items():
        flat |= flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def _data_fingerprint(paths: tuple[str, ...]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        try:
            with open(path, "rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            return f"{MISSING} {located(path)} ({error.strerror})"
    return f"content {digest.hexdigest()[:16]}"


def _model_fingerprint(path: str) -> str:
    """Weights are too large to read whole, and any training changes the end of each file."""
    if not is_folder(path):
        return path
    patterns = ("config.json", "tokenizer*.json", "chat_template.jinja", "*.safetensors", "*.bin", "**/*.distcp")
    digest = hashlib.sha256()
    files = sorted(file for pattern in patterns for file in Path(path).glob(pattern) if file.is_file())
    for file in files:
        with open(file, "rb") as content:
            digest.update(content.read(_SAMPLED_BYTES))
            content.seek(max(content.seek(0, os.SEEK_END) - _SAMPLED_BYTES, 0))
            digest.update(content.read())
    return f"content {digest.hexdigest()[:16]}" if files else f"{MISSING} {located(path)}"
