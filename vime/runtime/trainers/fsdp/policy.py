"""A transformers model that scores packed responses, sharded over all ranks."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import AttentionInterface, AutoModelForCausalLM

from vime.runtime.devices import Device
from vime.runtime.models.config import trainable_config
from vime.runtime.models.files import model_folder
from vime.runtime.models.loading import load_model
from vime.runtime.system.errors import JobError
from vime.runtime.system.heartbeat import report_progress
from vime.runtime.trainers.fsdp.ulysses import Ulysses
from vime.runtime.trainers.pack import Pack
from vime.spec.families.overrides import CHANGEABLE
from vime.spec.findings import nearest
from vime.spec.models import Job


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


class ShardedWeight(NamedTuple):
    """A tensor for the engines. Each rank has equally many of its rows, until none are left."""

    name: str  # `checkpoint_views` splits a stack of experts
    shape: tuple[int, ...]
    dtype: torch.dtype  # as it is sent
    shard: Callable[[], Tensor]  # this rank's rows, in float32. It may be a collective, so all ranks call it


class Policy(nn.Module):
    def __init__(self, job: Job, device: Device, ulysses: Ulysses) -> None:
        super().__init__()
        self.device, self.ulysses, self.temperature = device, ulysses, job.rollout.temperature
        self.dtype = getattr(torch, job.model.dtype)
        with torch.device("meta"):
            self.lm = AutoModelForCausalLM.from_config(
                _config(job), dtype=torch.float32, attn_implementation="vime_packed", experts_implementation="eager"
            )
        if job.train.fused_kernels:
            device.fuse_layers(self.lm)

    def forward(self, pack: Pack) -> tuple[Tensor, Tensor]:
        """The log-probability and the entropy at each of `pack.owned`."""
        attend = partial(self._attend, pack)
        output = self.lm.model(pack.tokens[None], position_ids=pack.positions[None], use_cache=False, attend=attend)
        hidden = output.last_hidden_state[0, pack.predicting]
        return pack.score(hidden, self.lm.lm_head.weight, self.temperature)

    def weights(self) -> list[ShardedWeight]:
        named = self.lm.named_parameters()
        return [ShardedWeight(name, tuple(each.shape), self.dtype, partial(local, each)) for name, each in named]

    def _attend(self, pack: Pack, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query, key, value = map(self.ulysses.split_heads, (query, key, value))
        return self.ulysses.split_tokens(pack.attend(self.device.attention, query, key, value, scale))


def sharded_policy(job: Job, device: Device, ulysses: Ulysses, mesh: DeviceMesh, weights: str, on_host: bool) -> Any:
    """Builds, shards and loads a policy. Shards are fp32, and are cast to the job's dtype as each layer is gathered."""
    policy = Policy(job, device, ulysses)
    precision = MixedPrecisionPolicy(getattr(torch, job.model.dtype), torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy(pin_memory=torch.accelerator.is_available()) if on_host else OffloadPolicy()
    # With nothing to shard, cast or offload, FSDP would only copy every weight and gradient in each pass.
    if mesh.size() > 1 or job.model.dtype != "float32" or on_host:
        for module in [*policy.lm.model.layers, policy]:
            fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)
    policy.to_empty(device="cpu" if on_host else device.torch_device)
    if not isinstance(policy, FSDPModule):
        policy.lm.tie_weights()  # to_empty separates plain parameters that were tied
    # RoPE's frequencies are not in the checkpoint, so they are computed again.
    policy.lm.model.rotary_emb = type(policy.lm.model.rotary_emb)(policy.lm.config).to(device.torch_device)
    _load_shards(policy, weights, device)
    return policy


def _config(job: Job) -> Any:
    config = trainable_config(job)
    for name, value in job.train.backend_args.items():
        if not hasattr(config, name):
            close = nearest(name, config.to_dict(), 0.8)
            where = ", in model.config_overrides" if close in CHANGEABLE else ""
            hint = f"did you mean {close}{where}?" if close else "remove it"
            raise JobError(f"train.backend_args.{name} is not in the model's config; {hint}")
        setattr(config, name, value)
    config.pad_token_id = None  # otherwise its embedding gets no gradient, though it often ends each turn
    return config


@torch.no_grad()
def _load_shards(policy: Policy, weights: str, device: Device) -> None:
    """Loads the starting weights. Only rank 0 reads them, so host memory holds one copy, not one per device."""
    rank, num_ranks = dist.get_rank(), dist.get_world_size()
    source = load_model(model_folder(weights), "auto").state_dict() if rank == 0 else {}
    for name, parameter in policy.lm.named_parameters():
        report_progress(f"loading {weights} into the trainer")
        if rank == 0 and (name not in source or source[name].shape != parameter.shape):
            raise JobError(f"{weights} has no {name} of shape {list(parameter.shape)}, which model.path needs")
        whole = torch.empty(parameter.shape, device=device.torch_device)
        if rank == 0:
            whole.copy_(source.pop(name))
        dist.broadcast(whole, 0)
        if rank < len(shards := whole.chunk(num_ranks)):
            local(parameter).copy_(shards[rank])


def local(tensor: Tensor) -> Tensor:
    """This rank's shard."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor.detach()
