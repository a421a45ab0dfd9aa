"""vLLM-Ascend's own code on the stand-in NPU, for transfer_cases.py and worker_cases.py.

Its worker, weight-transfer engines, communicator, sampler, RoPE and MoE dispatcher are real, as is all of vLLM. The
rest of it is mocks, libhccl is gloo, and an IPC handle is a file. Importing this changes the process.
"""

import ctypes
import os
import pkgutil
import sys
import uuid
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import vllm.v1.worker.gpu_worker  # before the stand-in, which transformers would take for an NPU
from vllm.config.weight_transfer import WeightTransferConfig
from vllm.model_executor.layers.fused_moe.expert_map_manager import determine_expert_map
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from tests.ascend.npu import MockedPackages
from tests.ascend.stand_in import torch_npu as stand_in
from tools.fetch_ascend_wheels import sources

REAL = [
    "worker.worker",
    "envs",
    "sample.sampler",
    "distributed.weight_transfer.hccl_engine",
    "distributed.weight_transfer.npu_ipc_engine",
    "distributed.weight_transfer.packed_tensor",
    "distributed.device_communicators.pyhccl",
    "distributed.device_communicators.pyhccl_wrapper",
    "ops.rotary_embedding",
    "ops.fused_moe.moe_comm_method",
    "ops.fused_moe.token_dispatcher",
    "ops.fused_moe.moe_runtime_args",
    "ops.fused_moe.moe_stage_contracts",
]
HIDDEN = 4


def with_parents(names):
    return {name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)}


class Hccl:
    """libhccl, as its wrapper offers it."""

    broadcast_sizes = ()

    def __init__(self, path):
        self.folder = os.environ["TEST_FOLDER"]

    def hcclGetUniqueId(self):
        return uuid.uuid4().hex

    def hcclCommInitRank(self, world_size, unique_id, rank):
        return dist.ProcessGroupGloo(dist.FileStore(f"{self.folder}/{unique_id}", world_size), rank, world_size)

    def hcclAllReduce(self, *arguments):
        """Only its warm-up reduces."""

    def hcclBroadcast(self, buffer, count, data_type, root, group, stream):
        kinds = pkgutil.resolve_name("vllm_ascend.distributed.device_communicators.pyhccl_wrapper:hcclDataTypeEnum")
        size = count * {kinds.hcclFloat32: 4, kinds.hcclBfloat16: 2, kinds.hcclUint8: 1}[data_type]
        group.broadcast(roots_size := torch.tensor([size], device="cpu"), root).wait()
        assert roots_size == size, "the ranks disagree on a broadcast's size"
        Hccl.broadcast_sizes += (size,)
        memory = (ctypes.c_char * size).from_address(buffer.value)
        group.broadcast(torch.frombuffer(memory, dtype=torch.uint8), root).wait()


def physical_device(index):
    return os.environ["ASCEND_RT_VISIBLE_DEVICES"].split(",")[index]


def reduce_tensor(tensor):
    """A handle opens once, on the same device, and only while its tensor lives."""
    assert tensor.is_npu
    path = Path(os.environ["TEST_FOLDER"], uuid.uuid4().hex)
    path.write_bytes(tensor.cpu().numpy())
    weakref.finalize(tensor, path.unlink, missing_ok=True)
    return None, (*[None] * 6, tensor.device.index, path, physical_device(tensor.device.index))


def rebuild_npu_tensor(*arguments):
    *_, index, path, device = arguments
    assert device == physical_device(index), "another device's memory"
    tensor = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8).to(f"npu:{index}")
    path.unlink()
    return tensor


def install():
    stand_in.install()
    sys.dont_write_bytecode = True
    sys.path.append(str(sources()))
    real = with_parents([f"vllm_ascend.{name}" for name in REAL])
    sys.meta_path.insert(0, MockedPackages("torch_npu", "vllm_ascend", real=real))
    import torch_npu.multiprocessing.reductions
    import vllm_ascend.ascend_config
    import vllm_ascend.utils

    torch.npu.mem_get_info = lambda: (0, 0)
    torch.multiprocessing.reductions.reduce_tensor = reduce_tensor
    torch_npu.multiprocessing.reductions.rebuild_npu_tensor = rebuild_npu_tensor
    vllm_ascend.utils.global_stream = vllm_ascend.utils.current_stream = torch.npu.current_stream
    vllm_ascend.utils.vllm_version_is = vllm.__version__.startswith
    vllm_ascend.ascend_config.get_ascend_config().configure_mock(
        weight_nz_mode=0, enable_reduce_sample=False, enable_async_exponential=False
    )
    pkgutil.resolve_name("vllm_ascend.distributed.device_communicators.pyhccl").HCCLLibrary = Hccl
    pkgutil.resolve_name("vllm_ascend.distributed.weight_transfer:register_engine")()
    # Unless our worker replaces it, this module aims a socket at a public address to learn its own.
    pkgutil.resolve_name("vllm_ascend.distributed.weight_transfer.npu_ipc_engine").socket = None
    os.environ.update(GLOO_SOCKET_IFNAME="lo", VLLM_ASCEND_ENABLE_NZ="0")


