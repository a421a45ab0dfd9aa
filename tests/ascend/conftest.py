import os
import sys
from unittest import mock

import pytest

from tests.ascend.jobs import ascend_job
from tests.ascend.npu import MockedPackages
from tests.support.models import make_model
from vime.runtime import devices


@pytest.fixture
def torch_npu(monkeypatch):
    """A mock, for this test only: transformers would take it for an NPU."""
    monkeypatch.setattr(sys, "meta_path", [MockedPackages("torch_npu"), *sys.meta_path])
    import torch_npu

    with mock.patch.dict(os.environ):
        yield torch_npu
    for name, module in list(sys.modules.items()):
        if name.startswith("vime.") and vars(module).get("torch_npu") is torch_npu:
            del sys.modules[name]
    del sys.modules["torch_npu"]


@pytest.fixture
def device_for(torch_npu, monkeypatch):
    monkeypatch.setattr(devices, "require_versions", lambda job: None)
    return lambda compiled: devices.device_of(compiled, "local")


@pytest.fixture
def device(device_for):
    return device_for(ascend_job())


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    kinds = ("qwen3", "qwen3_moe", "qwen2", "llama", "deepseek_v3", "glm4_moe", "qwen3_5_moe", "qwen3_next")
    yarn = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}}
    return {
        kind: make_model(tmp_path_factory.mktemp(kind), kind, **(yarn if kind == "glm4_moe" else {})) for kind in kinds
    }
