"""`vime import` on what differs between the versions, trainers and models of verl and slime."""

import random
import re

import pytest

from tests.support.launch_scripts import FULLY_ASYNC, SMALL, VERL, value_of
from vime.importers.script import import_script
from vime.spec.lint import lint

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("actor", "model", "rollout"))
OPTIM, CONFIG = f"{ACTOR}.optim", f"+{ACTOR}.megatron.override_transformer_config"
MEGATRON, VEOMNI = VERL + "model_engine=megatron ", VERL + "model_engine=veomni "
TITAN = VERL + f"model_engine=torchtitan {OPTIM}.min_lr_factor=1.0 "
GLM = SMALL + "--hf-checkpoint /m/GLM-4.7 --rollout-stop-token-ids 151329 151336 "
EARLY = VERL + f"{ACTOR}.fsdp_config.grad_offload=False {ACTOR}.clip_ratio=0.1 "
SPARSE = f"{MODEL}.path=/m/Qwen3-30B-A3B "
SEPARATE = VERL + f"trainer.v1.trainer_mode=separate_async {ROLLOUT}.nnodes=1 {ROLLOUT}.n_gpus_per_node=2 "
SEPARATE += "trainer.n_gpus_per_node=4 "
ADAPTED = (
    MEGATRON
    + f"{MODEL}.lora.rank=8 {MODEL}.lora.type=canonical_lora {MODEL}.lora.target_modules=[linear_q,linear_fc2] "
)
MOONLIGHT = SMALL + "--hf-checkpoint /m/Moonlight-16B-A3B --num-layers 27 --hidden-size 2048 --vocab-size 163840 "
MOONLIGHT += "--num-attention-heads 16 --num-experts 64 --multi-latent-attention --moe-router-enable-expert-bias "
FIXED_BIAS = "--moe-router-bias-update-rate 0 --moe-router-load-balancing-type seq_aux_loss "
HYBRID = SMALL + "--hf-checkpoint /m/Qwen3.5-9B --ref-load /m/Qwen3.5-9B_torch_dist --spec a.b c --num-layers 32 "
HYBRID += "--hidden-size 4096 --vocab-size 248320 --num-attention-heads 16 --use-gated-attention "

