"""Lint on vLLM's arguments and the Ascend switches. tests/ascend holds it against the libraries."""

import pytest

from tests.support.lint import CPU, DENSE, MOE, findings_for
from tests.support.specs import make_job, make_job_file
from vime.runtime.devices.ascend import vllm as ascend_vllm
from vime.runtime.devices.ascend.versions import SUPPORTED
from vime.runtime.devices.cpu import vllm as cpu_vllm
from vime.spec.backends.engine_args import DERIVED_ENGINE_ARGS, arguments_of_device, vllm_arguments, vllm_version
from vime.spec.backends.upstream import IMAGES

ARGS, CONFIG = "rollout.engine_args", "rollout.engine_args.additional_config"
COLOCATED, GRAPHS, NARROW = {"placement": "colocated"}, {"rollout.eager": False}, {"rollout.devices_per_engine": 1}
UPSTREAM = {"runtime": "upstream"}
OTHER_IMAGE = UPSTREAM | {"container.image": "quay.io/ascend/vime:0.4.0-a2"}

CLEAN = [
    (
        DENSE,
        {
            ARGS: {
                "max-num-seqs": 64,
                "no_enable_prefix_caching": True,
                "kv_cache_dtype": "bfloat16",
                "max_lora_rank": 8,
            }
        },
    ),
    (DENSE, {CONFIG: {"enable_cpu_binding": False, "weight_nz_mode": 0, "enable_flashcomm1": True}}),
    (DENSE, {"env": {"TASK_QUEUE_ENABLE": 2, "VLLM_VERSION": "0.23.0", "VLLM_ASCEND_FLASHCOMM2_PARALLEL_SIZE": 2}}),
    (DENSE, GRAPHS | {"env.TASK_QUEUE_ENABLE": 1}),
    (DENSE, GRAPHS | {"env.TASK_QUEUE_ENABLE": 2, f"{ARGS}.compilation_config": '{"cudagraph_mode": "NONE"}'}),
    (DENSE, NARROW | {"env.VLLM_ASCEND_ENABLE_FLASHCOMM1": 1, CONFIG: {"enable_flashcomm1": False}}),
    (DENSE, UPSTREAM | {"env.VLLM_VERSION": "0.22.1", CONFIG: {"enable_sparse_c8": False}}),
    (DENSE, {CONFIG: {"enable_sleep_mode_extra_cleanup": True}}),
    (DENSE, UPSTREAM | {ARGS: {"server_concurrency": 64}}),
    (MOE, {"env.VLLM_ASCEND_ENABLE_FLASHCOMM1": 1, "rollout.expert_parallel": True}),
    (MOE, {"rollout.devices_per_engine": 8, f"{ARGS}.decode_context_parallel_size": 2}),
    (CPU, {"rollout.backend": "vllm", "env.VLLM_VERSION": "0.9.1", f"{ARGS}.kv_cache_dtype": "fp8"}),
]
FAULTY = [
    (DENSE, {f"{ARGS}.disable_log_requests": True}, f"error engine-argument {ARGS}.disable_log_requests"),
    (DENSE, {f"{ARGS}.max-num-seq": 8}, f"error engine-argument {ARGS}.max-num-seq"),
    (DENSE, {f"{ARGS}.gpu_memory_utilisation": 0.5}, f"error engine-argument {ARGS}.gpu_memory_utilisation"),
    (DENSE, {f"{ARGS}.temperature": 0.5}, f"error engine-argument {ARGS}.temperature"),
    (DENSE, {f"{ARGS}.enable_prefix_caching": "false"}, f"error engine-argument {ARGS}.enable_prefix_caching"),
    (DENSE, {f"{ARGS}.scheduling_policy": "lifo"}, f"error engine-argument {ARGS}.scheduling_policy"),
    (DENSE, {f"{ARGS}.all2all_backend": "naive"}, f"error engine-argument {ARGS}.all2all_backend"),
    (DENSE, {CONFIG: "{weight_nz_mode: 0}"}, f"error engine-argument {CONFIG}"),
    (
        DENSE,
        {ARGS: {"additional-config.weight-nz-mode": 2}},
        f"error engine-argument {ARGS}.additional-config.weight-nz-mode",
    ),
    (DENSE, UPSTREAM | {f"{ARGS}.swap_space": 4}, f"warning engine-argument {ARGS}.swap_space"),
    (
        MOE,
        {"rollout.devices_per_engine": 8, f"{ARGS}.decode_context_parallel_size": 4},
        f"error engine-context-split {ARGS}.decode_context_parallel_size",
    ),
    (DENSE, GRAPHS | {"env.TASK_QUEUE_ENABLE": 2}, "error variable-value env.TASK_QUEUE_ENABLE"),
    (DENSE, {"env.TASK_QUEUE_ENABLE": 3}, "error variable-value env.TASK_QUEUE_ENABLE"),
    (
        DENSE,
        {"env.PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True,max_split_size_mb:64"},
        "error variable-value env.PYTORCH_NPU_ALLOC_CONF",
    ),
    (
        DENSE,
        {"env.VLLM_ASCEND_ENABLE_NZ": 1, CONFIG: {"weight_nz_mode": 0}},
        "error variable-value env.VLLM_ASCEND_ENABLE_NZ",
    ),
    (
        DENSE,
        NARROW | {"env.VLLM_ASCEND_ENABLE_FLASHCOMM1": 1},
        "error ascend-setting env.VLLM_ASCEND_ENABLE_FLASHCOMM1",
    ),
    (DENSE, NARROW | {CONFIG: {"enable_flashcomm1": True}}, f"error ascend-setting {CONFIG}.enable_flashcomm1"),
    (MOE, {"env.VLLM_ASCEND_ENABLE_FLASHCOMM1": 1}, "error ascend-setting env.VLLM_ASCEND_ENABLE_FLASHCOMM1"),
    (DENSE, {"env.VLLM_ASCEND_ENABLE_FLASHCOMM1": True}, "error ascend-setting env.VLLM_ASCEND_ENABLE_FLASHCOMM1"),
    (
        DENSE,
        {"env.VLLM_ASCEND_FLASHCOMM2_PARALLEL_SIZE": 4},
        "error ascend-setting env.VLLM_ASCEND_FLASHCOMM2_PARALLEL_SIZE",
    ),
    (DENSE, COLOCATED | {CONFIG: {"weight_nz_mode": 1}}, f"error ascend-setting {CONFIG}.weight_nz_mode"),
    (DENSE, {f"{ARGS}.additional-config": '{"weight_nz_mode": 2}'}, f"error ascend-setting {ARGS}.additional-config"),
    (DENSE, {CONFIG: {"weight_nz_mode": 1}}, f"warning ascend-setting {CONFIG}.weight_nz_mode"),
    (MOE, {"env.VLLM_ASCEND_ENABLE_FUSED_MC2": 1}, "warning ascend-setting env.VLLM_ASCEND_ENABLE_FUSED_MC2"),
    (
        DENSE,
        {CONFIG: {"enable_fused_mc2": 1, "enable_mc2_hierarchy_comm": True}},
        f"error ascend-setting {CONFIG}.enable_fused_mc2",
    ),
    (DENSE, {f"{ARGS}.kv-cache-dtype": "fp8_e5m2"}, f"error ascend-setting {ARGS}.kv-cache-dtype"),
    (DENSE, {"env.VLLM_VERSION": "0.9.1"}, "error ascend-setting env.VLLM_VERSION"),
    (DENSE, UPSTREAM | {"env.VLLM_VERSION": "0.23.0"}, "error ascend-setting env.VLLM_VERSION"),
    (DENSE, OTHER_IMAGE | {"env.VLLM_VERSION": "0.23.0"}, "warning ascend-setting env.VLLM_VERSION"),
    (DENSE, {"env.VLLM_VERSION": "0.22.1"}, "error ascend-setting env.VLLM_VERSION"),
    (DENSE, {CONFIG: {"enable_sparse_c8": False}}, f"warning ascend-setting {CONFIG}.enable_sparse_c8"),
    (DENSE, {CONFIG: {"enable_async_exponential": True}}, f"warning ascend-setting {CONFIG}.enable_async_exponential"),
    (DENSE, {"env.VLLM_BATCH_INVARIANT": 1}, "warning ascend-setting env.VLLM_BATCH_INVARIANT"),
    (DENSE, {f"{ARGS}.spec_method": "ngram"}, f"warning ascend-setting {ARGS}.spec_method"),
    (
        DENSE,
        {f"{ARGS}.speculative_config": {"method": "ngram"}, "rollout.temperature": 0.7},
        f"error ascend-setting {ARGS}.speculative_config",
    ),
    (DENSE, {CONFIG: {"enable_reduce_sample": True}}, f"error ascend-setting {CONFIG}.enable_reduce_sample"),
    (
        DENSE,
        {CONFIG: {"recompute_scheduler_enable": True}},
        f"error ascend-setting {CONFIG}.recompute_scheduler_enable",
    ),
    (
        DENSE,
        {CONFIG: {"xlite_graph_config": {"enabled": True}}},
        f"error ascend-setting {CONFIG}.xlite_graph_config.enabled",
    ),
    (DENSE, {CONFIG: {"weight-nz-mode": 0}}, f"warning ascend-setting {CONFIG}.weight-nz-mode"),
    (
        DENSE,
        {CONFIG: {"torchair_graph_config": {"enabled": True}}},
        f"warning ascend-setting {CONFIG}.torchair_graph_config",
    ),
    (
        DENSE,
        {"env.VLLM_ASCEND_ENABLE_DENSE_OPTIMIZE": 1},
        "warning unread-variable env.VLLM_ASCEND_ENABLE_DENSE_OPTIMIZE",
    ),
]


