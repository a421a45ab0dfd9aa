"""Checks that a trainer's weights are exactly those of the engines' checkpoint."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from torch import Tensor

from vime.runtime.system.errors import JobError
from vime.spec.planning.shares import Share

EXPERT = re.compile(r"\.experts\.(\d+)\.")  # in the name of a routed expert's tensor


def with_share(shapes: Mapping[str, list[int]], share: Share | None) -> dict[str, list[int]]:
    """The tensors that a rank sends: all that belong to no expert, and those of its share's experts."""
    numbers = {name: int(found[1]) for name in shapes if (found := EXPERT.search(name))}
    experts = share.experts(max(numbers.values(), default=-1) + 1) if share else ()
    return {name: shape for name, shape in shapes.items() if name not in numbers or numbers[name] in experts}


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
        del tensor  # or it would live while the next is gathered
    if missing:
        raise _mismatch(folder, f"they lack {len(missing)} of its tensors, first {min(missing)}")


def _mismatch(folder: Path, how: str) -> JobError:
    return JobError(
        f"the trainer's weights do not match the engines' checkpoint in {folder}: {how}; "
        "check that model.path and model.weights are the same architecture"
    )
