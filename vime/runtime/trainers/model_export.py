"""Writes a trainer's weights as a Hugging Face model, a few gigabytes at a time."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from vime.runtime.heartbeat import report_progress
from vime.runtime.transports.base import buckets

FILE_BYTES = 4 << 30

_COMPANIONS = ("generation_config.json", "*token*", "vocab*", "merges.txt", "chat_template*")


def write_model(tensors: Iterable[tuple[str, Tensor]], original: Path, dtype: str, folder: Path) -> None:
    """The config and the tokenizer come from `original`."""
    folder.mkdir(parents=True, exist_ok=True)
    weight_map: dict[str, str] = {}
    total_size = 0
    # Copies: safetensors refuses tensors that share memory, as a layer's experts do.
    on_host = ((name, tensor.to("cpu", copy=True)) for name, tensor in tensors)
    for number, bucket in enumerate(buckets(on_host, FILE_BYTES), 1):
        report_progress("writing the final model")
        file = f"model-{number:05}.safetensors"
        save_file(dict(bucket), folder / file, {"format": "pt"})
        weight_map |= {name: file for name, _ in bucket}
        total_size += sum(tensor.nbytes for _, tensor in bucket)
        bucket.clear()
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    config = json.loads((original / "config.json").read_bytes())
    config |= {name: dtype for name in ("dtype", "torch_dtype") if name in config}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    for path in {path for pattern in _COMPANIONS for path in original.glob(pattern) if path.is_file()}:
        shutil.copyfile(path, folder / path.name)
    for file in set(weight_map.values()):
        shutil.copymode(folder / "config.json", folder / file)  # safetensors makes them private
