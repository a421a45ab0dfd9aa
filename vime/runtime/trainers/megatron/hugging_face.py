"""Loads Hugging Face weights into a sharded model and exports them again, with Bridge's mappings."""

import re
from pathlib import Path
from typing import Any

import torch
from megatron.bridge import AutoBridge
from megatron.bridge.models.hf_pretrained.causal_lm import PreTrainedCausalLM
from safetensors import SafetensorError
from torch import Tensor
from torch.nn.functional import pad

from vime.runtime.models.checkpoint import dtype_of
from vime.runtime.models.config import read_config, require_plain_weights, shape_of
from vime.runtime.system.errors import JobError
from vime.runtime.system.heartbeat import report_progress
from vime.spec.families import FAMILIES
from vime.spec.families.megatron import shape_settings
from vime.spec.families.tensors import EMBEDDING, OUTPUT, all_weights
from vime.spec.models.architecture import Architecture

BY_VOCABULARY = (EMBEDDING, OUTPUT)


class HuggingFaceWeights:
    """A folder of Hugging Face weights, with Bridge's mappings between their names and Megatron's."""

    def __init__(self, folder: Path, shape: Architecture, config: Any) -> None:
        self.folder, self.shape, self.config = folder, shape, config
        self.shapes = {weight.name: list(weight.shape) for weight in all_weights(shape)}
        if not any(folder.glob("*.safetensors")):
            raise JobError(f"{folder} has no .safetensors files; check `model` in the spec")
        config.architectures = [shape.family.model_class]  # by which Bridge finds its mappings
        self.files = PreTrainedCausalLM.from_pretrained(folder)
        self.files.config = self.config
        self.bridge = AutoBridge(self.files)

    def other_weights(self, folder: Path) -> "HuggingFaceWeights":
        """Opens another folder's weights for this model. Only their shapes must match, not their other settings."""
        require_plain_weights(folder)
        if (model_type := read_config(folder).get("model_type")) not in FAMILIES:
            raise JobError(f"the weights in {folder} do not fit model.path: they are of a {model_type} model")
        found, wanted = shape_settings(shape_of(folder, {})), shape_settings(self.shape)
        if differences := [f"{k} is {found.get(k)}, not {wanted[k]}" for k in wanted if found.get(k) != wanted[k]]:
            raise JobError(f"the weights in {folder} do not fit model.path: {'; '.join(differences)}")
        return HuggingFaceWeights(folder, self.shape, self.config)

    @torch.no_grad()
    def load_into(self, model: Any) -> None:
        """Loads the weights. Bridge's own loader only warns of a missing tensor, and cannot pad the vocabulary."""
        for task in self.tasks(model):
            report_progress(f"loading {self.folder}")
            source = task.mapping.hf_param
            if task.megatron_module is None:  # another stage's
                continue
            if isinstance(source, str):
                whole: Any = self._read(source, model)
            else:
                whole = {part: self._read(name, model) for part, name in source.items()}
            task.param_weight.copy_(task.mapping.hf_to_megatron(whole, task.megatron_module))
        if model.share_embeddings_and_output_weights and model.post_process and not model.pre_process:
            shards = self._read(EMBEDDING, model).chunk(model.tp_group.size())
            model.output_layer.weight.copy_(shards[model.tp_group.rank()])

    def _read(self, name: str, model: Any) -> Tensor:
        dtype = dtype_of(name, model.config.params_dtype)
        try:
            tensor: Tensor = self.files.state[name].to(dtype)
        except (KeyError, OSError, SafetensorError):
            raise self._lacks(name) from None
        if (found := list(tensor.shape)) != (wanted := self.shapes[name]):
            raise JobError(f"{name} is {found} in {self.folder}, but config.json makes it {wanted}")
        return pad(tensor, (0, 0, 0, model.vocab_size - len(tensor))) if name in BY_VOCABULARY else tensor

    def _lacks(self, name: str) -> JobError:
        return JobError(f"cannot read {name} from {self.folder}; is the download whole?")

    def tasks(self, model: Any) -> list[Any]:
        """Lists a conversion task for each parameter of all stages. Norms go last, so fused weights stay together."""

        def place(task: Any) -> tuple[int, bool]:
            layer = re.search(r"layers\.(\d+)", task.global_param_name)
            return int(layer[1]) if layer else -1, "norm" in task.global_param_name

        try:
            present = set(self.files.state.keys())
        except (OSError, SafetensorError):
            raise self._lacks("the weights") from None
        tasks = self.bridge.get_conversion_tasks([model])
        for task in tasks:
            source = task.mapping.hf_param
            for name in [source] if isinstance(source, str) else source.values():
                if name not in present:
                    raise self._lacks(name)
        return sorted(tasks, key=place)


def current_weight(task: Any) -> Tensor | None:
    """This rank's shard of a task's weight, as the model computes with it. None on another stage."""
    if task.param_weight is None:
        return None
    adapter = getattr(task.megatron_module, "adapter", None) if task.param_name.endswith(".weight") else None
    with torch.no_grad():
        weight: Tensor = task.param_weight.detach() if adapter is None else adapter(task.param_weight)
    return weight
