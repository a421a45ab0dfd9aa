"""Reads the tensors of a Hugging Face checkpoint, each only when it is needed."""

import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vime.runtime.models.config import read_config, require_plain_weights
from vime.runtime.system.errors import JobError
from vime.runtime.system.storage import read_json
from vime.spec.families import family_of, language_config
from vime.spec.families.tensors import EMBEDDING, OUTPUT, ROUTER_BIAS, stored_name

INDEX = "model.safetensors.index.json"
TensorStream = Iterator[tuple[str, Tensor]]

# transformers stacks a layer's experts in these two tensors. Most checkpoints, and every weight sync, do not.
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_LAYER = re.compile(r"model\.layers\.(\d+)\.")


def dtype_of(name: str, model_dtype: torch.dtype) -> torch.dtype:
    """A tensor's dtype in a model of this dtype."""
    return torch.float32 if name.endswith(ROUTER_BIAS) else model_dtype


def is_stack(name: str) -> bool:
    return name.rpartition(".")[0].endswith(".experts")


def expert_matrices(stack: str, expert: int) -> list[str]:
    """The names of one expert's matrices in a stack, in the order of their rows."""
    module, _, kind = stack.rpartition(".")
    return [f"{module}.{expert}.{part}.weight" for part in _STACKS[kind]]


def checkpoint_views(name: str, tensor: Tensor) -> TensorStream:
    """Yields a parameter as a weight sync carries it: a stack of experts matrix by matrix."""
    if not is_stack(name):
        yield name, tensor
        return
    for index, expert in enumerate(tensor):
        names = expert_matrices(name, index)
        yield from zip(names, expert.chunk(len(names)), strict=True)


class Checkpoint:
    """A folder's weights. They are mapped into memory, so taking some rows of a tensor reads only those."""

    def __init__(self, folder: Path) -> None:
        require_plain_weights(folder)
        self.folder, self._config = folder, language_config(read_config(folder))
        self.shapes: dict[str, list[int]] = {}
        self._readers: dict[str, Callable[[], Tensor]] = {}
        files = sorted(folder.glob("pytorch_model*.bin")) if not any(folder.glob("*.safetensors")) else []
        for file in files:
            for name, tensor in torch.load(file, "cpu", mmap=True, weights_only=True).items():
                self.shapes[name], self._readers[name] = list(tensor.shape), tensor.detach
        for file in [] if files else _safetensors_files(folder):
            self._open(file)

    def _open(self, file: Path) -> None:
        try:
            weights = safe_open(file, "pt")
        except (OSError, SafetensorError) as error:
            raise JobError(f"cannot read {file} ({error}); is the download whole?") from None
        for name in weights.keys():  # noqa: SIM118
            self.shapes[name] = weights.get_slice(name).get_shape()
            self._readers[name] = partial(weights.get_tensor, name)

    def read(self, name: str, shape: tuple[int, ...], rows: slice = slice(None)) -> Tensor:
        """Some rows of a parameter of this shape. A stack of experts is put together if the files have them apart."""
        if is_stack(name) and name not in self.shapes:
            num_parts = len(expert_matrices(name, 0))
            matrices = [part for expert in range(shape[0])[rows] for part in expert_matrices(name, expert)]
            parts = [self.read(part, (shape[1] // num_parts, shape[2])) for part in matrices]
            return torch.stack(parts).view(-1, *shape[1:]) if parts else torch.empty(0, *shape[1:])
        tied = self._tied_names()
        stored = next((each for each in tied if each in self.shapes), name) if name in tied else name
        if self.shapes.get(stored) != list(shape):
            raise JobError(f"{self.folder} has no {name} of shape {list(shape)}, which model.path needs")
        return self._readers[stored]()[rows]

    def trained(self) -> TensorStream:
        """What a weight sync of this model carries."""
        for name in filter(self.is_trained, self.shapes):
            yield from checkpoint_views(name, self._readers[name]())

    def untrained(self, preferred: "Checkpoint | None" = None) -> TensorStream:
        """The parts that neither the trainer nor the engines have: a vision tower, and multi-token prediction."""
        readers = self._readers | (preferred._readers if preferred else {})
        return ((name, readers[name]()) for name in self.shapes if self._is_beside_the_model(name))

    def is_trained(self, name: str) -> bool:
        is_derived = name.endswith("rotary_emb.inv_freq") or name in self._tied_names()[1:]
        return not (is_derived or self._is_beside_the_model(name))

    def _is_beside_the_model(self, name: str) -> bool:
        family, layer = family_of(self._config), _LAYER.match(name)
        # DeepSeek and GLM number their layers for multi-token prediction after the model's own.
        if layer and family and family.router == "sigmoid":
            return int(layer[1]) >= int(self._config["num_hidden_layers"])
        return name.startswith(("mtp.", "model.visual."))

    def _tied_names(self) -> tuple[str, ...]:
        family = family_of(self._config)
        embedding = stored_name(family, EMBEDDING) if family else EMBEDDING
        return (embedding, OUTPUT) if self._config.get("tie_word_embeddings") else ()


def _safetensors_files(folder: Path) -> list[Path]:
    names = read_json(folder / INDEX).get("weight_map", {"": "model.safetensors"}).values()
    files = sorted({folder / name for name in names})
    if missing := next((file for file in files if not file.exists()), None):
        raise JobError(f"{missing} is missing; the folder must hold the model's weights as safetensors")
    return files


@cache
def trained_shapes(folder: Path) -> dict[str, list[int]]:
    """The name and shape of each tensor that a weight sync of this model must carry."""
    _safetensors_files(folder)
    checkpoint = Checkpoint(folder)
    described = ((name, torch.empty(shape, device="meta")) for name, shape in checkpoint.shapes.items())
    views = (
        view for name, tensor in described if checkpoint.is_trained(name) for view in checkpoint_views(name, tensor)
    )
    return {name: list(tensor.shape) for name, tensor in views}
