"""The Ascend Device, with torch-npu's calls replaced."""

import importlib
import os
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from tests.ascend.jobs import ascend_job
from vime.runtime.devices import device_of
from vime.runtime.devices.ascend.versions import version_problems
from vime.runtime.devices.cpu.attention import packed_attention
from vime.runtime.errors import JobError

IMAGE = {
    "torch": "2.10.0+cpu",
    "torch-npu": "2.10.0.post2",
    "vllm": "0.22.1+empty",
    "vllm-ascend": "0.22.1rc1",
    "megatron-core": "0.16.1",
    "megatron-bridge": "0.3.1",
    "mindspeed": "0.16.0",
}


def problems(changes, backend="megatron"):
    def version_of(package):
        if version := (IMAGE | changes)[package]:
            return version
        raise metadata.PackageNotFoundError(package)

    return version_problems(ascend_job(changes={"train.backend": backend}).job, version_of)


def test_other_versions_are_refused_by_name():
    assert problems({}) == []
    assert problems({"torch": "2.100.0", "vllm-ascend": "0.23.0rc1", "mindspeed": None}) == [
        "torch is 2.100.0, and vime supports only 2.10",
        "vllm-ascend is 0.23.0rc1, and vime supports only 0.22.1",
        "mindspeed is not installed, and vime needs 0.16",
    ]
    assert problems({"mindspeed": None}, backend="fsdp") == []


def test_a_machine_without_the_packages_is_told_what_to_do():
    with pytest.raises(JobError, match=r"torch-npu is not installed.*docker/build\.sh"):
        device_of(ascend_job(), "local")


def test_checking_versions_imports_no_library():
    code = "import sys, vime.runtime.devices.ascend.versions; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_rank_takes_its_place_in_the_visible_list(device, torch_npu, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "8,9,10,11")
    monkeypatch.setattr(torch, "device", lambda *words: words)
    torch_npu.npu.device_count.return_value = 4
    device.activate(10)
    assert device.torch_device == ("npu", 2)
    assert torch_npu.npu.method_calls[1:] == [("set_device", (2,), {}), ("init", (), {})]


@pytest.mark.parametrize(("chosen", "timeout"), [({}, "0"), ({"HCCL_EXEC_TIMEOUT": "600"}, "600")])
def test_a_rank_waits_without_limit_unless_the_job_sets_one(device, torch_npu, monkeypatch, chosen, timeout):
    monkeypatch.setattr(os, "environ", dict(chosen))
    monkeypatch.setattr(torch, "device", lambda *words: words)
    torch_npu.npu.device_count.return_value = 1
    device.activate(0)
    assert os.environ["HCCL_EXEC_TIMEOUT"] == timeout


@pytest.mark.parametrize(("visible", "count"), [("8,9", 2), ("9,10,11", 2), ("", 8)])
def test_a_device_that_is_not_there_is_refused(device, torch_npu, monkeypatch, visible, count):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    torch_npu.npu.device_count.return_value = count
    with pytest.raises(JobError, match=f"needs NPU 10, but CANN finds {count}"):
        device.activate(10)


@pytest.mark.parametrize(
    ("placement", "visible", "transport"),
    [("decoupled", "12,13", "HcclBroadcast"), ("colocated", "10,11", "NpuIpcHandles")],
)
def test_launching_an_engine_leaves_the_hardware_alone(device_for, torch_npu, placement, visible, transport):
    compiled = ascend_job(placement)
    device = device_for(compiled)
    env = device.engine_launch(compiled.layout.engines[1]).env
    assert env["ASCEND_RT_VISIBLE_DEVICES"] == visible
    assert ("VLLM_ALLOW_INSECURE_SERIALIZATION" in env) == (placement == "colocated")
    assert torch_npu.npu.method_calls == []
    assert type(device.transport(0)).__name__ == transport


def test_the_transformers_engine_is_refused(device_for):
    compiled = ascend_job(changes={"rollout.backend": "transformers"})
    with pytest.raises(JobError, match=r"set rollout\.backend: vllm"):
        device_for(compiled).engine_launch(compiled.layout.engines[0])


def test_memory_is_given_back_after_the_device_has_finished(device, torch_npu):
    torch_npu.npu.max_memory_allocated.return_value = 7
    device.release_memory()
    assert device.peak_memory() == 7
    assert [name for name, *_ in torch_npu.npu.method_calls] == [
        *("synchronize", "ipc_collect", "empty_cache"),
        *("max_memory_allocated", "reset_peak_memory_stats"),
    ]


@pytest.mark.parametrize(
    ("query_lengths", "key_lengths"),
    [([5, 3, 1], [5, 8, 6]), ([4], [4]), ([1, 2] * 520, [3, 2] * 520)],
    ids=["shared prompt", "one", "more than one call takes"],
)
def test_attention_equals_the_cpus_with_its_gradients(device, query_lengths, key_lengths):
    torch.manual_seed(0)
    query = torch.randn(4, sum(query_lengths), 8).transpose(0, 1)
    inputs = [part.requires_grad_() for part in (query, *torch.randn(2, sum(key_lengths), 2, 8).clone())]

    def run(attention):
        output = attention(*inputs, query_lengths, key_lengths, 0.3)
        return output, *torch.autograd.grad(output.square().sum(), inputs)

    torch.testing.assert_close(run(device.attention), run(packed_attention), atol=1e-4, rtol=1e-4)


def test_a_call_keeps_to_the_kernels_tokens(torch_npu):
    runs = importlib.import_module("vime.runtime.devices.ascend.attention")._runs
    assert list(runs([600_000, 400_000, 1])) == [slice(0, 2), slice(2, None)]


def configured(backend_args):
    module = importlib.import_module("vime.runtime.devices.ascend.megatron")
    job = ascend_job(changes={"train.backend_args": backend_args}).job
    provider = SimpleNamespace(seq_length=40960, context_parallel_size=3, moe_permute_fusion=True)
    module.MindSpeedAdapter(job, {"use_ascend_mc2"}).configure(provider)
    return provider


def test_megatron_gets_only_kernels_that_mindspeed_has(torch_npu):
    provider = configured({"moe_permute_fusion": False, "recompute_num_layers": 2})
    assert (provider.moe_permute_fusion, provider.seq_length) == (False, 40962)
    with pytest.raises(JobError, match="has moe_permute_fusion, use_ascend_mc2, which would do nothing"):
        configured({"use_ascend_mc2": True, "moe_permute_fusion": True})
