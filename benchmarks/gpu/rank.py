"""A job's first trainer rank, alone in this process. A collective allocates its tensors and sends nothing."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch.distributed as dist
import yaml
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.gpu.device import Gpu
from vime.runtime.algorithm.columns import sequence_of
from vime.runtime.algorithm.step import train_step
from vime.runtime.batching.sequence import BatchesByReplica, Floats, UpdateResult
from vime.runtime.devices import Device
from vime.runtime.sample import Group
from vime.runtime.trainers.rank import TrainerRank, build_trainer
from vime.spec.job_file import JobFile
from vime.spec.loading.loader import load


def job_of(model: Path, settings: list[str]) -> JobFile:
    """A job for A2 devices, with vime's defaults for all that `settings` leaves out."""
    spec = {
        "name": "gpu",
        "cluster": {"hardware": "a2"},
        "placement": "colocated",
        "model": {"path": str(model)},
        "data": {"path": "/unused.jsonl", "max_prompt_tokens": 1024},
        "reward": "math",
        "rollout": {"prompts_per_step": 4, "samples_per_prompt": 4, "max_response_tokens": 3072},
        "train": {"steps": 1},
    }
    (path := model.with_name("job.yaml")).write_text(yaml.safe_dump(spec))
    return JobFile.of(load(path, settings).job)


class LoneRank:
    """Stands where the driver's TrainerGroup does, and computes all micro-batches."""

    def __init__(self, compiled: JobFile) -> None:
        if (num_ranks := compiled.job.train.devices) == 1:
            dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        else:
            dist.reduce_scatter_tensor = _filling(dist.reduce_scatter_tensor)
            dist.all_to_all_single = _filling(dist.all_to_all_single)
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=num_ranks)
        self.compiled, self.rank = compiled, TrainerRank(compiled, 0)
        self.rank.device = cast(Device, Gpu())
        self.rank.trainer = build_trainer(compiled.job, self.rank.device)
        self.rank.keep_on_device("everything")

    def train(self, groups: list[Group]) -> dict[str, float]:
        scored = [[list(map(sequence_of, episode)) for episode in group] for group in groups]
        layout = self.compiled.layout.model_copy(update={"data_parallel": 1})
        alone = self.compiled.model_copy(update={"layout": layout})
        return asyncio.run(train_step(self, alone, scored, alone.job.train.optimizer.lr))

    async def log_probs(self, by_replica: BatchesByReplica, reference: bool) -> list[tuple[int, list[Floats]]]:
        return [(0, self.rank.log_probs(by_replica[0], reference))]

    async def update(self, by_replica: BatchesByReplica, lr: float) -> list[tuple[int, UpdateResult]]:
        return [(0, self.rank.update(by_replica[0], lr))]


def _filling(collective: Callable[..., Any]) -> Callable[..., Any]:
    """Repeats a collective's input into its output, which torch's fake backend leaves uninitialised."""

    def fill(output: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        own = input.detach().flatten()
        if len(own) and own.data_ptr() != output.data_ptr():
            for part in output.detach().view(-1).split(len(own)):
                part.copy_(own[: len(part)])
        return collective(output, input, *args, **kwargs)

    return fill
