"""One trainer rank's weight sync, through the real export, buckets and Ascend transports, on torch's meta device.

The other ranks are torch's fake process group. Each function changes its process, so it needs one of its own.
"""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.sync_at_scale.live_bytes import LiveBytes
from vime.runtime.models.config import trainable_model
from vime.runtime.trainers.experts import with_experts
from vime.runtime.transports.completeness import whole_model, with_share
from vime.spec.families.tensors import all_weights

META = torch.device("meta")


@dataclass
class Sync:
    """What one rank did. Bytes of experts count only those that went to or came from another trainer rank."""

    peak: int = 0
    experts_in: int = 0
    experts_out: int = 0
    buckets: list = field(default_factory=list)  # the fields of each, as its workers get them


def run_sender(compiled, rank):
    job, sync = compiled.job, Sync()
    dist.init_process_group("fake", rank=rank, world_size=len(compiled.layout.trainer), store=FakeStore())
    shapes = {weight.name: list(weight.shape) for weight in all_weights(job.model.shape)}
    export = _megatron_export(job, shapes) if job.train.backend == "megatron" else _fsdp_export(job)
    transport = _transport(compiled, rank, sync)

    def count(transfers):
        sync.experts_in += sum(each.tensor.nbytes for each in transfers if each.op is dist.irecv)
        sync.experts_out += sum(each.tensor.nbytes for each in transfers if each.op is dist.isend)
        return []

    dist.batch_isend_irecv = count
    dist.all_gather = dist.all_gather_into_tensor = dist.barrier = lambda *_, **__: None  # meta has no collectives
    expected = with_share(shapes, transport.shares.get(rank))
    with LiveBytes() as live:
        transport.send(whole_model(with_experts(export, transport.shares, META), expected, Path(job.model.path)))
    sync.peak = live.peak
    return sync


def _transport(compiled, rank, sync):
    class Silent:
        """Unlike a mock, it keeps no arguments alive."""

        def __getattr__(self, name):
            return self

        def __call__(self, *_, **__):
            return self

    with mock.patch.dict(sys.modules, torch_npu=Silent()):
        from vime.runtime.transports import hccl, npu_ipc
    npu_ipc.reductions.reduce_tensor = lambda tensor: (None, "a handle")
    transport = (npu_ipc.NpuIpcHandles if compiled.job.is_colocated else hccl.HcclBroadcast)(compiled, rank)
    transport.group = Silent()
    if transport.team:
        transport.team.gather = sync.buckets.append
    return transport


def _fsdp_export(job):
    from vime.runtime.trainers.fsdp.export import export
    from vime.runtime.trainers.fsdp.policy import Policy
    from vime.runtime.trainers.fsdp.shards import own_rows

    def sharded(weight):
        shard = torch.empty(weight.shape, device=META)[own_rows(weight.shape[0])]
        return weight._replace(shard=lambda: shard)

    policy = Policy(job, device=mock.Mock(), ulysses=mock.Mock(), lora=None)
    return export(list(map(sharded, policy.weights())), META, copy=True)


def _megatron_export(job, shapes):
    """Bridge's own mappings of Megatron's own model. It has one stage, since Bridge asks the others for their names."""
    from vime.runtime.devices.cpu.megatron import prepare

    with META:  # torch lists its factories now. Once they are wrapped, `with META` would miss them, and fill memory
        torch.empty(0)
    adapter = prepare()
    from megatron.bridge.models.conversion.param_mapping import MegatronParamMapping
    from megatron.core.process_groups_config import ProcessGroupCollection

    from vime.runtime.trainers.megatron.export import export
    from vime.runtime.trainers.megatron.hugging_face import HuggingFaceWeights
    from vime.runtime.trainers.megatron.provider import make_provider

    folder = Path(job.model.path)
    (folder / "model.safetensors").touch()
    index = {"weight_map": dict.fromkeys(shapes, "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    original = HuggingFaceWeights(folder, job.model.shape, trainable_model(job).config)
    provider = make_provider(original, job, adapter)
    provider.initialize_model_parallel(seed=0, create_gloo_process_groups=False)
    provider.perform_initialization, torch.cuda.current_device = False, lambda: META
    provider._pg_collection = ProcessGroupCollection.use_mpu_process_groups()
    with META:
        gpt = provider.provide().to(provider.params_dtype)
    dist.all_gather_object = lambda gathered, own, group=None: gathered.__setitem__(0, own)
    tasks = original.tasks(gpt)
    dist.all_gather_object = lambda gathered, own: gathered.__setitem__(slice(None), _held_by_rank(job, own))
    # The worst case under a pipeline: every part arrives from another stage.
    MegatronParamMapping.broadcast_from_pp_rank = lambda mapping, part, cache_key=None: torch.empty_like(part)
    return export(tasks, original.config.vocab_size, copy=True)


def _held_by_rank(job, own):
    """What every rank answers when it is asked for its experts, from this rank's answer."""
    parallel = job.train.parallel
    for rank in range(dist.get_world_size()):
        place, part = divmod(rank, parallel.expert_tensor)
        count = job.model.shape.num_experts // parallel.expert
        experts = list(range(place % parallel.expert * count, (place % parallel.expert + 1) * count))
        yield {stack: held._replace(experts=experts, part=part) for stack, held in own.items()}