# fmt: off
SETTINGS = [
    (EARLY, {"algorithm.clip_low": 0.1, "algorithm.clip_high": 0.1, "algorithm.dual_clip": False, "algorithm.entropy_coef": 0.001}),  # noqa: E501
    (EARLY + f"{ACTOR}.use_kl_loss=False algorithm.kl_ctrl.kl_coef=0 {ACTOR}.clip_ratio_high=0.3", {"algorithm.clip_low": 0.1, "algorithm.clip_high": 0.3}),  # noqa: E501
    (VERL + f"+{ACTOR}.fsdp_config.grad_offload=False {ACTOR}.clip_ratio=0.1", {"algorithm.clip_low": 0.2, "algorithm.entropy_coef": 0}),  # noqa: E501
    (VERL + f"{ACTOR}.kl_loss_type=k3+ actor_rollout_ref.ref.model.path=/m/ref", {"algorithm.kl_type": "k2", "model.reference": "/m/ref"}),  # noqa: E501
    (VERL + f"{OPTIM}.betas=[0.8,0.9] +{OPTIM}.override_optimizer_config={{eps:1e-15}}", {"train.optimizer.betas": (0.8, 0.9), "train.optimizer.eps": 1e-15}),  # noqa: E501
    (MEGATRON + f"{OPTIM}.betas=[0.8,0.9] +{OPTIM}.override_optimizer_config.adam_beta2=0.95", {"train.optimizer.betas": (0.9, 0.95)}),  # noqa: E501
    (VERL + f"{OPTIM}.clip_grad=2 {ACTOR}.grad_clip=1", {"train.optimizer.clip_grad": 2}),
    (MEGATRON + f"{OPTIM}.min_lr=1e-6 {OPTIM}.lr_decay_steps=200 {OPTIM}.lr_warmup_steps_ratio=0.1", {"train.optimizer.warmup_steps": 20}),  # noqa: E501
    (MEGATRON + f"{ACTOR}.megatron.context_parallel_size=2 {CONFIG}.context_parallel_size=2 {CONFIG}.hidden_dropout=0.0", {"train.parallel.context": 2}),  # noqa: E501
    (VEOMNI + f"{ACTOR}.veomni.ulysses_parallel_size=2 {OPTIM}.lr_warmup_steps=5", {"train.backend": "fsdp", "train.parallel.context": 2, "train.optimizer.schedule": "cosine", "train.optimizer.warmup_steps": 0}),  # noqa: E501
    (TITAN + f"{OPTIM}.eps=1e-6 {OPTIM}.clip_grad=5 {OPTIM}.decay_type=cosine", {"train.backend": "fsdp", "train.optimizer.eps": 1e-6, "train.optimizer.clip_grad": 1, "train.optimizer.schedule": "constant"}),  # noqa: E501
    (TITAN + f"{ACTOR}.torchtitan.context_parallel_size=2 {ACTOR}.torchtitan.tensor_parallel_size=4 {ACTOR}.torchtitan.activation_checkpoint=none", {"train.parallel.context": 2, "train.parallel.tensor": 1, "train.recompute": "none"}),  # noqa: E501
    (VERL + f"{OPTIM}.lr_scheduler_type=cosine {OPTIM}.warmup_style=constant", {"train.optimizer.schedule": "constant"}),  # noqa: E501
    (GLM + "151338", {"rollout.stop": ()}),
    (VERL + f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size=4", {"train.parallel.context": 4}),
    (VERL + f"{ROLLOUT}.response_length=77 data.validation_shuffle=False {ACTOR}.shuffle=False", {"rollout.max_response_tokens": 77}),  # noqa: E501
    (VERL + SPARSE + f"{ROLLOUT}.data_parallel_size=4 {ROLLOUT}.expert_parallel_size=8", {"rollout.devices_per_engine": 8, "rollout.data_parallel": 4, "rollout.expert_parallel": True}),  # noqa: E501
    (MOONLIGHT + FIXED_BIAS + "--actor-num-nodes 2 --rollout-num-gpus-per-engine 16 --sglang-enable-dp-attention --sglang-dp-size 4", {"rollout.devices_per_engine": 16, "rollout.data_parallel": 4, "train.backend": "megatron", "model.trust_remote_code": True}),  # noqa: E501
    (SMALL + "--sglang-enable-dp-attention --sglang-dp-size 4", {"rollout.data_parallel": 1}),
    (HYBRID, {"train.backend": "fsdp", "train.parallel.tensor": 1, "model.weights": "/m/Qwen3.5-9B"}),
    (MEGATRON + f"{MODEL}.path=/m/Qwen3.5-9B {ACTOR}.megatron.pipeline_model_parallel_size=2", {"train.backend": "fsdp", "train.parallel.pipeline": 1}),  # noqa: E501
    (VERL + f"{MODEL}.lora_rank=64 {MODEL}.trust_remote_code=True", {"train.lora.rank": 64, "train.lora.alpha": 16, "train.lora.targets": None, "model.trust_remote_code": True}),  # noqa: E501
    (VERL + SPARSE + f"{MODEL}.lora_rank=8 {MODEL}.lora_alpha=4 {MODEL}.target_modules=[q_proj,v_proj]", {"train.lora.alpha": 4, "train.lora.targets": ("q_proj", "v_proj")}),  # noqa: E501
    (ADAPTED, {"train.lora.alpha": 32, "train.lora.targets": ("q_proj", "down_proj")}),
    (VERL + f"{MODEL}.lora_rank=0 {MODEL}.lora_alpha=4", {"train.lora": None}),
    (VERL + f"+{MODEL}.override_config='{{rope_scaling:{{type:yarn,factor:4}}}}'", {"model.config_overrides": {"rope_scaling": {"type": "yarn", "factor": 4}}}),  # noqa: E501
    (SEPARATE + f"trainer.v1.separate_async.num_warmup_batches=2 {OPTIM}.lr_warmup_steps=8", {"train.overlap": 2, "train.devices": 4, "rollout.devices": 2, "algorithm.correction": False, "train.optimizer.warmup_steps": 2}),  # noqa: E501
    (FULLY_ASYNC + "async_training.staleness_threshold=0.0", {"train.overlap": 0, "algorithm.correction.high": 2}),
    (FULLY_ASYNC + "async_training.staleness_threshold=1.0", {"train.overlap": 1}),
    (FULLY_ASYNC + f"async_training.staleness_threshold=1 {OPTIM}.lr_warmup_steps=10", {"train.optimizer.warmup_steps": 5}),  # noqa: E501
    (VERL.replace("python3 -m", "python3 -X faulthandler -m").replace("main_ppo", "main_ppo_sync"), {"placement": "colocated"}),  # noqa: E501
    (VERL + "+ray_kwargs.ray_init.runtime_env.env_vars.HCCL_BUFFSIZE=300", {"env": {"HCCL_BUFFSIZE": "300"}}),
    ("export VLLM_VERSION=0.9.1 VLLM_ASCEND_ENABLE_TOPK_OPTIMIZE=1 VLLM_ASCEND_ENABLE_MLAPO=0\n" + VERL, {"env": {"VLLM_ASCEND_ENABLE_MLAPO": "0"}}),  # noqa: E501
    ("cd /ops\n" + VERL + "data.train_files=d/a.parquet custom_reward_function.path=my/r.py", {"data.path": "/ops/d/a.parquet", "python_path": ("/ops/my",)}),  # noqa: E501
    (VERL + "data.train_files=/d/mix.parquet", {"reward.by": "data_source", "eval.data.aime-2024.reward": "dapo"}),
    (VERL + "data.val_files=/d/ours.parquet", {"reward": "dapo", "eval.data.ours.reward.by": "data_source"}),
    ("export PYTHONPATH=/hooks\n" + SMALL + "--custom-rm-path a.b --reward-key score", {"reward.function": "a.b"}),
]
UNSUPPORTED = [
    (EARLY + f"{ACTOR}.use_kl_loss=False", "kl_coef=0.001: early verl subtracts"),
    (VERL + f"{ACTOR}.fsdp_config.qat.enable=True", "qat.enable=True"),
    (VERL + f"+{ACTOR}.fsdp_config.our_idea=1", "our_idea=1"),
    (VERL + f"{ACTOR}.strategy=automodel", "strategy=automodel"),
    (VERL + "model_engine=torchtitan", "min_lr_factor=0: below 1"),
    (TITAN + f"{OPTIM}.name=Adam8bit", "name=Adam8bit: vime's optimizer is AdamW"),
    (VERL + f"{ACTOR}.model_engine=megatron", "verl has no such key either"),
    (GLM + "151338 7", "151338 7: rollout.stop takes texts"),
    (GLM + "151338 --hf-checkpoint /m/Qwen3-4B", "151338: rollout.stop takes texts"),
    (SMALL + "--sglang-speculative-accept-threshold-acc 0.5", "changes which tokens are sampled"),
    (SMALL + "--sglang-preferred-sampling-params '{}'", "changes what the engine answers"),
    (SMALL + "--sglang-torchao-config int8wo", "int8wo: vime trains and generates in bfloat16"),
    (VERL + f"{ACTOR}.shuffle=True", "in the order of the rows"),
    (VERL + f"{OPTIM}.lr_scheduler_type=cosine {OPTIM}.min_lr_ratio=0.1", "min_lr_ratio=0.1"),
    (VEOMNI + f"{ACTOR}.veomni.mixed_precision=False", "master weights"),
    (VERL + f"{ROLLOUT}.prompt_length=10", "vime cuts no prompt"),
    (VERL + "data.train_max_samples=100", "vime reads all rows"),
    (VERL + "distillation.enabled=True", "vime has no distillation"),
    (MEGATRON + f"{ACTOR}.megatron.router_replay.mode=R3", "vime has no routing replay"),
    (SMALL + "--use-rollout-routing-replay", "vime has no routing replay"),
    (VERL + "data.train_files=/d/geo3k/train.parquet", "geo3k, whose rows have images"),
    (VERL + f"{MODEL}.path=/m/Qwen3-VL-8B", "VL in its name"),
    (VERL + f"{MODEL}.path=/m/gpt-oss-20b", "no such model family"),
    (SMALL + "--hf-checkpoint /m/Qwen3-4B-FP8", "FP8 in its name"),
    (SMALL + "--hf-checkpoint /m/DeepSeek-R1", "generation in FP8"),
    ("export OPEN_TRAINING_INT4_FAKE_QAT_FLAG=1\n" + SMALL, "OPEN_TRAINING_INT4_FAKE_QAT_FLAG"),
    (SMALL + "--sglang-page-size 1 --rollout-top-p 0.9", "within the nucleus"),
    (SMALL + "--custom-rm-path a.b --reward-key acc", "--reward-key acc"),
    (MOONLIGHT, "--moe-router-bias-update-rate 0.001"),
    (MOONLIGHT + FIXED_BIAS + "--num-layers 5", "not of a family"),
    (VERL + SPARSE + f"{MODEL}.lora_rank=8", "vime adapts no routed experts"),
    (VERL + f"{MODEL}.lora_rank=8 {MODEL}.target_modules='.*proj'", "not a pattern"),
    (VERL + f"{MODEL}.lora_rank=8 {MODEL}.exclude_modules=[o_proj]", "exclude_modules"),
    (VERL + f"{MODEL}.lora_adapter_path=/a", "merge this one"),
    (MEGATRON + f"{MODEL}.lora_rank=8", "lora.rank instead"),
    (MEGATRON + f"{MODEL}.lora.rank=8", "LoRA on linear_qkv and linear_fc1"),
    (ADAPTED + f"{MODEL}.lora.dropout=0.1", "no dropout"),
    (ADAPTED + f"{MODEL}.lora.type=dora", "plain LoRA"),
    (SMALL.replace("train.py ", "train.py\n"), "cut off before its model"),
]
NOTED = [
    (EARLY, "marks verl 0.3 or earlier"),
    (VERL + f"{ACTOR}.clip_ratio=0.1", "clip_ratio=0.1 was not applied"),
    (VERL + f"{ACTOR}.use_kl_loss=False algorithm.kl_ctrl.kl_coef=0.01", "put a KL penalty in the reward"),
    (VERL + f"{ACTOR}.grad_clip=5", "Today's ignores it"),
    (MEGATRON + f"{OPTIM}.betas=[0.8,0.9]", "does not pass optim.betas"),
    (MEGATRON + f"{MODEL}.path=/m/Moonlight-16B-A3B", "moves the routers' bias"),
    (MEGATRON + f"{MODEL}.path=/m/DeepSeek-V3", "Convert it to bf16"),
    (TITAN + f"{OPTIM}.clip_grad=5", "does not pass optim.clip_grad"),
    (SMALL + "--rollout-top-p 0.9", "If this script is for slime"),
    (SEPARATE, "the groups that finish first"),
]
# fmt: on


@pytest.mark.parametrize(("script", "expected"), SETTINGS, ids=lambda case: " ".join(case) * isinstance(case, dict))
def test_a_setting_keeps_its_meaning(vime_import, script, expected):
    imported = vime_import(script)
    job = imported.job()
    assert {key: value_of(job, key) for key in expected} == expected
    assert imported.unsupported == ""


@pytest.mark.parametrize(("script", "expected"), UNSUPPORTED, ids=[expected for _, expected in UNSUPPORTED])
def test_what_changes_training_heads_the_spec_and_fails(vime_import, script, expected):
    imported = vime_import(script)
    assert imported.exit_code == 1
    assert expected in imported.unsupported.replace(" # ", " ")


@pytest.mark.parametrize(("script", "expected"), NOTED, ids=[expected for _, expected in NOTED])
def test_what_depends_on_the_version_is_noted(vime_import, script, expected):
    assert expected in vime_import(script).notes


@pytest.mark.parametrize(("written", "overlap"), [(None, 1), (0.9, 1), (2.5, 3)])
def test_a_fractional_staleness_is_refused_until_a_whole_one_is_chosen(vime_import, written, overlap):
    name = "async_training.staleness_threshold"
    script = FULLY_ASYNC + (f"{name}={written}" if written else "") + ' "$@"'
    imported = vime_import(script)
    assert (imported.exit_code, imported.job().train.overlap) == (1, overlap)
    assert f"{name}={written or 0.1}: train.overlap counts whole" in imported.unsupported
    assert f"--arg={name}=N" in imported.unsupported
    chosen = vime_import(script, f"--arg={name}=2")
    assert (chosen.unsupported, chosen.job().train.overlap) == ("", 2)


@pytest.mark.parametrize(
    "name", ["DeepSeek-R1-Distill-Qwen-7B", "Llama-3.1-Nemotron-Nano-8B", "dolphin-7b", "sft_vllm"]
)
def test_a_name_that_only_resembles_another_family_is_not_refused(vime_import, name):
    assert vime_import(VERL + f"{MODEL}.path=/gemma/vl/{name}").unsupported == ""


def test_an_argument_that_the_script_does_not_use_is_noted(vime_import):
    argument = f"--arg={OPTIM}.lr=0.5"
    assert "--arg changed nothing" in vime_import(VERL, argument).notes
    assert "--arg changed nothing" not in vime_import(VERL + '"$@"', argument).notes
    assert "--arg changed nothing" not in vime_import('[ -n "$1" ] || exit 1\n' + VERL + '"$1"', argument).notes


def test_a_recipe_with_its_own_loop_is_named(vime_import):
    imported = vime_import(VERL.replace("verl.trainer.main_ppo", "recipe.entropy.main_entropy"))
    assert imported.exit_code != 0
    assert "it starts recipe.entropy.main_entropy" in imported.report


def test_a_dummy_value_that_a_credential_shares_is_no_secret(vime_import):
    imported = vime_import(f"export WANDB_API_KEY=CHANGE_ME_PLEASE M=CHANGE_ME_PLEASE\n{VERL} {MODEL}.path=$M/Qwen3-4B")
    assert (imported.job().model.path, imported.job().secrets) == ("CHANGE_ME_PLEASE/Qwen3-4B", ("WANDB_API_KEY",))


def test_an_older_stacks_variables_are_dropped_or_refused_by_lint(vime_import):
    imported = vime_import(
        f"DATA=/d; export VLLM_VERSION=0.9.1 TASK_QUEUE_ENABLE=2\n{VERL} {ROLLOUT}.enforce_eager=False"
    )
    assert "VLLM_VERSION" in imported.report.partition("dropped:")[2]
    assert imported.exit_code == 1 and "error[variable-value]: TASK_QUEUE_ENABLE" in imported.report


def test_odd_values_give_a_spec_that_lint_can_explain(tmp_path):
    values = ["0", "-1", "''", "x", "1.5", "$U", "true", "null", "'[1,'", "'{a:'", "'${a}'", "9" * 400, "1e999"]
    for seed, (script, _) in enumerate([*SETTINGS, *UNSUPPORTED] * 2):
        generator = random.Random(seed)

        def odd(match, generator=generator):
            return generator.choice(values) if generator.random() < 0.2 else match[0]

        script = re.sub(r"(?<=[a-z][= ])\d[\w.-]*|(?<=[a-z]=)[A-Za-z/][\w./-]*", odd, script)
        (tmp_path / "job.sh").write_text(script)
        (tmp_path / "job.yaml").write_text(import_script(tmp_path / "job.sh").as_yaml())
        rules = {found.rule for found in lint([str(tmp_path / "job.yaml")]).findings}
        assert not rules & {"yaml-syntax", "unknown-key", "duplicate-key"}, script
