"""Writes a trainer's weights as a Hugging Face model."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from vime.runtime.models.checkpoint import INDEX, Checkpoint, TensorStream, expert_matrices, is_stack
from vime.runtime.models.config import read_config
from vime.runtime.models.files import model_folder
from vime.runtime.models.tokenizer import end_of_turn, load_tokenizer, stop_tokens
from vime.runtime.system.heartbeat import report_progress
from vime.runtime.system.storage import read_json
from vime.runtime.transports.base import buckets
from vime.spec.families import TEXT_CONFIG, is_nested
from vime.spec.families.overrides import overridden
from vime.spec.models import Job

FILE_BYTES = 4 << 30

# People publish the final model, and the starting folder may hold anything, so only known files are copied.
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt"),
)
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_TEMPLATE_FILES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
_LICENCE = re.compile(r"(licen[cs]e|copying|notice|use_policy)(-[a-z0-9-]+)?(\.txt|\.md)?", re.IGNORECASE)


def write_model(
    tensors: Iterable[tuple[str, Tensor]],
    job: Job,
    chat_template: str | None,
    folder: Path,
    file_bytes: int = FILE_BYTES,
) -> None:
    """Writes the weights, and the other files of `model.path` with the job's overrides and `chat_template`."""
    original = model_folder(job.model.path)
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint = Checkpoint(original)
    files = _write_weights(chain(_stacked_as(checkpoint, tensors), _untrained(job, checkpoint)), folder, file_bytes)
    config = overridden(read_config(original), job.model.config_overrides)
    for keys in [config, config[TEXT_CONFIG]] if is_nested(config) else [config]:
        keys |= {name: job.model.dtype for name in ("dtype", "torch_dtype") if name in keys}
    _write_json(folder / "config.json", config)
    for file in files:
        shutil.copymode(folder / "config.json", folder / file)  # safetensors makes them private

    tokenizer = load_tokenizer(job.model.path, chat_template, job.model.trust_remote_code)
    patterns = [*_TOKENIZER_FILES, *tokenizer.vocab_files_names.values(), *(() if chat_template else _TEMPLATE_FILES)]
    patterns += [*_PROCESSOR_FILES, *_own_code(original)]
    licences = [path for path in original.iterdir() if _LICENCE.fullmatch(path.name)]
    for path in filter(Path.is_file, {*licences, *(path for pattern in patterns for path in original.glob(pattern))}):
        (copy := folder / path.relative_to(original)).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    if chat_template:
        _write_template(chat_template, folder)
    _write_json(folder / "generation_config.json", _generation_config(job, tokenizer))


def _untrained(job: Job, original: Checkpoint) -> TensorStream:
    """The weights that are not trained, such as a vision tower: from `model.weights`, or else from `model.path`."""
    if job.model.weights == job.model.path or not any(original.untrained()):
        return original.untrained()
    start = model_folder(job.model.weights)
    return original.untrained(Checkpoint(start) if (start / "config.json").exists() else None)


def _stacked_as(original: Checkpoint, tensors: Iterable[tuple[str, Tensor]]) -> TensorStream:
    """Stacks a layer's experts where the starting model's files do, as Qwen3.5's."""
    stacks = {
        stack: [name for expert in range(shape[0]) for name in expert_matrices(stack, expert)]
        for stack, shape in original.shapes.items()
        if is_stack(stack) and original.is_trained(stack)
    }
    stack_of = {name: stack for stack, names in stacks.items() for name in names}
    waiting: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors:
        if not (stack := stack_of.get(name)):
            yield name, tensor
            continue
        waiting.setdefault(stack, {})[name] = tensor.to("cpu", copy=True)
        if len(waiting[stack]) == len(stacks[stack]):
            matrices = waiting.pop(stack)
            yield stack, torch.stack([matrices[each] for each in stacks[stack]]).view(original.shapes[stack])


def _own_code(folder: Path) -> Iterator[str]:
    """The Python files that the model's settings name, and those that they import. They are copied, and not run."""
    from transformers.dynamic_module_utils import get_relative_import_files

    named = json.dumps([read_json(folder / f"{name}config.json").get("auto_map") for name in ("", "tokenizer_")])
    for path in filter(Path.is_file, (folder / f"{name}.py" for name in re.findall(r'"(\w+)\.\w+"', named))):
        yield from (Path(file).name for file in (path, *get_relative_import_files(path)))


def _write_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path, file_bytes: int) -> set[str]:
    """Writes safetensors files, a few gigabytes at a time, and their index. Returns the files' names."""
    weight_map: dict[str, str] = {}
    total_size = 0
    # A view is copied: safetensors refuses tensors that share memory, as a layer's experts do.
    on_host = ((name, each.to("cpu", copy=each.untyped_storage().nbytes() != each.nbytes)) for name, each in tensors)
    for number, bucket in enumerate(buckets(on_host, file_bytes), 1):
        report_progress("writing the final model")
        file = f"model-{number:05}.safetensors"
        save_file(dict(bucket), folder / file, {"format": "pt"})
        weight_map |= {name: file for name, _ in bucket}
        total_size += sum(tensor.nbytes for _, tensor in bucket)
        bucket.clear()
    index = {"metadata": {"total_size": total_size}, "weight_map": dict(sorted(weight_map.items()))}
    _write_json(folder / INDEX, index)
    return set(weight_map.values())


def _write_template(text: str, folder: Path) -> None:
    (folder / "chat_template.jinja").write_text(text, encoding="utf-8")
    if "chat_template" in (settings := read_json(folder / "tokenizer_config.json")):  # older readers look here
        _write_json(folder / "tokenizer_config.json", settings | {"chat_template": text})


def _generation_config(job: Job, tokenizer: Any) -> dict[str, Any]:
    """The model's generation config, plus every stop token that training used."""
    config = read_json(model_folder(job.model.path) / "generation_config.json")
    config.pop("_from_model_config", None)  # with it, transformers may take config.json's tokens instead
    stops = stop_tokens(job.model.path, tokenizer)
    if (end := end_of_turn(job.data, tokenizer, stops)) and end.token is not None:
        stops.append(end.token)
    listed = config.get("eos_token_id")
    own = listed if isinstance(listed, list) else [listed] * (listed is not None)
    added = [token for token in stops if token not in own]
    return config | {"eos_token_id": [*own, *added]} if added else config


def _write_json(path: Path, data: dict[str, Any]) -> None:
    path.write_text(json.dumps(data, indent=2) + "\n")
