"""The parts that a phase of a job holds in memory, and a model's parameter count."""

from dataclasses import dataclass
from typing import NamedTuple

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


def count_parameters(shape: Architecture, layers: range | None = None, tensor: int = 1) -> Parameters:
    """Counts parameters exactly. With `layers` and `tensor`: one rank's share of a stage, with all its experts."""
    layers = range(shape.num_hidden_layers) if layers is None else layers
    hidden, queries = shape.hidden_size, shape.num_attention_heads * shape.head_dim
    keys = max(shape.num_key_value_heads, tensor) * shape.head_dim  # vLLM repeats heads that are too few
    num_sparse = shape.count_sparse_layers(layers)
    num_dense = len(layers) - num_sparse
    is_first, is_last = layers.start == 0, layers.stop == shape.num_hidden_layers
    num_embeddings = 1 if is_first and is_last and shape.tie_word_embeddings else is_first + is_last

    has_qkv_bias = shape.family.has_qkv_bias or shape.attention_bias
    split = len(layers) * (2 * hidden * (queries + keys) + has_qkv_bias * (queries + 2 * keys))
    split += num_dense * shape.intermediate_size * (3 * hidden + 2 * shape.mlp_bias)
    split += num_embeddings * shape.vocab_size * hidden
    whole = len(layers) * (hidden * (2 + shape.attention_bias) + 2 * shape.head_dim * shape.family.has_qk_norm)
    whole += hidden * (num_dense * shape.mlp_bias + num_sparse * shape.num_experts + is_last)
    return Parameters(split // tensor + whole, num_sparse * shape.num_experts * 3 * hidden * shape.expert_size)


def item_size(job: Job) -> int:
    return 2 if job.model.dtype == "bfloat16" else 4
