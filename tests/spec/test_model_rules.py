"""What lint says of a model, of its overrides, and of settings that change it on one side only."""

import json
import re

import pytest
import yaml

from tests.support.lint import CPU, DENSE, MOE, findings_for, report_for
from vime.compile.render import render
from vime.spec.families.overrides import overridden
from vime.spec.families.presets import PRESETS
from vime.spec.job_file import JobFile
from vime.spec.planning.plan import plan

FSDP = {"train.backend": "fsdp", "train.parallel": {}}
MEGATRON = {"train.backend": "megatron"}
LORA = {"train.lora.rank": 8, "train.optimizer.lr": 1e-5}
OVERRIDES, HF, ARGS = "model.config_overrides", "rollout.engine_args.hf_overrides", "train.backend_args"
LENGTH = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 2.0, LENGTH: 32768}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 64, "long_factor": [2.0] * 64}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
LONG = {"rollout.max_response_tokens": 50000, "lint.ignore": ["token-budget", "trainer-memory", "engine-memory"]}
ONLY_EVALUATES = {"train.steps": 0, "eval.data.set": "/data/set.jsonl"}
THINKING = {"data.chat_template": True, "reward": "deepscaler", "rollout.max_response_tokens": 256}


def preset(name, **keys):
    return {"model.architecture": PRESETS[name].config | keys}


def qwen(**keys):
    return preset("qwen3-0.6b", **keys)


