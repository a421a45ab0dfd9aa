"""The reference specs keep the settings of the runbooks that they replace."""

from functools import reduce
from pathlib import Path

import pytest

from vime.spec.lint import lint
from vime.spec.loading.loader import load
from vime.spec.planning.layout import Layout

SPECS = Path(__file__).parents[1] / "specs"

MEGATRON = {
    "placement": "decoupled",
    "data.label_key": "label",
    "data.chat_template": True,
    "data.shuffle": True,
    "rollout.prompts_per_step": 32,
    "rollout.samples_per_prompt": 8,
    "rollout.temperature": 1.0,
    "rollout.memory_fraction": 0.6,
    "train.backend": "megatron",
    "train.samples_per_update": 256,
    "train.recompute": "full",
    "train.parallel.pipeline": 1,
    "train.parallel.context": 1,
    "train.parallel.expert_tensor": 1,
    "train.optimizer.lr": 1e-6,
    "train.optimizer.schedule": "constant",
    "train.optimizer.weight_decay": 0.1,
    "train.optimizer.betas": (0.9, 0.98),
    "algorithm.clip_low": 0.2,
    "algorithm.clip_high": 0.28,
    "algorithm.kl_loss_coef": 0,
    "algorithm.entropy_coef": 0,
    "algorithm.loss_average": "sample",
}
QWEN3_4B = MEGATRON | {
    "cluster.hardware": "a3",
    "reward": "math",
    "rollout.devices": 4,
    "rollout.devices_per_engine": 4,
    "rollout.max_response_tokens": 2048,
    "rollout.max_context_tokens": 4096,
    "rollout.generate": None,
    "train.devices": 4,
    "train.steps": 200,
    "train.max_tokens_per_device": 8192,
    "train.parallel.tensor": 4,
    "train.parallel.sequence": False,
    "train.offload.optimizer": False,
}
VERL = {
    "placement": "colocated",
    "data.label_key": "reward_model.ground_truth",
    "train.backend": "fsdp",
    "train.recompute": "full",
    "train.offload.reference": True,
    "train.optimizer.lr": 1e-6,
    "train.optimizer.weight_decay": 0.01,
    "train.optimizer.betas": (0.9, 0.999),
    "algorithm.clip_low": 0.2,
    "algorithm.clip_high": 0.2,
    "algorithm.kl_loss_coef": 0.001,
    "algorithm.kl_type": "low_var_kl",
    "algorithm.entropy_coef": 0,
    "algorithm.loss_average": "token",
    "eval.temperature": 0,
    "eval.at_start": True,
}
VERL_WITHOUT_KL = {
    "placement": "colocated",
    "cluster.hardware": "a3",
    "data.label_key": "reward_model.ground_truth",
    "data.shuffle": True,
    "rollout.temperature": 1,
    "train.recompute": "full",
    "train.optimizer.lr": 1e-6,
    "train.optimizer.schedule": "constant",
    "train.optimizer.betas": (0.9, 0.999),
    "algorithm.advantage": "normalized",
    "algorithm.correction": False,
    "algorithm.kl_loss_coef": 0,
    "algorithm.entropy_coef": 0,
}
RUNBOOKS = {
    "qwen3-4b": QWEN3_4B,
    "qwen3-4b-colocated": QWEN3_4B | {"placement": "colocated", "train.devices": 8, "rollout.devices": 8},
    # A memory fraction above 0.6 is lint's advice, in place of the runbook's own.
    "qwen3-4b-multi-agent": QWEN3_4B
    | {"rollout.generate": "multi_agent", "rollout.eager": True, "rollout.memory_fraction": 0.7},
    "qwen3-30b-a3b": MEGATRON
    | {
        "cluster.hardware": "a2",
        "reward": "deepscaler",
        "rollout.devices": 8,
        "rollout.devices_per_engine": 4,
        "rollout.expert_parallel": True,
        "rollout.memory_fraction": 0.75,
        "rollout.max_response_tokens": 8192,
        "rollout.max_context_tokens": 20480,
        "train.devices": 8,
        "train.steps": 10,
        "train.max_tokens_per_device": 20480,
        "train.parallel.tensor": 4,
        "train.parallel.expert": 8,
        "train.parallel.sequence": True,
        "train.offload.optimizer": True,
    },
    "qwen3-32b": MEGATRON
    | {
        "cluster.hardware": "a3",
        "model.weights": "/models/Qwen3-32B_torch_dist",
        "data.prompt_key": "question",
        "reward": "deepscaler",
        "rollout.devices": 8,
        "rollout.devices_per_engine": 2,
        "rollout.memory_fraction": 0.85,
        "rollout.max_response_tokens": 2048,
        "rollout.eager": True,
        "train.devices": 8,
        "train.steps": 20,
        "train.parallel.tensor": 8,
        "train.parallel.sequence": True,
        "train.offload.optimizer": True,
    },
    "qwen3-8b-fsdp": VERL
    | {
        "data.max_prompt_tokens": 512,
        "reward": "dapo",
        "rollout.devices_per_engine": 2,
        "rollout.memory_fraction": 0.6,
        "rollout.prompts_per_step": 256,
        "rollout.samples_per_prompt": 5,
        "rollout.max_response_tokens": 1024,
        "train.devices": 8,
        "train.epochs": 15,
        "train.samples_per_update": 64 * 5,
        "eval.every": 5,
        "checkpoint.every": 5,
    },
    "qwen3-32b-fsdp": VERL
    | {
        "data.max_prompt_tokens": 2048,
        "data.shuffle": False,
        "reward": "gsm8k",
        "rollout.devices_per_engine": 4,
        "rollout.memory_fraction": 0.8,
        "rollout.prompts_per_step": 1024,
        "rollout.samples_per_prompt": 4,
        "rollout.max_response_tokens": 2048,
        "rollout.engine_args": {"enable_chunked_prefill": True, "max_num_batched_tokens": 32768},
        "train.devices": 32,
        "train.epochs": 50,
        "train.samples_per_update": 64 * 4,
        "train.parallel.context": 4,
        "train.offload.parameters": True,
        "eval.every": 50,
    },
    "qwen2.5-32b-dapo": VERL_WITHOUT_KL
    | {
        "data.max_prompt_tokens": 2048,
        "reward": "dapo",
        "rollout.devices_per_engine": 4,
        "rollout.memory_fraction": 0.9,
        "rollout.prompts_per_step": 128,
        "rollout.samples_per_prompt": 16,
        "rollout.max_response_tokens": 20480,
        "rollout.engine_args": {"enable_chunked_prefill": True, "max_num_batched_tokens": 2048 + 20480},
        "train.backend": "fsdp",
        "train.devices": 32,
        "train.epochs": 1,
        "train.samples_per_update": 32 * 16,
        "train.max_tokens_per_device": (2048 + 20480) // 8,
        "train.parallel.context": 8,
        "train.offload.parameters": True,
        "train.offload.optimizer": True,
        "train.optimizer.weight_decay": 0.1,
        "train.optimizer.warmup_steps": 10,
        "algorithm.policy_loss": "ppo",
        "algorithm.clip_low": 0.2,
        "algorithm.clip_high": 0.28,
        "algorithm.dual_clip": 10,
        "algorithm.loss_average": "token",
        "algorithm.dynamic_sampling.max_rounds": 10 * 3,
        "algorithm.overlong.buffer_tokens": 4096,
        "algorithm.overlong.penalty": 0.5,  # the script's 1, for rewards that are twice as far apart
        "algorithm.overlong.mask": False,
        "eval.every": 5,
        "eval.at_start": True,
        "eval.temperature": 1,
        "eval.top_p": 0.7,
        "checkpoint.every": 20,
    },
    "qwen3-30b-a3b-gspo": VERL_WITHOUT_KL
    | {
        "data.max_prompt_tokens": 2048,
        "reward": "gsm8k",
        "rollout.devices_per_engine": 8,
        "rollout.expert_parallel": False,
        "rollout.memory_fraction": 0.7,
        "rollout.prompts_per_step": 32,
        "rollout.samples_per_prompt": 4,
        "rollout.max_response_tokens": 2048,
        "train.backend": "megatron",
        "train.devices": 16,
        "train.steps": 15,
        "train.samples_per_update": 16 * 4,
        "train.max_tokens_per_device": 30720,
        "train.parallel.tensor": 2,
        "train.parallel.expert": 8,
        "train.parallel.expert_tensor": 1,
        "train.optimizer.weight_decay": 0.01,
        "algorithm.policy_loss": "gspo",
        "algorithm.clip_low": 3e-4,
        "algorithm.clip_high": 4e-4,
        "algorithm.dual_clip": False,  # verl's GSPO does not read the script's clip_ratio_c
        "algorithm.loss_average": "sample",
        "algorithm.dynamic_sampling": False,
        "algorithm.overlong": False,
    },
}
# These replace no runbook. Each shows one feature at its real size.
SHOWN = {
    "qwen3-235b-a22b": {"cluster.hardware": "a2", "rollout.devices_per_engine": 32, "rollout.data_parallel": 8},
    "qwen3.5-35b-a3b": {"train.backend": "fsdp", "model.architecture.model_type": "qwen3_5_moe"},
    "moonlight-16b-a3b": {"train.backend": "megatron", "train.parallel.expert": 8, "model.trust_remote_code": True},
    "qwen3-32b-lora": {"train.lora.rank": 32, "train.offload.optimizer": False},
}
JOBS = RUNBOOKS | SHOWN
NODES = {"qwen3-30b-a3b": 2, "qwen3-32b-fsdp": 4, "qwen2.5-32b-dapo": 2, "qwen3-235b-a22b": 16, "qwen3.5-35b-a3b": 2}

