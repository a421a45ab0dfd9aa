"""The buffers of a weight update, in the estimate and in lint. tests/sync_at_scale has the real code's."""

import pytest

from benchmarks.figures import in_new_process
from benchmarks.weight_update import TARGET, broadcast_sizes
from tests.support.lint import MOE, findings_for
from tests.support.specs import make_job, make_job_file
from vime.spec.planning import memory


@pytest.mark.heavy
def test_each_of_qwen3_30bs_four_senders_broadcasts_a_quarter_of_the_experts_in_a_few_buckets():
    compiled = make_job_file({"rollout.expert_parallel": True}, MOE)
    num_tensors, sizes = in_new_process(broadcast_sizes, compiled)
    assert (num_tensors, len(sizes)) == (3 + 48 * (9 + 32 * 3), 33) and len(sizes) <= TARGET
    count = memory.count_parameters(compiled.job.model.shape)
    assert sum(sizes) == 2 * (count.dense + count.experts // 4)


def test_a_worker_without_expert_parallelism_needs_room_for_a_whole_layer_of_experts():
    jobs = (
        make_job({"model.path": "/models/Qwen3-235B-A22B", "rollout.expert_parallel": is_on}, MOE)
        for is_on in (True, False)
    )
    parallel, whole = (memory.update_buffers(job, job.model.shape) for job in jobs)
    assert whole - parallel == (128 - 32) * 3 * 4096 * 1536 * 2


def test_a_decoupled_engine_must_leave_room_for_the_buffers():
    [found] = findings_for({"rollout.memory_fraction": 0.98}, MOE)
    assert (found.severity, found.rule, found.key) == ("warning", "sync-memory", "rollout.memory_fraction")
    assert found.hint == "lower rollout.memory_fraction to 0.96"
    assert findings_for({"rollout.memory_fraction": 0.96}, MOE) == []
