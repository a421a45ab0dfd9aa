"""Wraps Megatron's gradient buffers and distributed AdamW: the step, and access to the optimizer's state."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from vime.runtime.trainers.checkpoint.planners import Block
from vime.runtime.trainers.megatron.checkpoint import ParameterSlice
from vime.runtime.trainers.offload import TrainerPart
from vime.spec.models.training import Train

_STATE = ("param", "exp_avg", "exp_avg_sq")  # the fp32 master weight and AdamW's moments


def move_into_buffers(model: Any) -> DistributedDataParallel:
    """Copies the trained parameters into flat buffers, and allocates their gradients."""
    mark_experts(model)
    settings = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
    replicas = DistributedDataParallel(model.config, settings, model)
    # Without the token count, which Megatron would divide the gradients by.
    model.config.finalize_model_grads_func = lambda *_, **__: finalize_model_grads([replicas])
    return replicas


def free_parameters(model: Any) -> None:
    """Replaces each parameter by zeros that take no memory, until `move_into_buffers` gives it some."""
    for parameter in model.parameters():
        parameter.data = parameter.new_zeros(()).expand_as(parameter)


class ShardedAdamW:
    """AdamW with its state sharded over data-parallel ranks. Load the model first: it copies the weights."""

    def __init__(self, replicas: DistributedDataParallel, train: Train) -> None:
        self.replicas, self.settings = replicas, train.optimizer
        self.is_offloaded = train.offload.optimizer
        self.num_steps = torch.tensor([0])  # a tensor, so that a checkpoint loads into it
        with torch.no_grad():  # or fp32 shards would be autograd's views, which cannot be offloaded
            self.megatron = get_megatron_optimizer(
                self._config(replicas.config.params_dtype), [replicas], use_gloo_process_groups=False
            )
        exempt_from_decay(self.megatron.param_groups)
        self._allocate_state()

    def _config(self, dtype: torch.dtype) -> Any:
        return OptimizerConfig(
            lr=self.settings.lr,
            weight_decay=self.settings.weight_decay,
            adam_beta1=self.settings.betas[0],
            adam_beta2=self.settings.betas[1],
            adam_eps=self.settings.eps,
            bf16=dtype == torch.bfloat16,
            params_dtype=dtype,
            use_distributed_optimizer=True,
            optimizer_cpu_offload=self.is_offloaded,
            optimizer_offload_fraction=float(self.is_offloaded),
            overlap_cpu_optimizer_d2h_h2d=self.is_offloaded,
            use_precision_aware_optimizer=self.is_offloaded,  # or the device keeps master weights too
        )

    def zero_grad(self) -> None:
        self.replicas.zero_grad_buffer()
        self.megatron.zero_grad()

    def step(self, lr: float) -> float:
        """Clips and applies the gradient, and returns its norm before clipping. Unlike Megatron, it skips a NaN."""
        self.megatron.prepare_grads()
        norm = float(self.megatron.get_grad_norm())
        if math.isfinite(norm):
            if self.settings.clip_grad and (scale := self.settings.clip_grad / (norm + 1e-6)) < 1:
                self.replicas.scale_gradients(scale)  # the optimizer's gradients are views of these
            self._apply(lr)
            self.num_steps += 1
        return norm

    def _apply(self, lr: float) -> None:
        for group in self.megatron.param_groups:
            group["lr"] = lr
        self.megatron.step_with_ready_grads()

    def _allocate_state(self) -> None:
        """Allocates the state, so that a checkpoint can load into it and a lack of memory shows at once.

        Each device's AdamW creates its own layout in its first step, so this makes a step that changes no weight.
        """
        self.zero_grad()
        self.megatron.prepare_grads()
        self._apply(lr=0.0)
        self.apply_num_steps()

    def apply_num_steps(self) -> None:
        """Sets AdamW's own step counts. torch needs a separate one for each parameter; fused AdamWs count by group."""
        for adamw in self.megatron.chained_optimizers:
            for state in (*adamw.param_groups, *adamw.state.values()):
                if "step" in state:
                    state["step"] = state["step"] * 0 + int(self.num_steps)  # an int or a tensor, as it was

    def _shards(self) -> Iterator[tuple[Tensor, int, dict[str, Tensor]]]:
        """Each parameter that this rank updates a part of, the part's first element, and its state."""
        for adamw in self.megatron.chained_optimizers:
            for parameter in adamw.model_param_group_index_map:
                first = adamw._get_model_param_range_map(parameter)["param"].start
                state = adamw._get_main_param_and_optimizer_states(parameter)
                yield parameter, first, {name: state[name].data for name in _STATE}

    def blocks(self, slices: list[ParameterSlice]) -> Iterator[Block]:
        shards = {parameter: (first, state) for parameter, first, state in self._shards()}
        for each in slices:
            first, state = shards.get(each.parameter, (0, {}))
            for name, values in state.items():
                yield from each.state_blocks(f"optimizer.state.{name}.{each.block.key}", values, first)
        yield Block("optimizer.num_steps", (1,), (0,), self.num_steps, is_written=torch.distributed.get_rank() == 0)

    def device_tensors(self, part: TrainerPart) -> list[Tensor]:
        """The tensors that hold the weights, the gradients or the optimizer's state on the device."""
        if part != "optimizer":
            buffers = [*self.replicas.buffers, *self.replicas.expert_parallel_buffers]
            return [buffer.param_data if part == "weights" else buffer.grad_data for buffer in buffers]
        if self.is_offloaded:
            return []
        return [
            values
            for parameter, _, state in self._shards()
            for name, values in state.items()
            if name != "param" or parameter.dtype != torch.float32  # an fp32 weight is its own master
        ]


def mark_experts(model: Any) -> None:
    """Marks expert weights, so that their gradients include the tokens of all tensor-parallel ranks.

    Without expert parallelism Megatron treats them as dense weights, even when they are split differently.
    """
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            parameter.allreduce = False  # reduce over the experts' own data-parallel group
            parameter.tensor_model_parallel = True  # count in the norm on every tensor rank


def exempt_from_decay(groups: list[dict[str, Any]]) -> None:
    """Turns off weight decay for norms and biases. Only Megatron's scheduler would apply their wd_mult of 0."""
    for group in groups:
        group["weight_decay"] *= group["wd_mult"]