install()
from vllm_ascend.sample import sampler as stock_sampler  # noqa: E402
from vllm_ascend.worker import worker as stock  # noqa: E402

from vime.runtime.devices.ascend.vllm.worker import AscendWorker  # noqa: E402

STOCK_DRAW = stock_sampler.random_sample


class Model(torch.nn.Module):
    """With experts as vLLM-Ascend's kernels want them: w13 is [E, H, 2I] and w2 is [E, I, H]."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = torch.nn.Embedding(64, HIDDEN, dtype=torch.bfloat16)
        self.norm = torch.nn.RMSNorm(HIDDEN, dtype=torch.bfloat16)
        self.requires_grad_(False).norm.weight.normal_()
        self.mlp = torch.nn.Module()
        for name, shape in {"w13_weight": (2, HIDDEN, 6), "w2_weight": (2, 3, HIDDEN), "bias": (3,)}.items():
            self.mlp.register_parameter(name, torch.nn.Parameter(torch.randn(shape), requires_grad=False))

    def load_weights(self, weights):
        for name, weight in weights:
            assert weight.is_npu
            parameter = self.get_parameter(name.removeprefix("model."))
            getattr(parameter, "weight_loader", default_weight_loader)(parameter, weight)


class ExpertLayer(torch.nn.Module):
    """One expert-parallel worker's experts, which load as in vLLM's Qwen3-MoE."""

    NUM_EXPERTS = 4

    def __init__(self, worker, num_workers=2, placement="linear"):
        super().__init__()
        count, places, _ = determine_expert_map(num_workers, worker, self.NUM_EXPERTS, placement)
        self.expert_map_manager = SimpleNamespace(expert_map=places)
        for name, shape in {"w13_weight": (count, 2, 3, HIDDEN), "w2_weight": (count, 1, HIDDEN, 3)}.items():
            self.register_parameter(name, torch.nn.Parameter(torch.zeros(shape), requires_grad=False))
            getattr(self, name).weight_loader = self.weight_loader
        record_metadata_for_reloading(self)
        # As vLLM-Ascend's process_weights_after_loading leaves them: without the loader.
        for name, parameter in list(self.named_parameters()):
            setattr(self, name, torch.nn.Parameter(parameter.data, requires_grad=False))

    def weight_loader(self, param, weight, expert, part):
        if (place := int(self.expert_map_manager.expert_map[expert])) >= 0:
            param.data[place, part].copy_(weight)

    def load_weights(self, weights):
        parameters = dict(self.named_parameters())
        for name, weight in weights:
            *_, expert, kind, _ = name.split(".")
            parameter = parameters["w2_weight" if kind == "down_proj" else "w13_weight"]
            parameter.weight_loader(parameter, weight, int(expert), int(kind == "up_proj"))


def values(model):
    return {name: parameter.tolist() for name, parameter in model.named_parameters()}


def load_worker(is_repaired, backend=None, rank=0, model=None, replica=0):
    """Ours, or else vLLM-Ascend's own. `replica` is its data-parallel index."""
    device = torch.device("npu", torch.npu.current_device())
    if model is None:
        with device:
            record_metadata_for_reloading(model := Model())
    worker = object.__new__(AscendWorker if is_repaired else stock.NPUWorker)  # its constructor is all hardware
    worker.device, worker._weight_update_active, worker._sleep_saved_buffers = device, False, {}
    worker.sleep_wakeup_manager = mock.Mock()
    stock_sampler.random_sample = STOCK_DRAW
    sampler = stock_sampler.AscendSampler()  # its runner gives it no mode either
    sampler.topk_topp_sampler.forward = sampler.topk_topp_sampler.forward_native  # as on an NPU
    sampler.topk_topp_sampler.apply_top_k_top_p = stock_sampler._apply_top_k_top_p_pytorch
    worker.model_runner = SimpleNamespace(
        model=model, get_model=lambda: model, load_model=lambda: None, sampler=sampler, pin_memory=True
    )
    worker.model_config = SimpleNamespace(
        seed=0,
        enable_sleep_mode=False,
        logprobs_mode="processed_logprobs",
        hf_text_config=SimpleNamespace(hidden_size=HIDDEN),
    )
    worker.vllm_config = SimpleNamespace(
        model_config=worker.model_config,
        quant_config=None,
        parallel_config=SimpleNamespace(data_parallel_index=replica, world_size=1 if replica else 2, rank=rank),
        weight_transfer_config=WeightTransferConfig(**backend or {"backend": "hccl"}),
    )
    with mock.patch.object(stock, "set_current_vllm_config"):
        worker.load_model()
    return worker
