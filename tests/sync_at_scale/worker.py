"""One engine worker's weight update, through vLLM's own model, loaders and layerwise reload, on the meta device.

It changes its process, so it needs one of its own.
"""

import os
import runpy
import sys
from types import SimpleNamespace

import torch

from tests.sync_at_scale.live_bytes import LiveBytes
from tools.fetch_ascend_wheels import sources
from vime.runtime.models.config import vllm_model_arguments

META = torch.device("meta")


def run_worker(job, worker, buckets):
    """Returns the most bytes that the update added, and the layers that it left incomplete."""
    os.environ["VLLM_MLA_DISABLE"] = "1"  # a CPU has no such kernel. The weights are the same
    from vllm.model_executor.model_loader import reload
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

    model, receive = _model(job, worker), _ipc_receiver() if job.is_colocated else _receive_broadcast
    with META:
        reload.initialize_layerwise_reload(model)
        with LiveBytes() as live:
            for fields in buckets:
                receive(fields, model.load_weights)
    layers = (name for name, layer in model.named_modules() if get_layerwise_info(layer).load_numel_total)
    return live.peak, [name for name in layers if list(model.get_submodule(name).parameters(recurse=False))]


def _receive_broadcast(fields, load_weights):
    from vime.runtime.transports.vllm_api.receiving import Update, _receive_packed

    def broadcast(update, load):
        load([("", torch.empty(*update.shapes, dtype=torch.uint8))])

    _receive_packed(broadcast, Update(**fields), load_weights)


def _ipc_receiver():
    """vLLM-Ascend's own unpacking. A handle opens memory that is the sender's, and so is not counted here."""
    shared = torch.empty(1 << 40, dtype=torch.uint8, device=META)
    unpack = runpy.run_path(sources() / "vllm_ascend/distributed/weight_transfer/packed_tensor.py")
    sys.modules["torch_npu.multiprocessing.reductions"] = SimpleNamespace(rebuild_npu_tensor=lambda *handle: shared)

    def receive(fields, load_weights):
        described = {name: fields[name] for name in ("names", "shapes", "dtype_names", "tensor_sizes")}
        load_weights(unpack["packed_npu_ipc_consumer"]({"npu": [None] * 7}, "npu", **described, device_index=0))

    return receive


def _model(job, worker):
    from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    tensor = job.rollout.tensor_parallel
    arguments = {"skip_tokenizer_init": True, "enforce_eager": True} | vllm_model_arguments(job)
    config = VllmConfig(ModelConfig(job.model.path, **arguments))
    vars(config.parallel_config).update(
        tensor_parallel_size=tensor,
        data_parallel_size=job.rollout.data_parallel,
        enable_expert_parallel=job.rollout.expert_parallel,
    )
    _join_groups(worker, tensor, job.rollout.data_parallel)
    _process_weights_as_on_ascend()
    with META, set_default_torch_dtype(torch.bfloat16), set_current_vllm_config(config):
        return initialize_model(config)


def _join_groups(worker, tensor, data):
    from vllm.distributed import parallel_state
    from vllm.model_executor.layers.fused_moe import expert_map_manager

    def group(rank=0, size=1):
        sizes = SimpleNamespace(size=lambda: size, rank=lambda: rank)
        ends = {"is_first_rank": rank == 0, "is_last_rank": rank == size - 1}
        return SimpleNamespace(rank_in_group=rank, world_size=size, device_group=sizes, **ends)

    groups = {"_TP": group(worker % tensor, tensor), "_DP": group(worker // tensor, data)}
    vars(parallel_state).update(groups, _EP=group(worker, tensor * data), _PP=group(), _PCP=group(), _DCP=group())
    determine = expert_map_manager.determine_expert_map

    def on_cpu(*args, **kwargs):
        """The loader reads this table."""
        with torch.device("cpu"):
            return determine(*args, **kwargs)

    expert_map_manager.determine_expert_map = on_cpu


def _process_weights_as_on_ascend():
    """vLLM-Ascend leaves linear layers as they are, and transposes the experts."""
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

    def transpose(method, layer):
        for name in ("w13_weight", "w2_weight"):
            transposed = getattr(layer, name).data.transpose(1, 2).contiguous()
            # Back as a view, since the model here was not built transposed.
            setattr(layer, name, torch.nn.Parameter(transposed.transpose(1, 2), requires_grad=False))

    UnquantizedFusedMoEMethod.process_weights_after_loading = transpose
    for method in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod):
        method.process_weights_after_loading = lambda method, layer: None
