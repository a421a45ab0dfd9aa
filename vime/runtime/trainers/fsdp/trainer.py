"""One rank of the fsdp trainer."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule

from vime.runtime.algorithm.losses import Loss
from vime.runtime.batching.sequence import Floats, MicroBatch, UpdateResult, sum_terms
from vime.runtime.devices import Device
from vime.runtime.system.heartbeat import report_progress
from vime.runtime.trainers.base import Export
from vime.runtime.trainers.checkpoint import load_blocks
from vime.runtime.trainers.checkpoint.planners import Block
from vime.runtime.trainers.fsdp.export import export
from vime.runtime.trainers.fsdp.policy import sharded_policy
from vime.runtime.trainers.fsdp.shards import gathered, local, own_rows
from vime.runtime.trainers.fsdp.ulysses import Ulysses
from vime.runtime.trainers.offload import Offloader, TrainerPart
from vime.runtime.trainers.pack import Pack
from vime.spec.models import Job

_MOMENTS = ("exp_avg", "exp_avg_sq")


class FsdpTrainer:
    def __init__(self, job: Job, device: Device) -> None:
        self.job, self.device = job, device
        self.ulysses = Ulysses(job.train.parallel.context)
        self.replica = dist.get_rank() // self.ulysses.size
        mesh = init_device_mesh(device.torch_device.type, (dist.get_world_size(),))
        self.policy = sharded_policy(job, device, self.ulysses, mesh, is_reference=False)
        self.merging, self.reference = self.policy.merging, None
        if job.loads_reference:
            self.reference = sharded_policy(job, device, self.ulysses, mesh, is_reference=True)
            self.reference.requires_grad_(False).eval()
        if job.train.recompute == "full":
            self.policy.lm.gradient_checkpointing_enable({"use_reentrant": False})
        saved: dict[str, Tensor] = self.policy.adapters() or self.policy.own_tensors()
        self.parameters = {name: tensor for name, tensor in saved.items() if tensor.requires_grad}
        self.router_biases = {name: tensor for name, tensor in saved.items() if not tensor.requires_grad}
        self.optimizer = self._make_optimizer()
        self.offloader = Offloader(job.train.offload, self._device_tensors)

    def _make_optimizer(self) -> torch.optim.AdamW:
        settings, parameters = self.job.train.optimizer, self.parameters.values()
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
        ]
        on_host = all(local(parameter).is_cpu for parameter in parameters)
        betas = (settings.betas[0], settings.betas[1])
        # On an NPU, torch would choose foreach, which makes a temporary copy of all second moments.
        optimizer = torch.optim.AdamW(groups, settings.lr, betas, settings.eps, foreach=False, fused=on_host)
        # Allocate the state now, so that a checkpoint can load into it and a lack of memory shows at once.
        for parameter in parameters:
            moments = {name: torch.zeros_like(parameter) for name in _MOMENTS}
            optimizer.state[parameter] = {"step": torch.zeros(()), **moments}
        return optimizer

    @torch.no_grad()
    def log_probs(self, batches: list[MicroBatch], reference: bool) -> list[Floats]:
        model = self.reference if reference else self.policy
        assert model is not None
        results = [pack.spread(model(pack)[0], batch) for batch, pack in self._packs(batches)]
        if isinstance(model, FSDPModule):
            model.reshard()
        return results

    def update(self, batches: list[MicroBatch], loss: Loss, lr: float) -> UpdateResult:
        terms, all_log_probs = [], []
        for batch, pack in self._packs(batches):
            log_probs, entropy = self.policy(pack)
            value, sums = pack.weighted_loss(loss, batch, log_probs, entropy, self.ulysses.group)
            (value * dist.get_world_size()).backward()  # FSDP averages over ranks, and the loss is a sum
            terms.append(sums)
            all_log_probs.append(pack.spread(log_probs, batch))
        grad_norm = self._clip_gradients()
        if math.isfinite(grad_norm):
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()
        self.optimizer.zero_grad()
        return UpdateResult(grad_norm, sum_terms(terms), all_log_probs)

    def _packs(self, batches: list[MicroBatch]) -> Iterator[tuple[MicroBatch, Pack]]:
        for batch in batches:
            report_progress("a trainer's micro-batch")
            yield batch, self.ulysses.pack(batch, self.device.torch_device)

    @torch.no_grad()
    def _clip_gradients(self) -> float:
        gradients = [local(p.grad) for p in self.parameters.values() if p.grad is not None]
        square = torch.stack([gradient.square().sum() for gradient in gradients]).sum().to(self.device.torch_device)
        dist.all_reduce(square)
        norm, limit = math.sqrt(square.item()), self.job.train.optimizer.clip_grad
        if 0 < limit < norm:
            for gradient in gradients:
                gradient.mul_(limit / (norm + 1e-6))
        return norm

    def export(self, copy: bool) -> Export:
        return export(self.policy.weights(), self.device.torch_device, copy)

    @torch.no_grad()
    def adapters(self) -> dict[str, Tensor]:
        device, factors = self.device.torch_device, self.policy.adapters()
        return {name: gathered(factor, device).to("cpu", self.policy.dtype) for name, factor in factors.items()}

    def _device_tensors(self, part: TrainerPart) -> Iterable[Tensor]:
        offload = self.job.train.offload
        if part == "weights" and not offload.optimizer:
            return map(local, self.policy.parameters())
        if part == "optimizer" and not offload.optimizer:
            return (local(state[name]) for state in self.optimizer.state.values() for name in _MOMENTS)
        if part == "reference" and self.reference is not None and not offload.reference:
            return map(local, self.reference.parameters())
        return ()

    @torch.no_grad()
    def blocks(self) -> list[Block]:
        blocks, rank = [], dist.get_rank()
        for name, parameter in self.parameters.items():
            state, shape = {"weight": parameter, **self.optimizer.state[parameter]}, tuple(parameter.shape)
            blocks.append(Block(f"{name}.step", (), (), state.pop("step"), is_written=rank == 0))
            offset = (own_rows(shape[0]).start, *(0 for _ in shape[1:]))
            blocks += [Block(f"{name}.{kind}", shape, offset, local(tensor), True) for kind, tensor in state.items()]
        for name, bias in self.router_biases.items():
            blocks.append(Block(f"{name}.weight", tuple(bias.shape), (0,), bias, is_written=rank == 0))
        return [block for block in blocks if block.data.numel()]

    def load(self, folder: Path) -> None:
        load_blocks(self.blocks(), folder)
