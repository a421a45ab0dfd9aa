"""One process of the trainer: its device, its Trainer and its Transport. It runs as a Ray actor."""

import gc
import shutil
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from vime.runtime.algorithm.functions import POLICY_LOSS
from vime.runtime.algorithm.losses import Loss
from vime.runtime.batching.sequence import Floats, MicroBatch, UpdateResult
from vime.runtime.devices import Device, device_of
from vime.runtime.models.adapter import write_adapter
from vime.runtime.models.checkpoint import trained_shapes
from vime.runtime.models.export import write_model
from vime.runtime.models.files import model_folder
from vime.runtime.models.tokenizer import read_chat_template
from vime.runtime.system.errors import JobError
from vime.runtime.system.heartbeat import growth_as_progress, report_progress
from vime.runtime.system.hooks import add_python_path
from vime.runtime.trainers.base import Residency, Trainer
from vime.runtime.trainers.checkpoint import save_blocks
from vime.runtime.trainers.experts import with_experts
from vime.runtime.transports.completeness import whole_model, with_share
from vime.runtime.transports.endpoint import Endpoint
from vime.runtime.transports.rendezvous import collective_timeout, open_store
from vime.spec.job_file import JobFile
from vime.spec.models import Job
from vime.spec.planning.shares import Share


def build_trainer(job: Job, device: Device) -> Trainer:
    if job.train.backend == "megatron":
        device.prepare_megatron()
        from vime.runtime.trainers.megatron.trainer import MegatronTrainer

        return MegatronTrainer(job, device)
    from vime.runtime.trainers.fsdp.trainer import FsdpTrainer

    return FsdpTrainer(job, device)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    """Reports a write's progress, and names a full disk, for which torch only says "unexpected pos"."""
    try:
        with growth_as_progress(folder):
            yield
    except Exception:
        if shutil.disk_usage(next(filter(Path.exists, [folder, *folder.parents]))).free < 1 << 20:
            raise JobError(f"cannot write {folder}: No space left on device; free some, and start again") from None
        raise


class TrainerRank:
    """The calls that the driver's TrainerGroup makes on every rank. Each onloads the tensors that it needs."""

    def __init__(self, compiled: JobFile, rank: int) -> None:
        self.compiled, self.rank = compiled, rank

    def start(self, first_rank_address: str) -> int:
        """Joins the other ranks and loads the model. Returns this rank's replica."""
        job, layout = self.compiled.job, self.compiled.layout
        self.first_rank_address = first_rank_address
        report_progress("starting the trainer")
        # For the final model. It is read now, since the file may change while the job runs.
        self.chat_template = read_chat_template(job.model) if self.rank == 0 else None
        slot, num_ranks = layout.trainer[self.rank], len(layout.trainer)
        self.device = device_of(self.compiled, slot.node)
        self.device.activate(slot.device)
        timeout = collective_timeout(job)
        store = open_store(first_rank_address, layout.ports.trainer, self.rank, num_ranks, timeout)
        dist.init_process_group(
            self.device.collective, store=store, rank=self.rank, world_size=num_ranks, timeout=timeout
        )
        self.host_group = dist.new_group(backend="gloo", timeout=timeout)  # needs no device memory
        self.trainer = build_trainer(job, self.device)
        self.keep_on_device("everything")
        if POLICY_LOSS in job.algorithm.functions:
            add_python_path(job.python_path)
            Loss.of(job)  # a node that lacks the function fails now, and not after the first rollout
        gc.freeze()  # these objects are permanent, and scanning them would slow down every offload
        return self.trainer.replica

    def log_probs(self, batches: list[MicroBatch], reference: bool) -> list[Floats]:
        trainer, using = self.trainer, self.trainer.offloader.using
        if reference and not self.compiled.job.loads_reference:  # with LoRA, it is the policy without its adapters
            with using("weights", "everything"), trainer.merging.off():
                return trainer.log_probs(batches, reference=False)
        with using("reference", "everything") if reference else using("weights", "weights"):
            return trainer.log_probs(batches, reference)

    def update(self, batches: list[MicroBatch], lr: float) -> UpdateResult:
        with self.trainer.offloader.using("weights", "everything"):
            return self.trainer.update(batches, Loss.of(self.compiled.job), lr)

    def export(self, shares: Mapping[int, Share] | None = None) -> Iterator[tuple[str, Tensor]]:
        """Yields the weights, with the experts that `shares` has for this rank. By default, every rank gets all."""
        shares = shares or dict.fromkeys(range(dist.get_world_size()), Share())
        may_be_offloaded = self.compiled.job.is_colocated or self.compiled.job.train.offload.parameters
        with self.trainer.offloader.using("weights", "weights"):
            yield from with_experts(self.trainer.export(copy=may_be_offloaded), shares, self.device.torch_device)

    def connect(self, engines: list[Endpoint]) -> None:
        self.transport = self.device.transport(self.rank)
        self.transport.connect(engines, self.first_rank_address)

    def send_weights(self) -> None:
        report_progress("sending weights to the engines")
        folder, shares = model_folder(self.compiled.job.model.path), self.transport.shares
        expected = with_share(trained_shapes(folder), shares.get(self.rank))
        self.transport.send(whole_model(self.export(shares), expected, folder))

    def keep_on_device(self, what: Residency) -> None:
        self.trainer.offloader.keep_on_device(what)
        self.device.release_memory()

    def save(self, folder: Path) -> dict[Path, int]:
        """Writes this rank's part of a checkpoint, and returns its file's CRC-32.

        It works at any residency and takes no device memory, so colocated engines can generate meanwhile.
        """
        report_progress("saving a checkpoint")
        with _writing(folder):
            return save_blocks(self.trainer.blocks(), folder, self.trainer.offloader.read, self.host_group)

    def load(self, folder: Path) -> None:
        report_progress("loading a checkpoint")
        with self.trainer.offloader.using("weights", "everything"):
            self.trainer.load(folder)

    def write_model(self, folder: Path) -> None:
        tensors = self.export({0: Share()})
        if self.rank == 0:
            with _writing(folder):
                write_model(tensors, self.compiled.job, self.chat_template, folder)
        else:
            deque(tensors, maxlen=0)
        if self.compiled.job.train.lora:
            self._write_adapter(folder)

    def _write_adapter(self, folder: Path) -> None:
        with self.trainer.offloader.using("weights", "weights"):
            adapters = self.trainer.adapters()
        if self.rank == 0:
            with _writing(folder):
                write_adapter(adapters, self.compiled.job, folder)

    def peak_memory(self) -> int:
        return self.device.peak_memory()
