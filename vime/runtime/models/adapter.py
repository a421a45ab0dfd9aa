"""LoRA's adapters as tensors: their names, how they are merged into the weights, and peft's files."""

import json
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from vime.runtime.models.checkpoint import TensorStream
from vime.spec.models import Job
from vime.spec.models.training import Lora

# A subfolder, since transformers would load the starting model in place of a model that has an adapter's files.
FOLDER = "adapter"


def factor_names(module: str) -> tuple[str, str]:
    """The names of an adapter's two matrices: A is [rank, inputs], and B is [outputs, rank]."""
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def merged(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """The weight plus the adapter's product, rounded once. Trainers compute with this, and engines are sent it."""
    a, b = (factor.to(weight.dtype).float() for factor in (a, b))
    return torch.addmm(weight.float(), b, a, alpha=scale).to(weight.dtype)


def with_adapters(tensors: Iterable[tuple[str, Tensor]], adapters: Mapping[str, Tensor], lora: Lora) -> TensorStream:
    for name, tensor in tensors:
        a, b = factor_names(name.removesuffix(".weight"))
        yield name, merged(tensor, adapters[a], adapters[b], lora.scale) if a in adapters else tensor


def write_adapter(adapters: Mapping[str, Tensor], job: Job, model_folder: Path) -> None:
    """Writes the files that peft loads onto the starting weights."""
    lora = job.train.lora
    assert lora
    (folder := model_folder / FOLDER).mkdir(parents=True, exist_ok=True)
    # A pattern of whole paths: a bare name would also match a vision tower's layers, and routed experts.
    paths = {re.escape(re.sub(r"\.\d+\.", ".N.", name.partition(".lora_")[0])) for name in adapters}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": job.model.weights,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": "|".join(sorted(paths)).replace(r"\.N\.", r"\.\d+\."),
    }
    (settings := folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    tensors = {f"base_model.model.{name}": tensor.contiguous() for name, tensor in adapters.items()}
    save_file(tensors, weights := folder / "adapter_model.safetensors", {"format": "pt"})
    shutil.copymode(settings, weights)  # safetensors makes it private
