"""Checks that a trainer's weights are exactly those of the engines' checkpoint."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from torch import Tensor

from vime.runtime.system.errors import JobError


def whole_model(
    tensors: Iterable[tuple[str, Tensor]], shapes: Mapping[str, list[int]], folder: Path
) -> Iterator[tuple[str, Tensor]]:
    """Yields `tensors`, and fails unless each of `shapes` comes once. vLLM accepts an incomplete sync."""
    missing = dict(shapes)
    for name, tensor in tensors:
        shape = missing.pop(name, None)
        if shape is None:
            raise _mismatch(folder, f"{name} is not in it, or came twice")
        if list(tensor.shape) != shape:
            raise _mismatch(folder, f"{name} has the shape {list(tensor.shape)} instead of {shape}")
        yield name, tensor
    if missing:
        raise _mismatch(folder, f"they lack {len(missing)} of its tensors, first {min(missing)}")


def _mismatch(folder: Path, how: str) -> JobError:
    return JobError(
        f"the trainer's weights do not match the engines' checkpoint in {folder}: {how}; "
        "check that model.path and model.weights are the same architecture"
    )