# A case to a line reads better than the formatter's eight.
# ruff: noqa: E501
# fmt: off
CLEAN = [
    (DENSE, FSDP | {OVERRIDES: {"rope_scaling": YARN}}),
    (DENSE, {OVERRIDES: {"rope_scaling": YARN}}),
    (DENSE, LORA | {"train.lora.targets": ["q_proj", "down_proj"], "algorithm.kl_loss_coef": 0.1}),
    (CPU, preset("deepseek-v3") | MEGATRON | {"rollout.backend": "vllm"}),
    (CPU, preset("glm-4.5") | MEGATRON | {"rollout.backend": "vllm"}),
    (CPU, preset("qwen3.5-122b-a10b") | LORA | {"rollout.backend": "vllm", "train.lora.targets": ["in_proj_qkv", "up_proj"]}),
    (DENSE, FSDP | {OVERRIDES: {"rope_parameters": {"type": "yarn", "factor": 2}}}),
    (DENSE, {OVERRIDES: {"rope_parameters": {"rope_theta": 5000000}, "rms_norm_eps": 1e-5}}),
    (MOE, {OVERRIDES: {"num_experts_per_tok": 4}}),
    (DENSE, qwen(use_sliding_window=False, sliding_window=4096, attention_dropout=0.1)),
    (DENSE, qwen(model_type="qwen2", attention_bias=True)),
    (DENSE, qwen(rope_scaling=YARN) | {OVERRIDES: {"rope_scaling": {"rope_type": "default"}}}),
    (DENSE, FSDP | qwen(attention_dropout=0.1) | {ARGS: {"attention_dropout": 0}}),
    (DENSE, {ARGS: {"recompute_method": "block"}, HF: {"use_cache": True}}),
    (DENSE, qwen(model_type="mistral") | {"runtime": "upstream"}),
    (DENSE, qwen(quantization_config=FP8) | {"runtime": "upstream", HF: {"rope_parameters": YARN}}),
    (DENSE, {"model.chat_template": "/ops/chatml.jinja"} | THINKING),
]
FAULTY = [
    (DENSE, qwen(quantization_config=FP8), "error unsupported-model model.architecture", "convert the checkpoint to bf16"),
    (DENSE, FSDP | qwen(quantization_config=FP8), "error unsupported-model model.architecture", "convert the checkpoint to bf16"),
    (DENSE, qwen(model_type="gpt_oss"), "error unsupported-model model.architecture", "types: llama, qwen2, qwen3, qwen3_moe"),
    (DENSE, qwen(model_type="mistral"), "error unsupported-model model.architecture", "model_type is mistral"),
    (DENSE, qwen(rope_parameters=LONGROPE), "error unsupported-model model.architecture", "longrope RoPE; set train.backend: fsdp, with only `context`"),
    (DENSE, qwen(hidden_act="gelu"), "error unsupported-model model.architecture", "gelu; use another model"),
    (DENSE, FSDP | qwen(rope_scaling={"type": "dynamic", "factor": 2}), "error unsupported-model model.architecture", "vllm cannot"),
    (MOE, {OVERRIDES: {"num_experts_per_tok": 1, "norm_topk_prob": True}}, f"error unsupported-model {OVERRIDES}.num_experts_per_tok", "train.backend: fsdp"),
    (DENSE, preset("qwen3.5-4b"), "error unsupported-model model.architecture", "megatron cannot compute a qwen3_5 model; set train.backend: fsdp"),
    (CPU, preset("glm-4.7-flash") | MEGATRON, "error unsupported-model model.architecture", "a glm4_moe_lite model; set train.backend: fsdp"),
    (CPU, preset("qwen3-next-80b-a3b-instruct") | MEGATRON, "error unsupported-model model.architecture", "set train.backend: fsdp"),
    (CPU, preset("deepseek-v3", quantization_config=FP8), "error unsupported-model model.architecture", "convert the checkpoint to bf16"),
    (CPU, preset("deepseek-v3", scoring_func="softmax"), "error unsupported-model model.architecture", "a router with scoring_func softmax"),
    (CPU, preset("deepseek-v3") | MEGATRON | {OVERRIDES: {"num_experts_per_tok": 4}}, f"error unsupported-model {OVERRIDES}.num_experts_per_tok", "from 4 of the groups"),
    (CPU, preset("glm-4.5-air", norm_topk_prob=False) | MEGATRON, "error unsupported-model model.architecture", "without norm_topk_prob"),
    (CPU, preset("deepseek-v3") | {"rollout.backend": "vllm", OVERRIDES: {"rms_norm_eps": 1e-3}}, f"error unsupported-model {OVERRIDES}.rms_norm_eps", "vllm cannot"),
    (CPU, preset("qwen3.5-35b-a3b") | {OVERRIDES: {"norm_topk_prob": False}}, f"error config-override {OVERRIDES}.norm_topk_prob", "router does not read it"),
    (CPU, preset("qwen3.5-27b") | {"cluster.devices_per_node": 4, "train.devices": 3, "train.parallel.context": 3}, "error trainer-heads train.parallel.context", "16 key heads of linear attention"),
    (DENSE, LORA | {"train.lora.targets": ["q_prj"]}, "error lora-target train.lora.targets", "did you mean q_proj?"),
    (MOE, LORA | {"train.lora.targets": ["q_proj", "up_proj"]}, "error lora-target train.lora.targets", "only in routed experts"),
    (DENSE, LORA | {"train.lora.targets": ["lm_head"]}, "error lora-target train.lora.targets", "choose among q_proj, k_proj"),
    (DENSE, {"train.lora.rank": 8}, "warning lora-learning-rate train.lora", "about 1e-5"),
    (DENSE, LORA | {"algorithm.kl_loss_coef": 0.1, "train.offload.reference": True}, "warning unused-setting train.offload.reference", "frozen weights"),
    (DENSE, LORA | {"runtime": "upstream"}, "error upstream-setting train.lora", "trains all the weights"),
    (DENSE, {OVERRIDES: {"rms_norm_ep": 0.1}}, f"error config-override {OVERRIDES}.rms_norm_ep", "did you mean rms_norm_eps?"),
    (DENSE, {OVERRIDES: {"rms_norm_eps": "small"}}, f"error config-override {OVERRIDES}.rms_norm_eps", "a number above 0"),
    (DENSE, {OVERRIDES: {"eos_token_id": 1}}, f"error config-override {OVERRIDES}.eos_token_id", "remove it; the keys are"),
    (DENSE, {OVERRIDES: {"num_hidden_layers": 2}}, f"error config-override {OVERRIDES}.num_hidden_layers", "describes the weights"),
    (DENSE, {OVERRIDES: {"norm_topk_prob": False}}, f"error config-override {OVERRIDES}.norm_topk_prob", "has no experts"),
    (DENSE, {OVERRIDES: {"rope_scaling": {"factor": 2}}}, f"error config-override {OVERRIDES}.rope_scaling", "has no rope_type"),
    (DENSE, {OVERRIDES: {"rope_scaling": {"type": "yarn"}}}, f"error config-override {OVERRIDES}.rope_scaling", "needs factor"),
    (DENSE, {OVERRIDES: {"rope_scaling": {"type": "yarn", "facter": 2}}}, f"error config-override {OVERRIDES}.rope_scaling.facter", "mean factor?"),
    (DENSE, {OVERRIDES: {"rope_scaling": YARN | {"attention_factor": 1}}}, f"error config-override {OVERRIDES}.rope_scaling.attention_factor", "remove it"),
    (DENSE, {OVERRIDES: {"rope_scaling": YARN, "rope_parameters": YARN}}, f"error config-override {OVERRIDES}.rope_parameters", "keep one"),
    (DENSE, {HF: {"rope_parameters": YARN}}, f"error one-sided-model {HF}.rope_parameters", f"set rope_parameters in {OVERRIDES}"),
    (DENSE, {HF: json.dumps({"rope_scaling": YARN})}, f"error one-sided-model {HF}", OVERRIDES),
    (CPU, {HF: {"rms_norm_eps": 0.01}}, f"error one-sided-model {HF}.rms_norm_eps", OVERRIDES),
    (DENSE, {HF: {"sliding_window": 4096}}, f"error one-sided-model {HF}.sliding_window", "it has no such setting"),
    (DENSE, {HF: {"max_position_embeddings": 65536}}, f"warning one-sided-model {HF}.max_position_embeddings", OVERRIDES),
    (DENSE, {"rollout.engine_args.rope-scaling": YARN}, "error one-sided-model rollout.engine_args.rope-scaling", OVERRIDES),
    (DENSE, {"rollout.engine_args.quantization": "fp8"}, "error one-sided-model rollout.engine_args.quantization", "remove it"),
    (DENSE, {"rollout.engine_args.chat_template": "/a"}, "error one-sided-model rollout.engine_args.chat_template", "model.chat_template"),
    (CPU, {ARGS: {"rms_norm_eps": 0.01}}, f"error one-sided-model {ARGS}.rms_norm_eps", f"set rms_norm_eps in {OVERRIDES}"),
    (DENSE, {ARGS: {"rms_norm_eps": 0.01}}, f"error one-sided-model {ARGS}.rms_norm_eps", f"set rms_norm_eps in {OVERRIDES}"),
    (DENSE, {ARGS: {"layernorm_epsilon": 0.01}}, f"error one-sided-model {ARGS}.layernorm_epsilon", f"set rms_norm_eps in {OVERRIDES}"),
    (DENSE, {ARGS: {"rotary_base": 500}}, f"error one-sided-model {ARGS}.rotary_base", f"set rope_theta in {OVERRIDES}"),
    (DENSE, {ARGS: {"virtual_pipeline_model_parallel_size": 2}}, f"error unused-setting {ARGS}.virtual_pipeline_model_parallel_size", "no virtual pipeline; remove it"),
    (DENSE, {"model.chat_template": "chat.jinja"}, "error relative-path model.chat_template", "starting with /"),
    (DENSE, {"model.chat_template": "{{ messages }}"}, "error template-text model.chat_template", "save it in a file"),
    (DENSE, {"model.chat_template": "/a.jinja", "data.chat_template": False}, "warning unused-setting model.chat_template", "remove one"),
    (DENSE, THINKING | {"model.path": "/m/DeepSeek-R1-Distill-Qwen-7B", "model.architecture": "qwen2.5-1.5b", "train.parallel": {}, "rollout.devices_per_engine": 1}, "warning short-thinking rollout.max_response_tokens", "at least 8192"),
    (DENSE, {"model.path": "/m/Qwen3-4B-sft"}, "warning unknown-architecture model.path", "set it to qwen3-4b, if"),
]
# fmt: on