each_job = pytest.mark.parametrize("name", JOBS)


def test_every_reference_spec_is_listed_here():
    assert {path.stem for path in SPECS.glob("*-*.yaml")} == set(JOBS)


def test_the_specs_lint_together_without_a_finding():
    assert lint([str(path) for path in SPECS.glob("*.yaml")]).findings == []


@each_job
def test_a_spec_is_short(name):
    assert len((SPECS / f"{name}.yaml").read_text().splitlines()) <= 40


@each_job
def test_a_spec_keeps_its_settings(name):
    job = load(SPECS / f"{name}.yaml").job
    assert {key: reduce(getattr, key.split("."), job) for key in JOBS[name]} == JOBS[name]
    assert job.name == name
    assert len(Layout.of(job).nodes) == NODES.get(name, 1)


@each_job
def test_a_job_saves_before_its_end_and_leaves_room_for_its_prompts(name):
    job = load(SPECS / f"{name}.yaml").job
    assert job.checkpoint.every < (job.train.steps or 350)  # 50 epochs of GSM8K
    assert job.data.max_prompt_tokens >= 512
    assert job.data.max_prompt_tokens + job.rollout.max_response_tokens <= job.rollout.max_context_tokens


def test_gsm8ks_bare_questions_ask_for_the_box_that_deepscaler_reads():
    assert "\\boxed{}" in load(SPECS / "qwen3-32b.yaml").job.data.prompt_suffix