@pytest.mark.parametrize(("base", "changes"), CLEAN)
def test_settings_that_work_have_no_finding(base, changes):
    assert findings_for(changes, base) == []


@pytest.mark.parametrize(("base", "changes", "expected"), FAULTY, ids=[case[2] for case in FAULTY])
def test_a_setting_that_cannot_work_gives_its_finding_and_no_other(base, changes, expected):
    assert [f"{each.severity} {each.rule} {each.key}" for each in findings_for(changes, base)] == [expected]


def test_the_tables_version_is_the_one_that_jobs_run():
    assert SUPPORTED["vllm"]["vllm"] == vllm_version(make_job({}, DENSE))
    upstreams = vllm_version(make_job({"runtime": "upstream"}, DENSE))
    assert all(f"vllm{upstreams}" in image for image in IMAGES.values())


@pytest.mark.parametrize(("base", "width"), [(DENSE, 4), (CPU, 1), (CPU, 2)])
def test_lint_knows_the_arguments_that_a_device_adds(base, width):
    compiled = make_job_file({"rollout.backend": "vllm", "rollout.devices_per_engine": width} | COLOCATED, base)
    job, engine = compiled.job, compiled.layout.engines[0]
    launch = ascend_vllm.vllm_launch(job, engine) if base is DENSE else cpu_vllm.vllm_launch(compiled, engine.node)
    assert launch.vllm_args.keys() - DERIVED_ENGINE_ARGS.keys() == arguments_of_device(job)
    assert launch.vllm_args.keys() <= vllm_arguments(job).keys()
