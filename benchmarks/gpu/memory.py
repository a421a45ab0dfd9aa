"""One trainer rank's peak memory on a GPU, beside the estimate of `vime plan`."""

from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.inputs import config_of, random_groups, write_empty_model
from benchmarks.gpu.rank import LoneRank, job_of
from vime.runtime.models.config import shape_of
from vime.runtime.trainers.fsdp.shards import local
from vime.spec.models.hardware import GIB
from vime.spec.planning.memory import training

FSDP, NO_RECOMPUTE, LORA = "train.backend=fsdp", "train.recompute=none", "train.lora.rank=32"
KL, HOST_OPTIMIZER, TENSOR = "algorithm.kl_loss_coef=0.01", "train.offload.optimizer=true", "train.parallel.tensor="
# The preset, the trainer's devices, and further settings.
CASES = {
    "0.6b-fsdp-1": ("qwen3-0.6b", 1, [FSDP]),
    "0.6b-fsdp-1-no-recompute": ("qwen3-0.6b", 1, [FSDP, NO_RECOMPUTE]),
    "1.7b-fsdp-1": ("qwen3-1.7b", 1, [FSDP]),
    "8b-fsdp-1-lora": ("qwen3-8b", 1, [FSDP, LORA]),
    "4b-fsdp-2": ("qwen3-4b", 2, [FSDP]),
    "8b-fsdp-8-kl": ("qwen3-8b", 8, [FSDP, KL]),
    "32b-fsdp-16": ("qwen3-32b", 16, [FSDP]),
    "1.7b-megatron-1": ("qwen3-1.7b", 1, []),
    "4b-megatron-4": ("qwen3-4b", 4, [f"{TENSOR}4"]),
    "4b-megatron-4-no-recompute": ("qwen3-4b", 4, [f"{TENSOR}4", NO_RECOMPUTE]),
    "8b-megatron-8-kl": ("qwen3-8b", 8, [f"{TENSOR}2", KL]),
    "8b-megatron-2-lora": ("qwen3-8b", 2, [f"{TENSOR}2", LORA]),
    "30b-a3b-megatron-16": ("qwen3-30b-a3b", 16, [f"{TENSOR}4", "train.parallel.expert=8", HOST_OPTIMIZER]),
}
COLUMNS = ("Case", "Estimate", "Allocated", "Error", "Reserved", "Offloaded")


def measure(folder: Path, preset: str, num_devices: int, settings: list[str]) -> list[str]:
    path = write_empty_model(config_of(preset), folder / "model")
    compiled = job_of(path, [f"cluster.devices_per_node={num_devices}", *settings])
    phase, lone = training(compiled.job, shape_of(path, {})), LoneRank(compiled)
    randomize(lone.rank.trainer)
    lone.train(random_groups(compiled.job, 256, (1900, 1950)))  # a group nearly fills a micro-batch
    estimate = phase.total - phase.parts["overhead"]  # torch does not see the overhead
    allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    lone.rank.keep_on_device("nothing")
    return [
        f"{estimate / GIB:.1f}",
        f"{allocated / GIB:.1f}",
        f"{estimate / allocated - 1:+.0%}",
        f"{reserved / GIB:.1f}",
        f"{torch.cuda.memory_reserved() / GIB:.2f}",
    ]


@torch.no_grad()
def randomize(trainer: Any) -> None:
    """With weights of zero, a router would send all tokens to the same experts."""
    for parameter in getattr(trainer.policy, "gpt", trainer.policy).parameters():
        is_norm = parameter.ndim == 1
        local(parameter).normal_(mean=1 if is_norm else 0, std=0.02)
