"""One rank of the megatron trainer."""

from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path

from megatron.core import parallel_state
from torch import Tensor

from vime.runtime.algorithm.losses import Loss
from vime.runtime.batching.sequence import Floats, MicroBatch, UpdateResult, sum_terms
from vime.runtime.devices import Device
from vime.runtime.models.config import trainable_model
from vime.runtime.models.files import model_folder
from vime.runtime.system.heartbeat import report_progress
from vime.runtime.trainers.base import Export
from vime.runtime.trainers.checkpoint import load_blocks
from vime.runtime.trainers.checkpoint.planners import Block
from vime.runtime.trainers.lora import Merging
from vime.runtime.trainers.megatron.adapters import adapter_slices, add_adapters, gather_adapters
from vime.runtime.trainers.megatron.checkpoint import find_torch_dist, load_torch_dist_weights, slices_of
from vime.runtime.trainers.megatron.export import export
from vime.runtime.trainers.megatron.hugging_face import HuggingFaceWeights
from vime.runtime.trainers.megatron.optimizer import ShardedAdamW, free_parameters, move_into_buffers
from vime.runtime.trainers.megatron.provider import make_provider, refusing_bad_settings
from vime.runtime.trainers.megatron.rope import Rope
from vime.runtime.trainers.megatron.stage import Stage
from vime.runtime.trainers.offload import Offloader, TrainerPart
from vime.runtime.transports.rendezvous import collective_timeout
from vime.spec.models import Job


class MegatronTrainer:
    def __init__(self, job: Job, device: Device) -> None:
        self.job, self.device = job, device
        self.original = HuggingFaceWeights(model_folder(job.model.path), *trainable_model(job))
        self.vocab_size: int = self.original.config.vocab_size
        self.provider = make_provider(self.original, job, device.prepare_megatron())
        with refusing_bad_settings():
            self.provider.initialize_model_parallel(
                seed=job.seed,
                create_gloo_process_groups=False,
                distributed_timeout_minutes=collective_timeout(job) // timedelta(minutes=1),
            )
        self.replica: int = parallel_state.get_data_parallel_rank()
        self.offloader = Offloader(job.train.offload, self._device_tensors)
        self.reference = self._build() if job.loads_reference else None
        if self.reference:
            self._load(self.reference, job.model.reference)
            self.reference.gpt.requires_grad_(False)
            self.offloader.place("reference")  # before the policy needs the memory
        self.policy, self.merging = self._build(), Merging()
        if lora := job.train.lora:
            self._load(self.policy, job.model.weights)
            self.merging = add_adapters(self.policy.gpt, self.original, lora, job.seed)
            replicas = move_into_buffers(self.policy.gpt)
        else:  # load into the buffers, or the device would hold the weights twice while they move
            free_parameters(self.policy.gpt)
            device.release_memory()  # HCCL cannot use what torch has cached
            replicas = move_into_buffers(self.policy.gpt)
            self._load(self.policy, job.model.weights)
        self.optimizer = ShardedAdamW(replicas, job.train)
        self.export_tasks = self.original.tasks(self.policy.gpt)
        # Blocks are views, which torch cannot take of an offloaded tensor. So they are made once, now.
        slices = adapter_slices(self.policy.gpt) if lora else slices_of(self.policy.gpt, self.vocab_size)
        self._blocks = [*(each.block for each in slices), *self.optimizer.blocks(slices)]

    def _build(self) -> Stage:
        report_progress("building the model")
        rope = Rope(self.original.shape, self.original.config, self.device.torch_device)
        with refusing_bad_settings():
            return Stage(self.provider, rope, self.vocab_size, self.job.rollout.temperature, self.device.torch_device)

    def _load(self, stage: Stage, path: str) -> None:
        report_progress(f"loading {path}")
        folder = model_folder(path)
        if torch_dist := find_torch_dist(folder):
            load_torch_dist_weights(stage.gpt, self.vocab_size, torch_dist)
        else:
            self.original.other_weights(folder).load_into(stage.gpt)

    def log_probs(self, batches: list[MicroBatch], reference: bool) -> list[Floats]:
        stage = self.reference if reference else self.policy
        assert stage is not None
        return [log_probs for log_probs, _ in stage.run(batches)]

    def update(self, batches: list[MicroBatch], loss: Loss, lr: float) -> UpdateResult:
        self.optimizer.zero_grad()
        results = self.policy.run(batches, loss)
        grad_norm = self.optimizer.step(lr)
        terms = sum_terms(terms for _, terms in results)
        return UpdateResult(grad_norm, terms, [log_probs for log_probs, _ in results])

    def export(self, copy: bool) -> Export:
        return export(self.export_tasks, self.vocab_size, copy)

    def adapters(self) -> dict[str, Tensor]:
        return gather_adapters(self.policy.gpt)

    def blocks(self) -> list[Block]:
        return self._blocks

    def load(self, folder: Path) -> None:
        load_blocks(self.blocks(), folder)
        self.optimizer.apply_num_steps()

    def _device_tensors(self, part: TrainerPart) -> Iterable[Tensor]:
        if part == "reference":
            return self.reference.gpt.parameters() if self.reference else ()
        frozen = [each for each in self.policy.gpt.parameters() if not each.requires_grad] if part == "weights" else []
        return [*self.optimizer.device_tensors(part), *frozen]
