"""RoPE's angles for Megatron, from transformers' own formulas, at each token's position in its sample."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from vime.spec.models.architecture import Architecture


class Rope:
    def __init__(self, shape: Architecture, config: Any, device: torch.device) -> None:
        settings, size = config.rope_parameters, shape.rope_size
        # YaRN also scales the rotated vectors.
        frequencies, self.scale = 1.0 / settings["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
        if (kind := settings["rope_type"]) != "default":
            frequencies, self.scale = ROPE_INIT_FUNCTIONS[kind](config, "cpu")
        self.frequencies = frequencies.to(device)

    def angles(self, positions: Tensor) -> Tensor:
        """The rotation angles at these positions, as [tokens, 1, 1, rotated size]."""
        return torch.outer(positions.float(), self.frequencies).repeat(1, 2)[:, None, None]
