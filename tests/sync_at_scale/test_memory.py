"""At the largest models' shapes and without weights: no process holds more during a sync than the plan says."""

import json
from math import prod

import pytest
import torch

from benchmarks.figures import in_new_process
from tests.support.specs import make_job_file
from tests.sync_at_scale.sender import run_sender
from tests.sync_at_scale.worker import run_worker
from vime.spec.families import FAMILIES
from vime.spec.families.presets import PRESETS
from vime.spec.planning.memory import BUCKET_BYTES, count_parameters, sync
from vime.spec.planning.plan import phases

pytestmark = pytest.mark.heavy

QWEN, DEEPSEEK = "qwen3-235b-a22b", "deepseek-v3"
FSDP = {"train.backend": "fsdp"}
MEGATRON = {"train.backend": "megatron", "train.parallel": {"tensor": 4, "expert": 64}}
DECOUPLED = {"placement": "decoupled", "train.devices": 64, "rollout.devices": 64}
WHOLE_EXPERTS = {"rollout.expert_parallel": False, "rollout.data_parallel": 1, "rollout.devices_per_engine": 8}


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


def large_job(folder, preset, changes):
    """On 16 A2 nodes, with engines of 32 devices."""
    config, changes = dict(PRESETS[preset].config), dict(changes)
    config["num_hidden_layers"] = changes.pop("layers", config["num_hidden_layers"])
    config |= {"architectures": [FAMILIES[config["model_type"]].model_class], "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    keys = {
        "cluster": {"hardware": "a2", "platform": {"nodes": 16}},
        "model": {"path": str(folder), "architecture": str(folder / "config.json")},
        "placement": "colocated",
        "rollout.devices_per_engine": 32,
        "rollout.data_parallel": 8,
        "rollout.expert_parallel": True,
    }
    return make_job_file(keys | changes)


def num_bytes(fields):
    tensors = zip(fields["shapes"], fields["dtype_names"], strict=True)
    return sum(prod(shape) * getattr(torch, dtype).itemsize for shape, dtype in tensors)


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        pytest.param(QWEN, MEGATRON | {"layers": 6}, id="qwen-megatron-six-layers"),
        slow(QWEN, MEGATRON, id="qwen-megatron"),
        slow(DEEPSEEK, FSDP | DECOUPLED, id="deepseek-fsdp-decoupled"),
        slow(QWEN, FSDP, id="qwen-fsdp"),
        slow(QWEN, MEGATRON | DECOUPLED, id="qwen-megatron-decoupled"),
        slow(QWEN, FSDP | WHOLE_EXPERTS | {"layers": 6}, id="qwen-without-expert-parallelism"),
        slow(DEEPSEEK, MEGATRON, id="deepseek-megatron"),
        slow("qwen3-32b", FSDP | DECOUPLED | WHOLE_EXPERTS, id="dense"),
    ],
)
def test_the_plan_covers_what_a_sender_and_its_worker_hold(tmp_path, preset, changes):
    compiled = large_job(tmp_path, preset, changes)
    job, shape = compiled.job, compiled.job.model.shape
    sent = in_new_process(run_sender, compiled, 0)
    held, incomplete = in_new_process(run_worker, job, 0, sent.buckets)

    assert incomplete == []
    # The plan allows for a full bucket and its packed copy at the moment that the largest tensor arrives.
    assert sent.peak <= sync.sender_buffers(job, shape) <= sent.peak + 2 * BUCKET_BYTES
    assert held <= sync.worker_buffers(job, shape) <= 1.5 * held
    [phase] = (each for each in phases(job) if each["phase"] == "sync")
    on_one_device = {"weights" in phase["parts"]: sent.peak} | {"engine" in phase["parts"]: held}
    assert phase["parts"]["buffers"] >= (sent.peak + held if job.is_colocated else on_one_device[True])

    assert all(num_bytes(fields) <= BUCKET_BYTES or len(fields["names"]) == 1 for fields in sent.buckets)
    count, num_shares = count_parameters(shape), job.rollout.devices_per_engine if job.rollout.expert_parallel else 1
    assert sum(map(num_bytes, sent.buckets)) == pytest.approx(2 * (count.dense + count.experts / num_shares), rel=1e-5)
    assert sent.experts_in <= 2 * count.experts / num_shares
    assert sent.experts_out <= 2 * 2 * count.experts / num_shares