@pytest.mark.parametrize(("base", "changes"), CLEAN)
def test_a_model_that_works_has_no_finding(base, changes):
    assert findings_for(changes, base) == []


@pytest.mark.parametrize(("base", "changes", "expected", "words"), FAULTY, ids=[case[2] for case in FAULTY])
def test_a_mistake_gives_its_finding_and_no_other(base, changes, expected, words):
    (found,) = findings_for(changes, base)
    assert f"{found.severity} {found.rule} {found.key}" == expected
    assert words in f"{found.message}; {found.hint}"


@pytest.mark.parametrize(
    "changes",
    [
        {"train.backend": "megatron"} | qwen(rope_scaling=LONGROPE),
        {"train.backend": "megatron"} | preset("qwen3.5-4b"),
        {"train.backend": "megatron"} | qwen(attention_bias=True, attention_dropout=0.1, use_sliding_window=True),
        {"train.backend": "megatron", "rollout.backend": "vllm"} | qwen(hidden_act="gelu"),
        qwen(use_sliding_window=True, attention_dropout=0.1),
        qwen(model_type="llama", sliding_window=512),
        qwen() | LONG,
    ],
)
def test_doing_what_the_hint_says_leaves_no_finding(changes):
    (found,) = findings_for(changes, CPU)
    advice = re.findall(r"(?:set|and) ([a-z_.]+): (\{.*?\}|\w+)", found.hint)
    assert advice
    assert findings_for(changes | {key: yaml.safe_load(value) for key, value in advice}, CPU) == []


