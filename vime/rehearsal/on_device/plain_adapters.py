"""LoRA for the reference implementation. It shares only the adapters' places and initial values with the trainers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from vime.runtime.models.config import trainable_model
from vime.runtime.trainers.lora import initial_a
from vime.spec.families.adapters import adapted_layers
from vime.spec.families.tensors import stored_name
from vime.spec.models import Job


class _Adapter(nn.Module):
    def __init__(self, a: Tensor, num_outputs: int, scale: float) -> None:
        super().__init__()
        self.a, self.b, self.scale = nn.Parameter(a), nn.Parameter(torch.zeros(num_outputs, len(a))), scale

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.scale * (self.b @ self.a).to(weight.dtype)


@contextmanager
def trained_parameters(job: Job, model: Any) -> Iterator[list[nn.Parameter]]:
    """Yields what the job trains. With LoRA those are new adapters, which are merged into the model afterwards."""
    if not (lora := job.train.lora):
        yield list(model.parameters())
        return
    shape, adapters = trainable_model(job).shape, {}
    for matrix in adapted_layers(shape, lora):
        name, (num_outputs, num_inputs) = stored_name(shape.family, matrix.name), matrix.shape
        a = initial_a(f"{name}.lora_A.weight", (lora.rank, num_inputs), job.seed)
        adapters[model.get_submodule(matrix.name)] = _Adapter(a, num_outputs, lora.scale)
    for layer, adapter in adapters.items():
        parametrize.register_parametrization(layer, "weight", adapter)
    yield [factor for adapter in adapters.values() for factor in adapter.parameters()]
    for layer in adapters:
        parametrize.remove_parametrizations(layer, "weight")
