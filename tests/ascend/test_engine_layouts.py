"""Engines that span nodes, by vLLM's own reading of our arguments, and vLLM-Ascend's choice of devices and ranks."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support.specs import make_job_file

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def process():
    """The cases get a process of their own, since importing them changes torch."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        yield executor


def workers(compiled):
    return importlib.import_module("tests.ascend.layout_cases").workers(compiled)


@pytest.mark.parametrize(
    ("num_nodes", "tensor", "data"),
    [
        (2, 2, 4),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(1, 2, 2), (2, 2, 1), (2, 1, 2), (4, 2, 2)]),
    ],
)
def test_each_worker_is_on_the_device_that_the_layout_gives_its_rank(process, tiny_models, num_nodes, tensor, data):
    width = tensor * data
    devices = [9, 10, 12, 13][: width // num_nodes]
    keys = {
        "cluster": {"hardware": "a3", "devices": devices, "slurm": {"nodes": 1 + 2 * num_nodes}},
        "model.path": tiny_models["qwen3_moe"],
        "train.devices": len(devices),
        "rollout.devices_per_engine": width,
        "rollout.data_parallel": data,
        "rollout.expert_parallel": True,
    }
    compiled = make_job_file(keys)
    last_nodes = [f"node-{index}" for index in range(1 + num_nodes, 1 + 2 * num_nodes)]
    expected = [(node, device) for node in last_nodes for device in devices]
    assert process.submit(workers, compiled).result() == expected
    assert [(slot.node, slot.device) for slot in compiled.layout.engines[-1].slots] == expected