@pytest.mark.parametrize(
    ("base", "changes", "limit", "advice"),
    [
        (DENSE, {"train.backend": "fsdp"}, qwen(rope_scaling=LONGROPE), "train.backend: megatron"),
        (CPU, {"rollout.eager": False}, qwen(hidden_act="gelu"), "rollout.backend: vllm"),
        (DENSE, {"runtime": "upstream", "reward": "gsm8k"}, qwen(model_type="mistral"), "runtime: bundled"),
    ],
)
def test_no_hint_advises_a_backend_that_would_refuse_the_model(base, changes, limit, advice):
    (usual,), (limited,) = (findings_for(changes | model, base) for model in (qwen(), limit))
    assert advice in usual.hint
    assert advice not in limited.hint


@pytest.mark.parametrize("rank", ["16", "1_6", "+16", "16.0"])
def test_alpha_follows_the_rank_however_that_is_written(rank):
    (spec,) = report_for(LORA, overrides=[f"train.lora.rank={rank}"]).specs
    assert (spec.job.train.lora.alpha, spec.job.train.lora.scale) == (16, 1)


@pytest.mark.parametrize(
    "limit", [qwen(use_sliding_window=True), qwen(model_type="gpt_oss"), qwen(quantization_config=FP8)]
)
def test_a_job_that_only_evaluates_is_refused_without_naming_a_trainer(limit):
    (found,) = findings_for(ONLY_EVALUATES | limit)
    assert found.rule == "unsupported-model"
    assert not re.search("trainer|fsdp|megatron", f"{found.message}; {found.hint}")


def test_a_job_that_only_evaluates_has_a_plan_whatever_its_trainers_layout():
    report = report_for(ONLY_EVALUATES | {"train.parallel.pipeline": 5})
    assert not report.findings
    assert [phase["phase"] for phase in plan(report.specs[0].job)["memory"]] == ["generate"]


def test_no_preset_is_guessed_for_a_model_of_another_name():
    (found,) = findings_for({"model.path": "/models/DeepSeek-V2-Lite"})
    assert "config.json" in found.hint
    assert not any(name in found.hint for name in PRESETS)


def test_lengths_and_the_plan_follow_the_overrides():
    def errors(overrides):
        return [found.rule for found in findings_for(qwen() | LONG | {OVERRIDES: overrides}, CPU)]

    assert errors({}) == errors({"rope_scaling": YARN | {"factor": 1.5}}) == ["beyond-positions"]
    assert errors({"rope_scaling": YARN}) == errors({"max_position_embeddings": 65536}) == []
    usual, wider = (report_for({OVERRIDES: {"num_experts_per_tok": n}}, MOE).specs[0].job for n in (8, 32))
    assert plan(usual)["memory"][0]["total"] < plan(wider)["memory"][0]["total"]


@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
def test_a_rope_override_keeps_the_models_theta_its_length_and_its_spelling(spelling):
    overrides = {spelling: {"type": "yarn", "factor": 4}, "max_position_embeddings": 400}
    yarn, length = {"rope_type": "yarn", "factor": 4.0, LENGTH: 100}, {"max_position_embeddings": 400}
    old = {"max_position_embeddings": 100, "rope_theta": 1e6, "rope_scaling": None}
    new = {"max_position_embeddings": 100, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    assert overridden(old, overrides) == length | {"rope_theta": 1e6, "rope_scaling": yarn}
    assert overridden(new, overrides) == length | {"rope_parameters": yarn | {"rope_theta": 1e6}}
    assert overridden(new, {"rope_theta": 5})["rope_parameters"] == {"rope_type": "default", "rope_theta": 5}


def test_a_compiled_job_with_a_one_sided_key_still_opens(tmp_path):
    (spec,) = report_for({ARGS: {"rms_norm_eps": 0.01}, HF: {"sliding_window": 4096}}, CPU).specs
    stored = json.loads(JobFile.of(spec.job).to_json())
    del stored["job"]["model"]["config_overrides"]
    (tmp_path / "job.json").write_text(json.dumps(stored))
    assert JobFile.read(tmp_path / "job.json").job.train.backend_args == {"rms_norm_eps": 0.01}


def test_only_the_heads_container_mounts_the_template():
    (spec,) = report_for({"model.chat_template": "/ops/chat.jinja"}, MOE).specs
    compiled = JobFile.of(spec.job)
    assert "\n[[ $VIME_NODE != @(npu-01) ]] || add_mount ro /ops/chat.jinja\n" in render(spec.job)["shared/docker.sh"]
    assert compiled.layout.trainer[0].node == compiled.layout.head.name  # which reads it for the final model
