"""Models of published shapes without their weights, and random samples."""

import json
import random
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from vime.runtime.models.config import shape_of
from vime.runtime.sample import Group, Sample
from vime.spec.families.presets import PRESETS
from vime.spec.families.tensors import all_weights
from vime.spec.models import Job

NUM_TOKEN_IDS = 16_000  # within the first tensor rank's part of the vocabulary


def config_of(preset: str, **changes: Any) -> Any:
    return AutoConfig.for_model(**{**PRESETS[preset].config, **changes})


def write_random_model(config: Any, folder: Path) -> Path:
    torch.manual_seed(0)
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def write_empty_model(config: Any, folder: Path) -> Path:
    """Its weights are zeros in a sparse file, which takes no time to write and no room."""
    config.save_pretrained(folder)
    entries, end = {}, 0
    for weight in all_weights(shape_of(folder, {})):
        start, end = end, end + 2 * weight.size
        entries[weight.name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
    return folder


def random_groups(job: Job, prompt_tokens: int, response_tokens: tuple[int, int]) -> list[Group]:
    rng = random.Random(0)

    def sample(prompt: list[int]) -> Sample:
        length = rng.randint(*response_tokens)
        tokens = prompt + rng.choices(range(NUM_TOKEN_IDS), k=length)
        return Sample(tokens=tokens, response_length=length, loss_mask=[1] * length, reward=rng.random())

    prompts = [rng.choices(range(NUM_TOKEN_IDS), k=prompt_tokens) for _ in range(job.rollout.prompts_per_step)]
    return [[[sample(prompt)] for _ in range(job.rollout.samples_per_prompt)] for prompt in prompts]
