"""Reads the tensors of a Hugging Face checkpoint."""

from functools import cache
from pathlib import Path

from safetensors import safe_open

from vime.runtime.models.config import read_config
from vime.runtime.system.errors import JobError
from vime.runtime.system.storage import read_json

INDEX = "model.safetensors.index.json"


@cache
def trained_shapes(folder: Path) -> dict[str, list[int]]:
    """Reads the weights' shapes from the files' headers, without the derived tensors that are never sent."""
    shapes: dict[str, list[int]] = {}
    weight_map = read_json(folder / INDEX).get("weight_map", {"": "model.safetensors"})
    for file in sorted({folder / name for name in weight_map.values()}):
        if not file.exists():
            raise JobError(f"{file} is missing; model.path must hold the model's weights as safetensors")
        with safe_open(file, "pt") as weights:
            shapes |= {name: weights.get_slice(name).get_shape() for name in weights.keys()}  # noqa: SIM118
    if read_config(folder).get("tie_word_embeddings"):
        shapes.pop("lm_head.weight", None)
    return {name: shape for name, shape in shapes.items() if not name.endswith("rotary_emb.inv_freq")}
