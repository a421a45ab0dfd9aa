"""The on-device rehearsal's kernel checks, on the stand-in NPU."""

import pytest

from tests.ascend.stand_in.build import library
from tests.ascend.stand_in.schemas import schemas
from tests.rehearsal.faults import planted
from tests.support.models import make_model
from tests.support.specs import make_job
from vime.rehearsal.launch import Launch
from vime.rehearsal.on_device.acceptance import Acceptance
from vime.rehearsal.on_device.derive import derive
from vime.rehearsal.on_device.kernels import try_kernels
from vime.rehearsal.on_device.report import Report
from vime.rehearsal.tiny_model import real_shape
from vime.runtime.system.errors import JobError

pytestmark = pytest.mark.heavy

KERNELS = ["attention", "RMSNorm", "SwiGLU", "RoPE", "MoE permutation", "grouped experts"]
ON_THE_STAND_IN = """
def require_versions(job):
    import os, time
    from tests.ascend.stand_in import torch_npu

    assert os.environ.pop("ASCEND_RT_VISIBLE_DEVICES") == "2,3"
    torch_npu.install()
    import torch_npu as npu

    def spoil(name, change):
        right = getattr(npu, name)
        setattr(npu, name, lambda *args, **kwargs: change(right(*args, **kwargs)))

    def hang(_):
        os.utime(os.path.join(os.environ["VIME_SCRATCH"], "progress"), (0, 0))  # as if long ago
        time.sleep(1000)

    {fault}
"""


@pytest.fixture
def job_with(tmp_path, monkeypatch):
    def make(fault, changes=None):
        library(), schemas()
        for name, value in planted(tmp_path, {"vime.runtime.devices": ON_THE_STAND_IN.format(fault=fault)}).items():
            monkeypatch.setenv(name, value)
        keys = {
            "cluster": {"hardware": "a2", "devices": [2, 3]},
            "output_root": "/runs",
            "model.path": make_model(tmp_path / "real", "qwen3_moe"),
            "train.backend": "fsdp",
            "train.max_tokens_per_device": 128,
        }
        return make_job(keys | (changes or {}))

    return make


def outcomes_of(job, folder):
    small = Launch.compile(derive(job, folder).spec({}), folder / "start")
    return dict(try_kernels(job, real_shape(job), small))


@pytest.mark.parametrize("backend", ["fsdp", pytest.param("megatron", marks=pytest.mark.slow)])
def test_right_kernels_pass_and_each_is_timed_in_both_forms(tmp_path, job_with, backend):
    outcomes = outcomes_of(job_with("pass", {"train.backend": backend}), tmp_path)
    assert {name: outcome.failure for name, outcome in outcomes.items()} == dict.fromkeys([*KERNELS, "sampler"])
    assert outcomes.pop("sampler").timing is None
    for outcome in outcomes.values():
        assert 0 < outcome.checks[0].difference < outcome.checks[0].tolerance
        assert [len(set(seconds)) for seconds in (outcome.timing.plain, outcome.timing.fast)] == [7, 7]


@pytest.mark.slow
def test_a_wrong_kernel_turns_the_advice_off_and_a_hang_hides_no_other(tmp_path, job_with):
    job = job_with('spoil("npu_swiglu", lambda output: output * 1.1), spoil("npu_rotary_mul", hang)')
    report = Report(job)
    with pytest.raises(JobError, match=r"^the job uses fused_kernels, .* set train.fused_kernels: false$"):
        Acceptance(report, tmp_path, False, print).perform(["fused_kernels"])
    failures = {name: outcome.failure for name, outcome in report.outcomes.items()}
    assert "by more than rounding" in failures.pop("kernel SwiGLU")
    assert "hung in the kernel RoPE" in failures.pop("kernel RoPE")
    assert list(failures.values()) == [None] * 6
    assert str(report.outcomes["fused_kernels"]) == "not tried: a kernel failed"
    assert report.render().endswith("  train:\n    fused_kernels: false  # failed here: kernel SwiGLU, kernel RoPE\n")


@pytest.mark.slow
def test_a_crash_and_unwritten_memory_fail_and_attention_has_no_switch(tmp_path, job_with):
    faults = [
        'spoil("npu_fusion_attention", lambda _: os.abort())',
        'spoil("npu_swiglu", lambda output: output + output.new_empty(output.shape))',
    ]
    outcomes = outcomes_of(job_with(", ".join(faults)), tmp_path)
    assert [name for name in KERNELS if outcomes[name].failure] == ["attention", "SwiGLU"]
    assert "killed by signal 6" in outcomes["attention"].failure
    assert "nan" in str(outcomes["SwiGLU"].checks[0])
    assert Report(make_job(), outcomes=outcomes).reasons_not_to_run()[0] == "the check attention failed"


@pytest.mark.slow
def test_a_device_that_does_not_start_is_no_kernels_fault(tmp_path, job_with):
    report = Report(job_with('raise RuntimeError("no driver")'))
    with pytest.raises(JobError, match=r"^the check kernels failed$"):
        Acceptance(report, tmp_path, False, print).perform(["fused_kernels"])
    assert report.advice == []
    assert "RuntimeError: no driver" in report.render()
