"""The parts that a phase of a job holds in memory, and a model's parameter count."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from vime.spec.families.tensors import ROUTER_BIAS, layer_weights
from vime.spec.models import Job
from vime.spec.models.architecture import Architecture
from vime.spec.models.hardware import GIB

DEVICE_OVERHEAD = 2 * GIB  # the context, communication buffers, and an engine's own activations
STATE = ("weights", "gradients", "optimizer", "reference", "engine weights")


class Parameters(NamedTuple):
    dense: int
    experts: int

    @property
    def total(self) -> int:
        return self.dense + self.experts


@dataclass(frozen=True)
class Phase:
    """The bytes that one phase needs on the fullest device or host, by part."""

    name: str
    parts: dict[str, int]

    @classmethod
    def of(cls, name: str, parts: dict[str, float]) -> "Phase":
        return cls(name, {part: int(size) for part, size in parts.items() if size})

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    @property
    def state(self) -> int:
        """The bytes that follow from the parameter count alone, and so are exact."""
        return sum(size for part, size in self.parts.items() if part in STATE)

    def __str__(self) -> str:
        return ", ".join(f"{part} {size / GIB:.1f}" for part, size in self.parts.items())


def gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB"


@lru_cache(1024)  # a search for layouts asks for the same few counts thousands of times
def count_parameters(shape: Architecture, layers: range | None = None, tensor: int = 1) -> Parameters:
    """Counts parameters exactly. With `layers` and `tensor`: one rank's share of a stage, with all its experts."""
    layers = range(shape.num_hidden_layers) if layers is None else layers
    is_first, is_last = layers.start == 0, layers.stop == shape.num_hidden_layers
    num_embeddings = 1 if is_first and is_last and shape.tie_word_embeddings else is_first + is_last
    split, whole = num_embeddings * shape.vocab_size * shape.hidden_size, is_last * shape.hidden_size
    for layer, count in kinds_of_layers(shape, layers).items():
        weights = [each for each in layer_weights(shape, layer, tensor) if each.name != ROUTER_BIAS]
        split += count * sum(each.size for each in weights if each.is_split)
        whole += count * sum(each.size for each in weights if not each.is_split)
    experts = shape.count_sparse_layers(layers) * shape.num_experts * 3 * shape.hidden_size * shape.expert_size
    return Parameters(split // tensor + whole, experts)


@lru_cache(1024)
def kinds_of_layers(shape: Architecture, layers: range) -> Counter[int]:
    """Counts the layers of each kind, under the number of its first."""
    firsts: dict[tuple[bool, bool], int] = {}
    return Counter(firsts.setdefault((shape.is_linear(layer), shape.is_sparse(layer)), layer) for layer in layers)


def item_size(job: Job) -> int:
    return 2 if job.model.dtype == "bfloat16" else 4
