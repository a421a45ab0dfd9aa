"""Whether the addition job learns with LoRA."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.runs import run_vime

LORA = ["train.lora={rank: 16, alpha: 32}", "train.optimizer.lr=1e-4", "checkpoint=false"]


def measure(folder: Path) -> Iterator[Figure]:
    yield run_vime(folder, LORA, measures_memory=False).learning_figure("LoRA: reward")
