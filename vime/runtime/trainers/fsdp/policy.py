"""A transformers model that scores packed responses, sharded over all ranks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from transformers import AttentionInterface, AutoModelForCausalLM

from vime.runtime.devices import Device
from vime.runtime.models.adapter import factor_names, merged
from vime.runtime.models.checkpoint import Checkpoint, dtype_of
from vime.runtime.models.config import trainable_model
from vime.runtime.models.files import model_folder
from vime.runtime.models.loading import synced_tensors
from vime.runtime.system.errors import JobError
from vime.runtime.system.heartbeat import report_progress
from vime.runtime.trainers.fsdp.linear_attention import PackedLinearAttention
from vime.runtime.trainers.fsdp.shards import ShardedWeight, gathered, local, own_rows
from vime.runtime.trainers.fsdp.ulysses import Ulysses
from vime.runtime.trainers.lora import Adapter, Merging, initial_a
from vime.runtime.trainers.pack import Pack
from vime.spec.families.adapters import adapted_layers
from vime.spec.families.overrides import CHANGEABLE
from vime.spec.families.tensors import ROUTER_BIAS, stored_name
from vime.spec.findings import nearest
from vime.spec.models import Job
from vime.spec.models.training import Lora


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    scaling: float,
    attend: Callable[..., Tensor],
    **unused: Any,
) -> tuple[Tensor, None]:
    """Adapts `attend` to transformers' attention interface, which has a batch axis and heads before tokens."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return attend(query, key, value, scaling).unsqueeze(0), None


AttentionInterface.register("vime_packed", _attention)


