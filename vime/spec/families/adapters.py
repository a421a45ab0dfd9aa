"""Finds the linear layers that LoRA adapts."""

from collections.abc import Iterator
from functools import lru_cache

from vime.spec.families import Refusal
from vime.spec.families.tensors import Weight, layer_weights
from vime.spec.findings import nearest
from vime.spec.models.architecture import Architecture
from vime.spec.models.training import Lora

_ROUTERS = ("gate", "shared_expert_gate")


def target_of(module: str) -> str:
    """A module's last name, as in `train.lora.targets`."""
    return module.rpartition(".")[2]


def adapted_layers(shape: Architecture, lora: Lora, layers: range | None = None) -> Iterator[Weight]:
    """The matrices that get an adapter, each under its module's name."""
    return (each for each in _linear_layers(shape, layers) if not lora.targets or target_of(each.name) in lora.targets)


@lru_cache(1024)
def count_adapter_parameters(shape: Architecture, lora: Lora, layers: range | None = None) -> int:
    return lora.rank * sum(sum(each.shape) for each in adapted_layers(shape, lora, layers))


def target_refusal(shape: Architecture, lora: Lora) -> Refusal | None:
    """Returns why a target names nothing in this model, or None."""
    known = dict.fromkeys(target_of(each.name) for each in _linear_layers(shape, None))
    if (unknown := next((name for name in lora.targets or () if name not in known), None)) is None:
        return None
    if unknown in ("gate_proj", "up_proj", "down_proj"):
        return Refusal(f"the model has {unknown} only in routed experts, which get no adapter", "remove that target")
    close = nearest(unknown, known.keys() - set(lora.targets or ()), 0.85)
    hint = f"did you mean {close}?" if close else f"choose among {', '.join(known)}, or remove train.lora.targets"
    return Refusal(f"the model's attention, dense MLPs and shared experts have no linear layer {unknown:.60}", hint)


def _linear_layers(shape: Architecture, layers: range | None) -> Iterator[Weight]:
    for layer in range(shape.num_hidden_layers) if layers is None else layers:
        for weight in layer_weights(shape, layer):
            if len(weight.shape) == 2 and target_of(module := weight.name.removesuffix(".weight")) not in _ROUTERS:
                yield weight._replace(name=f"model.layers.{layer}.{module}")
