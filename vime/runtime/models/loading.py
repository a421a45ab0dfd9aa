"""Loads transformers' language models strictly, and lists their tensors."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from vime.runtime.models.config import require_plain_weights, transformers_config
from vime.runtime.system.errors import JobError
from vime.spec.families import Config, Family
from vime.spec.families.tensors import ROUTER_BIAS, stored_name


def load_model(folder: Path, dtype: torch.dtype | str, config_overrides: Config | None = None, **options: Any) -> Any:
    """Loads a whole model. transformers would fill a missing weight with random numbers and only warn."""
    disable_progress_bar()
    require_plain_weights(folder)
    # With its own config, transformers asks nobody whether to run the code in the folder.
    options |= {"config": transformers_config(folder, config_overrides or {}), "trust_remote_code": False}
    try:
        model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True, **options)
    except (OSError, ValueError) as error:
        raise JobError(f"{folder} is not a Hugging Face model that can be loaded: {error}") from None
    if missing := sorted(info["missing_keys"]):
        raise JobError(f"{folder} lacks {len(missing)} weights, such as {missing[0]}; download it again")
    return model


def synced_tensors(model: Any, family: Family | None) -> dict[str, Tensor]:
    """A model's parameters and its routers' biases, under the names that they have in a checkpoint."""
    biases = ((name, buffer) for name, buffer in model.named_buffers() if name.endswith(ROUTER_BIAS))
    return {stored_name(family, name) if family else name: each for name, each in (*model.named_parameters(), *biases)}