class Policy(nn.Module):
    """A transformers model that gives a pack's log-probabilities.

    With `lora`, its own weights are frozen and kept in the job's dtype. Otherwise they are in float32.
    """

    def __init__(self, job: Job, device: Device, ulysses: Ulysses, lora: Lora | None) -> None:
        super().__init__()
        self.device, self.ulysses, self.temperature = device, ulysses, job.rollout.temperature
        self.shape, config = trainable_model(job)
        self.dtype, self.lora, self.merging = getattr(torch, job.model.dtype), lora, Merging()
        _configure(config, job)
        with torch.device("meta"):
            kernels = {"attn_implementation": "vime_packed", "experts_implementation": "eager"}
            self.lm = AutoModelForCausalLM.from_config(config, dtype=torch.float32, **kernels)
            if lora:
                self._add_adapters(lora)
        self.linear_attention = PackedLinearAttention(self.lm, ulysses)
        if job.train.fused_kernels:
            device.fuse_layers(self.lm)

    def _add_adapters(self, lora: Lora) -> None:
        for parameter in self.lm.requires_grad_(False).parameters():
            parameter.data = parameter.data.to(self.dtype)
        for matrix in adapted_layers(self.shape, lora):
            layer: Any = self.lm.get_submodule(matrix.name)
            layer.adapter = Adapter(matrix.shape, lora.rank)
            self.merging.attach(layer, partial(_merged_weight, layer, lora.scale))

    def forward(self, pack: Pack) -> tuple[Tensor, Tensor]:
        """The log-probability and the entropy at each of `pack.owned`."""
        attend, self.linear_attention.pack = partial(self._attend, pack), pack
        output = self.lm.model(pack.tokens[None], position_ids=pack.positions[None], use_cache=False, attend=attend)
        hidden = output.last_hidden_state[0, pack.predicting]
        return pack.score(hidden, self.lm.lm_head.weight, self.temperature)

    def _attend(self, pack: Pack, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query, key, value = map(self.ulysses.split_heads, (query, key, value))
        return self.ulysses.split_tokens(pack.attend(self.device.attention, query, key, value, scale))

    def own_tensors(self) -> dict[str, Tensor]:
        """The model's parameters, which are sharded, and its routers' biases, which are not. Without the adapters."""
        return {
            name: each for name, each in synced_tensors(self.lm, self.shape.family).items() if ".adapter." not in name
        }

    def adapters(self) -> dict[str, Tensor]:
        """The LoRA matrices, under peft's names."""
        factors: dict[str, Tensor] = {}
        for path, adapter in self.lm.named_modules():
            if isinstance(adapter, Adapter):
                a, b = factor_names(stored_name(self.shape.family, path.removesuffix(".adapter")))
                factors |= {a: adapter.a, b: adapter.b}
        return factors

    def weights(self) -> list[ShardedWeight]:
        """The tensors that a weight sync sends, with any adapters merged in."""
        adapters = self.adapters()
        return [
            ShardedWeight(
                name,
                tuple(tensor.shape),
                dtype_of(name, self.dtype),
                partial(self._shard, name, tensor, adapters),
            )
            for name, tensor in self.own_tensors().items()
        ]

    @torch.no_grad()
    def _shard(self, name: str, tensor: Tensor, adapters: dict[str, Tensor]) -> Tensor:
        a, b = factor_names(name.removesuffix(".weight"))
        if self.lora and a in adapters:
            device = self.device.torch_device
            whole_a, own_b = gathered(adapters[a], device), local(adapters[b]).to(device)
            return merged(local(tensor).to(device), whole_a, own_b, self.lora.scale)
        return tensor[own_rows(len(tensor))] if name.endswith(ROUTER_BIAS) else local(tensor)


def _merged_weight(layer: Any, scale: float) -> Tensor:
    return merged(layer.weight, layer.adapter.a, layer.adapter.b, scale)


def sharded_policy(job: Job, device: Device, ulysses: Ulysses, mesh: DeviceMesh, is_reference: bool) -> Any:
    """Builds, shards and loads a policy. Shards are cast to the job's dtype as each layer is gathered."""
    policy = Policy(job, device, ulysses, None if is_reference else job.train.lora)
    # An optimizer on the host works on the shards, so they live there too.
    on_host = job.train.offload.reference if is_reference else job.train.offload.optimizer
    precision = MixedPrecisionPolicy(policy.dtype, torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy(pin_memory=torch.accelerator.is_available()) if on_host else OffloadPolicy()
    # With nothing to shard, cast or offload, FSDP would only copy every weight and gradient in each pass.
    if mesh.size() > 1 or job.model.dtype != "float32" or on_host:
        for module in [*policy.lm.model.layers, policy]:
            fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)
    policy.to_empty(device="cpu" if on_host else device.torch_device)
    if not isinstance(policy, FSDPModule):
        policy.lm.tie_weights()  # to_empty separates plain parameters that were tied
    # RoPE's frequencies are not in the checkpoint, so they are computed again.
    policy.lm.model.rotary_emb = type(policy.lm.model.rotary_emb)(policy.lm.config)
    for buffer in policy.buffers():  # FSDP does not bring them from the host
        buffer.data = buffer.data.to(device.torch_device)
    _load_shards(policy, job.model.reference if is_reference else job.model.weights, job.seed)
    return policy


def _configure(config: Any, job: Job) -> None:
    """Applies `train.backend_args` to transformers' config."""
    for name, value in job.train.backend_args.items():
        if not hasattr(config, name):
            close = nearest(name, config.to_dict(), 0.8)
            where = ", in model.config_overrides" if close in CHANGEABLE else ""
            hint = f"did you mean {close}{where}?" if close else "remove it"
            raise JobError(f"train.backend_args.{name} is not in the model's config; {hint}")
        setattr(config, name, value)
    config.pad_token_id = None  # or its embedding gets no gradient, though that token often ends each turn


@torch.no_grad()
def _load_shards(policy: Policy, weights: str, seed: int) -> None:
    """Loads the starting weights. Each rank reads its own rows from the files, and nothing is sent between ranks."""
    checkpoint = Checkpoint(model_folder(weights))
    for name, tensor in policy.own_tensors().items():
        report_progress(f"loading {weights} into the trainer")
        rows = slice(None) if name.endswith(ROUTER_BIAS) else own_rows(len(tensor))
        local(tensor).copy_(checkpoint.read(name, tuple(tensor.shape), rows))
    for name, factor in policy.adapters().items():
        values = initial_a(name, factor.shape, seed) if ".lora_A." in name else torch.zeros(factor.shape)
        local(factor).copy_(values[own_rows(len(factor))])
