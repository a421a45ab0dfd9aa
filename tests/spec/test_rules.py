"""Each mistake gives exactly its finding, and each job that works gives none."""

import pytest

from tests.support.lint import CPU, DENSE, MOE, findings_for, report_for
from vime.spec.job_file import JobFile
from vime.spec.rules import PAGES, RULES, check
from vime.spec.rules.base import Rule

WITH_EXAMPLES = [name for name, page in PAGES.items() if page.example("Fails")]


def shape(**keys):
    dense = {"model_type": "qwen2", "num_hidden_layers": 4, "hidden_size": 3584, "intermediate_size": 18944}
    return dense | {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 1000} | keys


def nodes(*addresses, **keys):
    return [{"name": f"n{at}", "address": address, **keys} for at, address in enumerate(addresses)]


MANY_EXPERTS = shape(model_type="qwen3_moe", num_experts=512, moe_intermediate_size=64)
COLOCATED = {"placement": "colocated"}
FSDP = {"train.backend": "fsdp", "train.parallel": {}}
BIG = {"model.path": "/models/Qwen3-32B"}
ROOMY = {"rollout.memory_fraction": 0.9}
OFFLOADED = {"train.offload.optimizer": True}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}

# A case to a line reads better than the formatter's eight.
# fmt: off
CLEAN = [
    (DENSE, {}), (MOE, {}), (CPU, {}),
    (MOE, ROOMY | {"rollout.devices_per_engine": 8}),
    (MOE, {"rollout.expert_parallel": True}),
    (DENSE, {"train.optimizer.lr": "2e-5"}),
    (DENSE, {"train.parallel": {"tensor": 2, "pipeline": 2, "first_stage_layers": 17, "last_stage_layers": 19}}),
    (DENSE, {"train.parallel": {"pipeline": 4, "first_stage_layers": 6}}),
    (DENSE, {"cluster.devices_per_node": 7, "train.devices": 3, "train.parallel": {}}),
    (DENSE, {"cluster.devices_per_node": 7, "train.devices": 3, "train.parallel": {"context": 3}}),
    (DENSE, ROOMY | {"train.parallel": {"context": 2}, "rollout.max_response_tokens": 9000, "train.parallel.tensor": 2}),
    (DENSE, BIG | OFFLOADED | ROOMY | {"rollout.devices_per_engine": 2}),
    (DENSE, {"env": {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True", "HCCL_DETERMINISTIC": True}}),
    (DENSE, {"env": {"TOKENIZERS_PARALLELISM": False, "MAX_TOKENS": 9, "HCCL_EXEC_TIMEOUT": 0, "HF_HOME": "/h"}}),
    (DENSE, FSDP | COLOCATED | {"train.parallel.context": 8, "model.path": "Qwen/Qwen3-1.7B"}),
    (DENSE, {"eval": {"data": {"aime": "/data/aime.parquet"}, "max_response_tokens": 8000, "temperature": 0}}),
    (DENSE, {"container": False, "output_root": "runs", "data.path": "rows.JSONL"}),
    (DENSE, {"container.image": "registry:5000/vime@sha256:00", "container.mounts": ["/a", "/b:/c:ro"]}),
    (DENSE, FSDP | {"model.architecture": shape(max_position_embeddings=1024, rope_scaling=YARN)}),
    (DENSE, {"model.path": "/m/distilled", "model.architecture": "qwen2.5-7b-instruct", "reward": "deepscaler", "data.chat_template": True}),
    (DENSE, {"rollout.samples_per_prompt": 1, "rollout.generate": "multi_agent"}),
    (DENSE, {"cluster.hardware": "a3", "rollout.devices": 4, "lint.ignore": ["idle-devices"]}),
    (DENSE, {"cluster.slurm": {"nodes": 4096, "options": {"exclusive": True, "time": "1:00:00"}}}),
    (CPU, {"cluster.nodes": nodes("127.0.0.1", "127.0.0.2"), "output_root": "/runs"}),
    (CPU, {"train.backend": "megatron", "train.parallel.expert": 2, "model.architecture": MANY_EXPERTS, **COLOCATED}),
    (CPU, {"rollout.engine_args": {"max_num_seqs": "8"}, "rollout.memory_fraction": 0.6}),
]

FAULTY = [
    (DENSE, {"train.parallel.context": 2}, "error trainer-devices train.parallel.context"),
    (DENSE, {"train.parallel.tensor": 3}, "error trainer-devices train.parallel.tensor"),
    (DENSE, {"train.devices": 3}, "error trainer-devices train.parallel.tensor", "error engine-placement rollout.devices_per_engine"),
    (DENSE, {"train.devices": 5, "rollout.devices": 4}, "error too-few-devices rollout.devices"),
    (DENSE, {"train.devices": 8}, "error too-few-devices train.devices"),
    (DENSE, {"cluster.devices_per_node": 7, "train.devices": 3, "train.parallel.tensor": 3}, "error trainer-heads train.parallel.tensor"),
    (DENSE, {"model.architecture": shape(intermediate_size=1002), "rollout.devices_per_engine": 2}, "error trainer-heads train.parallel.tensor"),
    (DENSE, COLOCATED | {"train.parallel": {"pipeline": 8}}, "error pipeline-stages train.parallel.pipeline"),
    (DENSE, {"train.parallel.last_stage_layers": 36}, "error pipeline-stages train.parallel.last_stage_layers"),
    (DENSE, {"train.parallel": {"pipeline": 4, "first_stage_layers": 18, "last_stage_layers": 18}}, "error pipeline-stages train.parallel.first_stage_layers"),
    (DENSE, {"train.parallel.expert": 3}, "error expert-split train.parallel.expert"),
    (DENSE, {"train.parallel.expert_tensor": 2}, "error expert-split train.parallel.expert_tensor"),
    (MOE, {"train.parallel.pipeline": 2}, "error expert-devices train.parallel.expert"),
    (MOE, {"train.parallel.sequence": False}, "error sequence-parallel train.parallel.sequence"),
    (MOE, {"train.parallel.tensor": 8}, "error trainer-heads train.parallel.tensor"),
    (MOE, {"model.architecture": MANY_EXPERTS, "train.parallel.expert": 2}, "error expert-split train.parallel.expert"),
    (DENSE, {"runtime": "upstream", "train.parallel": {"sequence": True, "pipeline": 2}}, "warning sequence-parallel train.parallel.sequence"),
    (DENSE, {"train.backend": "fsdp"}, "error backend-setting train.parallel.tensor"),
    (DENSE, FSDP | {"train.recompute": "selective"}, "error backend-setting train.recompute"),
    (DENSE, FSDP | COLOCATED | {"model.architecture": shape(), "train.parallel.context": 8}, "error trainer-heads train.parallel.context"),
    (DENSE, {"rollout.backend": "transformers"}, "error backend-setting rollout.backend"),
    (CPU, {"rollout.eager": False}, "error backend-setting rollout.eager"),
    (CPU, {"rollout.engine_args": {"seed": 1}}, "error backend-setting rollout.engine_args.seed"),
    (CPU, {"train.backend": "megatron"} | OFFLOADED, "error backend-setting train.offload.optimizer"),
    (DENSE, {"train.backend_args": {"apply_rope_fusion": True}}, "error derived-argument train.backend_args.apply_rope_fusion"),
    (DENSE, {"train.backend_args": {"use_fused_swiglu": False}}, "error derived-argument train.backend_args.use_fused_swiglu"),
    (DENSE, {"train.backend_args": {"sequence_parallel": True}}, "error derived-argument train.backend_args.sequence_parallel"),
    (DENSE, {"rollout.engine_args": {"no-enforce-eager": True}}, "error derived-argument rollout.engine_args.no-enforce-eager"),
    (DENSE, {"rollout.engine_args": {"block-size": 1, "block_size": 1}}, "error derived-argument rollout.engine_args.block_size"),
    (DENSE, {"container.args": ["--ipc=host", "--net=host"]}, "error derived-argument container.args.1"),
    (DENSE, {"container.mounts": ["/a:ro", "/b:/b:z"]}, "error path-syntax container.mounts.1"),
    (DENSE, {"train.recompute": "none", "train.backend_args.recompute_num_layers": 2}, "error unused-setting train.backend_args.recompute_num_layers"),
    (DENSE, {"upstream.args": ["--x"]}, "error unused-setting upstream.args"),
    (DENSE, {"model.architecture": shape(model_type="gemma")}, "error unsupported-model model.architecture"),
    (DENSE, COLOCATED | {"model.architecture": shape(), "rollout.devices_per_engine": 8}, "error engine-heads rollout.devices_per_engine"),
    (DENSE, {"cluster.hardware": "a3", "rollout.devices": 6}, "error engine-placement rollout.devices"),
    (MOE, COLOCATED | {"rollout.devices_per_engine": 32}, "error engine-placement rollout.devices_per_engine"),
    (DENSE, {"cluster.slurm.nodes": 2, "cluster.devices_per_node": 6, "train.devices": 4}, "warning engine-placement rollout.devices_per_engine"),
    (DENSE, COLOCATED | {"train.devices": 4, "rollout.devices": 8}, "error colocated-devices rollout.devices"),
    (DENSE, {"rollout.engine_args": {"max-num-seqs": 99, "max_num_batched_tokens": 64}}, "error engine-batch rollout.engine_args.max_num_batched_tokens"),
    (DENSE, {"train.samples_per_update": 100}, "error update-size train.samples_per_update"),
    (DENSE, {"train.steps": None}, "error job-length train.steps"),
    (DENSE, {"rollout.temperature": 0}, "error no-learning-signal rollout.temperature"),
    (DENSE, {"data.max_prompt_tokens": 2049, "rollout.max_context_tokens": 4096}, "error context-overflow rollout.max_context_tokens"),
    (DENSE, {"rollout.max_context_tokens": 4096, "eval": {"data": {"a": "/a.jsonl"}, "max_response_tokens": 3000}}, "error context-overflow eval.max_response_tokens"),
    (DENSE, {"eval": {"data": {"a": "/a.jsonl"}, "max_response_tokens": 50000}}, "error beyond-positions eval.max_response_tokens"),
    (DENSE, FSDP | {"model.architecture": shape(max_position_embeddings=1024, rope_scaling=YARN), "rollout.max_response_tokens": 4000}, "error beyond-positions rollout.max_response_tokens"),
    (MOE, {"train.offload.optimizer": False}, "error trainer-memory train.parallel"),
    (DENSE, BIG | FSDP, "error trainer-memory train.parallel"),
    (DENSE, BIG | OFFLOADED | {"algorithm.kl_loss_coef": 0.1}, "error trainer-memory train.parallel"),
    (DENSE, BIG | OFFLOADED | ROOMY | {"train.recompute": "none"}, "warning trainer-memory train.recompute"),
    (MOE, {"cluster.host_memory": "256GiB"}, "warning host-memory cluster.host_memory"),
    (DENSE, {"model.path": "Qwen/Qwen2.5-7B-Instruct", "reward": "deepscaler", "data.chat_template": True}, "error reward-needs-thinking reward"),
    (DENSE, {"eval.data": {"a": {"path": "/a.jsonl", "reward": "deepscaler"}}}, "error reward-needs-thinking eval.data.a.reward"),
    (DENSE, {"reward": {"function": "a.b", "url": "http://127.0.0.1/"}}, "error reward-source reward"),
    (DENSE, {"output_root": None}, "error relative-path output_root"),
    (DENSE, {"model.path": "./Qwen3-4B"}, "error relative-path model.path"),
    (DENSE, {"eval.data": {"a": ["/a.jsonl", "b.jsonl"]}}, "error relative-path eval.data.a.1"),
    (CPU, {"data.path": "~/rows.jsonl"}, "error relative-path data.path"),
    (CPU, {"model.path": "models/a/b"}, "error relative-path model.path"),
    (CPU, {"cluster.slurm.nodes": 1}, "error relative-path output_root"),
    (CPU, {"python_path": ["/a:/b"]}, "error path-syntax python_path.0"),
    (DENSE, {"container.mounts": ["/a:/c", "/b:/c/"]}, "error path-syntax container.mounts.1"),
    (DENSE, {"container.image": "registry:5000/vime"}, "warning image-tag container.image"),
    (DENSE, {"container.image": "vime:0.2.0-a3"}, "warning image-tag container.image"),
    (DENSE, {"env.VLLM_ASCEND_ENABLE_NZ": 1}, "error variable-value env.VLLM_ASCEND_ENABLE_NZ"),
    (DENSE, {"env.ASCEND_LAUNCH_BLOCKING": 1, "rollout.eager": False}, "error variable-value env.ASCEND_LAUNCH_BLOCKING"),
    (DENSE, {"env.CUDA_DEVICE_MAX_CONNECTIONS": 8}, "error variable-value env.CUDA_DEVICE_MAX_CONNECTIONS"),
    (DENSE, {"env.HCCL_CONNECT_TIMEOUT": 60}, "error variable-value env.HCCL_CONNECT_TIMEOUT"),
    (MOE, {"env.GLOO_SOCKET_IFNAME": "eth0"}, "error reserved-variable env.GLOO_SOCKET_IFNAME"),
    (CPU, {"env.IFS": ","}, "error reserved-variable env.IFS"),
    (CPU, {"secrets": ["RAY_AUTH_TOKEN", "HOME"]}, "error reserved-variable secrets.1"),
    (CPU, {"secrets": ["A"], "env.A": 1}, "error exposed-secret env.A"),
    (CPU, {"reward": {"url": "http://u:p@192.0.2.1"}, "eval.data.a": "/a.jsonl"}, "error exposed-secret reward.url"),
    (CPU, {"eval.data.a": {"path": "/a.jsonl", "reward": {"url": "http://u:p@192.0.2.1"}}}, "error exposed-secret eval.data.a.reward.url"),
    (DENSE, {"cluster.devices": [0, 1, 1, 2, 3, 4, 5, 6]}, "error device-ids cluster.devices"),
    (DENSE, {"cluster.devices_per_node": 32}, "error device-ids cluster.devices_per_node"),
    (DENSE, {"cluster.devices_per_node": 4, "cluster.devices": [0, 1]}, "error device-ids cluster.devices_per_node"),
    (MOE, {"cluster.nodes": nodes("192.0.2.1", "127.0.0.1")}, "error node-identity cluster.nodes.1.address"),
    (DENSE, {"cluster.nodes": nodes("192.0.2.1", interface="^lo,docker")}, "error invalid-value cluster.nodes.0.interface"),
    (DENSE, {"cluster.ports.dashboard": 21600}, "error port-clash cluster.ports.dashboard"),
    (DENSE, {"cluster.ports.ray": 21001}, "error port-clash cluster.ports.ray"),
    (DENSE, {"cluster.ports.hccl_host": "60000-60050"}, "warning port-supply cluster.ports.hccl_host"),
    (DENSE, {"cluster.slurm": {"nodes": 1, "options": {"comment": "a\nb"}}}, "error slurm-option cluster.slurm.options.comment"),
    (DENSE, {"lint.ignore": ["update-size"]}, "error invalid-ignore lint.ignore.0"),
    # A fault in the structure hides only the rules that would read its key.
    (DENSE, {"rollout.temprature": 0, "train.parallel.pipeline": 4}, "error unknown-key rollout.temprature", "error trainer-devices train.parallel.pipeline"),
    (DENSE, {"seed": "x", "data.path": "a.jsonl"}, "error invalid-value seed", "error relative-path data.path"),
    (DENSE, BIG | {"train.offload.optimiser": True}, "error unknown-key train.offload.optimiser"),
    (DENSE, BIG | {"train.offload.optimizer": "ture"}, "error invalid-value train.offload.optimizer"),
    (DENSE, {"train.steps": None, "train.step": 3}, "error unknown-key train.step"),
    (DENSE, {"output_root": None, "outputroot": "/runs"}, "error unknown-key outputroot"),
]
# fmt: on


@pytest.mark.parametrize(("base", "changes"), CLEAN)
def test_a_job_that_works_has_no_finding(base, changes):
    assert findings_for(changes, base) == []


@pytest.mark.parametrize("case", FAULTY, ids=lambda case: case[2])
def test_a_mistake_gives_its_finding_and_no_other(case):
    base, changes, *expected = case
    found = [f"{each.severity} {each.rule} {each.key}" for each in findings_for(changes, base)]
    assert sorted(found) == sorted(expected)


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_examples_of_a_page_fail_and_pass(name):
    page = PAGES[name]
    failing = findings_for(overrides=page.example("Fails"))
    assert {found.rule for found in failing} == {name}
    assert {found.severity for found in failing} <= set(page.severities)
    assert findings_for(overrides=page.example("Passes")) == []


def test_every_rule_has_a_page_and_runs_after_those_it_waits_for():
    order = list(PAGES)
    for rule in RULES.values():
        assert rule.summary.endswith(".") and rule.reason and rule.name in WITH_EXAMPLES
        assert all(order.index(earlier.name) < order.index(rule.name) for earlier in rule.after)


def test_a_hint_lists_only_values_that_pass_the_other_rules_too():
    (found,) = findings_for({"train.parallel.tensor": 3}, MOE)
    assert "tensor 3 x context 1 x pipeline 1 = 3 does not divide the trainer's 8 devices" in found.message
    assert found.hint.endswith("train.parallel.tensor = 1, 2 or 4")  # not 8: there are 4 key-value heads


def test_rules_run_on_a_compiled_job_without_its_text(tmp_path):
    (spec,) = report_for({"train.parallel.expert": 2}).specs
    (tmp_path / "job.json").write_text(JobFile.of(spec.job).to_json())
    job = JobFile.read(tmp_path / "job.json").job
    assert job == spec.job.model_validate(spec.job.model_dump(mode="json", exclude_none=True))
    assert [(found.rule, found.key) for found in check(job)] == [("expert-split", "train.parallel.expert")]


def test_a_rule_can_hold_for_one_runtime(monkeypatch):
    scoped = Rule(**vars(RULES["no-checkpoint"]) | {"runtime": "upstream"})
    monkeypatch.setattr("vime.spec.rules._IN_ORDER", [scoped])
    assert findings_for({"checkpoint": False}) == []
    assert len(findings_for({"checkpoint": False, "runtime": "upstream"})) == 1
