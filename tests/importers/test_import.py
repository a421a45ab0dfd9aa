"""`vime import`, on small scripts in the styles of upstream vime, slime and verl."""

import random
import re
from pathlib import Path

import pytest

from tests.support.launch_scripts import BARE, FULLY_ASYNC, ONE_STEP_OFF, SMALL, TWO_NODES, USUAL, VERL, value_of
from tests.support.upstream import training_settings
from vime.cli.main import main
from vime.importers.script import import_script
from vime.spec.lint import lint
from vime.spec.loading.loader import load

SPECS = Path(__file__).parents[2] / "specs"
OVERRIDE = "+actor_rollout_ref.model.override_config"
MEGATRON = "--config-name ppo_megatron_trainer +actor_rollout_ref.actor.megatron.override_transformer_config"
SLIME_EVAL = SMALL + "--eval-interval 2 --eval-prompt-data a /a.jsonl "
VERL_EVAL = VERL + "actor_rollout_ref.rollout.val_kwargs.do_sample=True "
VERL_EVAL += "actor_rollout_ref.rollout.val_kwargs.temperature=1 "
SHAPE = "--num-layers 36 --hidden-size 2560 --ffn-hidden-size 9728 --num-attention-heads 32 --vocab-size 151936 "
SHAPE += "--group-query-attention --num-query-groups 8 --kv-channels 128 --qk-layernorm --swiglu "


@pytest.mark.parametrize(
    ("script", "reference", "difference"),  # as docs/reference-jobs.md lists it
    [(TWO_NODES, "qwen3-30b-a3b", "rollout.memory_fraction=0.6"), (VERL, "qwen3-8b-fsdp", "algorithm.dual_clip=3")],
    ids=["slime", "verl"],
)
def test_a_script_gives_the_training_settings_of_its_reference_spec(vime_import, script, reference, difference):
    imported = vime_import(script)
    assert imported.exit_code == 0, imported.report
    job, expected = imported.job(), load(SPECS / f"{reference}.yaml", [difference]).job
    ours, theirs = training_settings(job), training_settings(expected)
    differing = {key for key in ours | theirs if ours.get(key) != theirs.get(key)}
    assert {key for key in differing if not re.match("(eval.)?data|rollout.eager", key)} == set()
    assert job.data.model_dump(exclude={"path"}) == expected.data.model_dump(exclude={"path"})
    assert (job.env, job.secrets, len(job.cluster.nodes)) == (
        expected.env,
        expected.secrets,
        len(expected.cluster.nodes),
    )
    assert len(imported.spec.splitlines()) < 50


def test_every_flag_and_exported_variable_is_accounted_for(vime_import):
    report = vime_import(TWO_NODES).report
    flags = set(re.findall(r"--[\w-]+", USUAL + TWO_NODES.partition("train.py")[2]))
    names = {
        "HCCL_DETERMINISTIC",
        "HYDRA_FULL_ERROR",
        "PYTHONPATH",
        "ATB_MATMUL_SHUFFLE_K_ENABLE",
        "MASTER_ADDR",
    }
    assert flags | names <= set(re.findall(r"[\w-]+", report))
    assert "--lr-decay-style -> train.optimizer.schedule" in report
    assert "nothing reads it: HYDRA_FULL_ERROR" in report


# fmt: off
SETTINGS = [
    (BARE, {"data.prompt_key": "input", "data.shuffle": False, "data.chat_template": False, "train.recompute": "none"}),
    (BARE, {"train.optimizer.schedule": "linear", "train.optimizer.weight_decay": 0.01, "algorithm.clip_high": 0.2}),
    (BARE, {"train.optimizer.betas": (0.9, 0.999), "rollout.samples_per_prompt": 1, "checkpoint": False}),
    (SMALL + "--lr 1 --lr 3e-6 --eps-clip 0.1", {"train.optimizer.lr": 3e-6, "algorithm.clip_high": 0.28}),
    (SMALL + "--no-rope-fusion", {"train.fused_kernels": False}),
    (SMALL + "--no-rope-fusion --use-fused-rotary-pos-emb --use-fused-rmsnorm", {"train.fused_kernels": True}),
    (VERL + f"{MEGATRON}.apply_rope_fusion=False", {"train.fused_kernels": False}),
    (VERL + f"{MEGATRON}.use_fused_swiglu=True", {"train.fused_kernels": True, "train.backend_args": {}}),
    (VERL + "actor_rollout_ref.model.use_liger=False", {"train.fused_kernels": True}),
    (SMALL + "--kl-loss-coef 0.1", {"algorithm.kl_loss_coef": 0}),
    (SMALL + "--use-kl-loss --kl-loss-coef 0.1 --load /a --ref-load /b", {"algorithm.kl_type": "k1", "model.weights": "/a", "model.reference": "/b"}),  # noqa: E501
    (SMALL + "--ref-load /dist --load /o/ --save /o --save-interval 3", {"model.weights": "/dist", "checkpoint.every": 3}),  # noqa: E501
    (SMALL + "--num-steps-per-rollout 4 --lr-warmup-iters 8", {"train.samples_per_update": 64, "train.optimizer.warmup_steps": 2}),  # noqa: E501
    (SMALL + "--expert-model-parallel-size 4", {"train.parallel.expert_tensor": 2, "train.parallel.sequence": False}),
    (SMALL + "--sglang-mem-fraction-static 0.7 --sglang-ep-size 2", {"rollout.memory_fraction": 0.7, "rollout.expert_parallel": True}),  # noqa: E501
    (SMALL + "--sglang-max-running-requests 9 --sglang-cuda-graph-bs 1 2", {"rollout.engine_args": {"max_num_seqs": 9}}),  # noqa: E501
    (SMALL + "--eval-interval 2 --eval-prompt-data a /a.jsonl b /b.jsonl", {"eval.every": 2, "eval.data.b.path": "/b.jsonl"}),  # noqa: E501
    (SMALL + "--actor-num-gpus-per-node 16", {"cluster.hardware": "a3", "train.devices": 16}),
    ("export ASCEND_RT_VISIBLE_DEVICES=4,5,6,7\n" + SMALL + "--actor-num-gpus-per-node 4", {"cluster.devices": (4, 5, 6, 7)}),  # noqa: E501
    (VERL + "reward.custom_reward_function.path=/ops/my-reward.py", {"python_path": ("/ops",), "reward.function": "my-reward.compute_score"}),  # noqa: E501
    ("export PYTHONPATH=/lib\n" + VERL + "custom_reward_function.path=/ops/r.py custom_reward_function.name=f", {"python_path": ("/ops", "/lib"), "reward.function": "r.f"}),  # noqa: E501
    (VERL + "trainer.val_only=True trainer.test_freq=-1 data.val_files=/d/aime.parquet", {"train.steps": 0, "train.epochs": None, "eval.at_start": True}),  # noqa: E501
    ("export PYTHONPATH=/x/Megatron-LM:/hooks\n" + SMALL + "--custom-rm-path a.b", {"python_path": ("/hooks",), "reward.function": "a.b"}),  # noqa: E501
    (SMALL + "--rotary-seq-len-interpolation-factor 2", {"model.config_overrides": {"rope_scaling": {"rope_type": "linear", "factor": 2}}}),  # noqa: E501
    (SMALL + """--vllm-hf-overrides '{"rope_theta": 5}'""", {"model.config_overrides": {"rope_theta": 5}, "rollout.engine_args": {}}),  # noqa: E501
    (SMALL + """--sglang-json-model-override-args '{"rope_theta": 5}'""", {"model.config_overrides": {"rope_theta": 5}}),  # noqa: E501
    (VERL + f"{OVERRIDE}.rope_scaling.type=yarn {OVERRIDE}.rope_scaling.factor=4.0", {"model.config_overrides": {"rope_scaling": {"type": "yarn", "factor": 4}}}),  # noqa: E501
    (VERL + f"{OVERRIDE}.model_config.max_position_embeddings=65536 {OVERRIDE}.embd_pdrop=0.", {"model.config_overrides": {"max_position_embeddings": 65536}}),  # noqa: E501
    (VERL, {"train.samples_per_update": 320, "algorithm.loss_average": "token", "eval.temperature": 0}),
    (VERL + "actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-mean", {"algorithm.loss_average": "sample"}),
    (VERL + "actor_rollout_ref.actor.kl_loss_type=mse trainer.total_training_steps=7", {"algorithm.kl_type": "k2", "train.steps": 7}),  # noqa: E501
    (VERL + "actor_rollout_ref.rollout.val_kwargs.temperature=0.6", {"eval.temperature": 0}),
    (VERL + "++data.max_prompt_length='${data.max_response_length}'", {"data.max_prompt_tokens": 1024}),
    (VERL + "--config-name ppo_megatron_trainer actor_rollout_ref.actor.megatron.tensor_model_parallel_size=2", {"train.backend": "megatron", "train.parallel.tensor": 2, "train.recompute": "none"}),  # noqa: E501
    (VERL + "model_engine=megatron actor_rollout_ref.actor.megatron.tensor_model_parallel_size=2", {"train.backend": "megatron", "train.parallel.tensor": 2}),  # noqa: E501
    (SMALL + "--rollout-top-k 20 --rollout-stop '</answer>' 'a: b' 7", {"rollout.top_k": 20, "rollout.stop": ("</answer>", "a: b", "7")}),  # noqa: E501
    (SLIME_EVAL + "--rollout-top-k 20", {"eval.top_k": 20}),
    (SLIME_EVAL + "--rollout-top-k 20 --eval-top-k -1", {"rollout.top_k": 20, "eval.top_k": 0}),
    (SLIME_EVAL + "--rollout-top-k -1 --eval-top-k 1", {"rollout.top_k": 0, "eval.temperature": 0}),
    (SLIME_EVAL + "--eval-temperature 0.7 --eval-top-k 1", {"eval.temperature": 0}),
    (VERL_EVAL + "actor_rollout_ref.rollout.val_kwargs.top_k=1", {"eval.temperature": 0}),
    (VERL_EVAL + "actor_rollout_ref.rollout.top_k=20", {"rollout.top_k": 20, "eval.top_k": 0}),
    (VERL_EVAL + "actor_rollout_ref.rollout.val_kwargs.top_k=5", {"rollout.top_k": 0, "eval.top_k": 5}),
    (ONE_STEP_OFF, {"train.overlap": True, "placement": "decoupled", "train.devices": 6, "rollout.devices": 2, "cluster.devices_per_node": 8}),  # noqa: E501
    (FULLY_ASYNC + "async_training.staleness_threshold=3", {"train.overlap": 3, "rollout.prompts_per_step": 384, "train.samples_per_update": 320, "train.steps": 10}),  # noqa: E501
    (FULLY_ASYNC + "async_training.staleness_threshold=0 rollout.test_freq=2", {"train.overlap": False, "placement": "decoupled", "eval.every": 2}),  # noqa: E501
]
UNSUPPORTED = [
    (FULLY_ASYNC + "async_training.staleness_threshold=0.5", "staleness_threshold=0.5: train.overlap counts whole"),
    (VERL + "async_training.staleness_threshold=2", "staleness_threshold=2"),
    (SMALL + "--advantage-estimator ppo", "--advantage-estimator ppo: vime has grpo, gspo, cispo"),
    (SMALL + "--hidden-dropout 0.1", "--hidden-dropout 0.1"),
    (SMALL + "--new-idea 3", "--new-idea 3: vime has no such setting"),
    (SMALL + "--lr 1e-6 $MORE", "$MORE> after --lr"),
    (SMALL + "--balance-data $MORE", "$MORE> after --balance-data"),
    (SMALL + "--num-layers 2 --multi-latent-attention", "not of a family"),
    ("source settings.sh\n" + SMALL, "settings.sh is not here"),
    ("source models/glm9.sh\n" + SMALL + "${MODEL_ARGS[@]}", "models/glm9.sh"),
    (SMALL + "\n" + SMALL + "--lr 2", "another training run"),
    (VERL + "algorithm.adv_estimator=gae", "no critic"),
    (VERL.replace("algorithm.adv_estimator=grpo", ""), "verl's default has a critic"),
    (VERL + "algorithm.use_kl_in_reward=True", "KL penalty in the reward"),
    (VERL + "model_engine=automodel", "model_engine=automodel: vime trains with FSDP or Megatron"),
    (VERL + "custom_reward_function.path=/a.py +custom_reward_function.reward_kwargs.a=1", "no further arguments"),
    (VERL + "reward.reward_model.enable=True", "vime has no reward model"),
    (VERL + "trainer.v1.trainer_mode=colocate_async", "only on devices of its own"),
    (SMALL + "--rollout-stop-token-ids 1 2", "rollout.stop takes texts"),
    (VERL + f"{OVERRIDE}.num_hidden_layers=2", "model.config_overrides has no such key"),
    (SMALL + """--vllm-hf-overrides '{"sliding_window": 5}'""", "model.config_overrides takes a map of"),
    (VERL + "--config-name=ours", "--config-name=ours"),
]
# fmt: on


@pytest.mark.parametrize(("script", "expected"), SETTINGS, ids=lambda case: " ".join(case) * isinstance(case, dict))
def test_a_setting_keeps_its_meaning(vime_import, script, expected):
    imported = vime_import(script)
    job = imported.job()
    assert {key: value_of(job, key) for key in expected} == expected
    assert imported.unsupported == ""


@pytest.mark.parametrize(("script", "expected"), UNSUPPORTED, ids=[expected for _, expected in UNSUPPORTED])
def test_what_cannot_be_honoured_heads_the_spec_and_fails(vime_import, script, expected):
    imported = vime_import(script)
    assert imported.exit_code == 1
    assert expected in imported.unsupported


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (SHAPE, "model: {path: /models/Qwen3-4B}"),
        (SHAPE + "--hf-checkpoint /m/Qwen3-4B-sft", "architecture: qwen3-4b}"),
        (SHAPE + "--num-layers 4", "num_hidden_layers: 4\n"),
        (
            "${MODEL_ARGS[@]} --hf-checkpoint /m/ours",
            "architecture: qwen2.5-7b  # by the name of models/qwen2.5-7B.sh",
        ),
    ],
)
def test_model_flags_become_a_preset_or_a_shape(vime_import, flags, expected):
    imported = vime_import("source /gone/scripts/models/qwen2.5-7B.sh\n" + SMALL + flags)
    assert expected in imported.spec
    assert imported.job().model.shape


def test_verls_template_text_leaves_a_placeholder_for_its_file(vime_import):
    imported = vime_import(VERL + "actor_rollout_ref.model.custom_chat_template='{{ messages }}'")
    assert re.search("chat_template: .<FILL IN: the path of a file", imported.spec)
    assert imported.unsupported == ""


def test_a_value_of_the_run_is_a_placeholder_that_lint_refuses(vime_import, tmp_path, capsys):
    script = '[ -n "${ROOT:-}" ] || exit 1\n' + SMALL + "--prompt-data $ROOT/a.jsonl --num-rollout $(steps)"
    spec = tmp_path / "job.yaml"
    assert vime_import(script, "-o", str(spec)).exit_code == 0
    assert 'path: "<FILL IN: $ROOT>/a.jsonl"' in spec.read_text()
    assert main(["lint", str(spec)]) == 1
    printed = capsys.readouterr().out
    assert re.findall(r"error\[(\S+)\]: (\S+)", printed) == [
        ("placeholder", "data.path"),
        ("placeholder", "train.steps"),
    ]
    assert "replace <FILL IN: ...> with the value that $ROOT has on the nodes" in printed
    given = vime_import(script + ' "$@"', "--env", "ROOT=/r", "--arg=--num-rollout", "--arg=9").job()
    assert (given.data.path, given.train.steps) == ("/r/a.jsonl", 9)


def test_a_credential_becomes_a_name_and_is_never_printed(vime_import):
    script = f"""export HF_TOKEN=hunter2a WANDB_KEY=hunter2b JUDGE=https://me:hunter2c@example.invalid/
    MY_SECRET=hunter2d; export ALIAS="x-$MY_SECRET" HEADERS='{{"api_key": "hunter2e"}}' PIN_PASSWORD=hunt
    {SMALL} --use-wandb --wandb-key hunter2f --judge-token hunter2g --vllm-api-key=hunter2h --note $GIVEN_TOKEN \\
      --rm-type remote_rm --rm-url "http://example.invalid/?token=hunter2i" --other $(login hunter2j)"""
    for runtime in ("bundled", "upstream"):
        imported = vime_import(script, "--runtime", runtime, "--env", "GIVEN_TOKEN=hunter2k")
        assert "hunt" not in imported.spec + imported.report
        secrets = imported.spec.partition("\nsecrets:")[2]
        assert {"HF_TOKEN", "WANDB_API_KEY", "JUDGE", "ALIAS", "HEADERS"} <= set(re.findall(r"\w+", secrets))


@pytest.mark.parametrize("runtime", ["bundled", "upstream"])
def test_a_credential_in_any_value_is_left_out_with_the_way_through_secrets(vime_import, runtime):
    script = f"""export NOTE=sk-hunter0a1b2c3d4e5f6a7b CACHE=redis://:hunter2@cache.invalid NO_IMPLICIT_TOKEN=1
    {SMALL} --rm-type remote_rm --rm-url "http://example.invalid/?key=hunter1a2b3c4d5e6f7a" \\
      --vllm-kv-transfer-config '{{"extra": {{"api_keys": ["hunter"]}}}}' --wandb-group hf_hunter2a3b4c5d6e7f8a"""
    imported = vime_import(script, "--runtime", runtime)
    assert "hunter" not in imported.spec + imported.report
    assert "secrets: [NOTE, CACHE]" in imported.spec and "NO_IMPLICIT_TOKEN: " in imported.spec
    assert "list SCORER_TOKEN under `secrets`" in imported.report and "replace <FILL IN" not in imported.report


def test_upstream_is_passed_the_flags_that_vime_has_no_key_for(vime_import):
    imported = vime_import(SMALL + "--use-tis --tis-clip 2 --balance-data --sglang-dp-size 2", "--runtime", "upstream")
    assert imported.exit_code == 0, imported.report
    assert imported.job().upstream.args == ("--use-tis", "--tis-clip", "2")


@pytest.mark.parametrize(
    "page",
    [
        "# It's a guide\n\n```yaml\nSTEPS: (\n```\n\n```bash\nSTEPS=7\n```\n\nThen:\n\n```sh\n{}\n```\n\nThat's all.",
        "Here's how (roughly)\n\nSave this file on the head node\n\nSTEPS=7\n\n{}\n\nThat's all.",
        "It's\n#!/bin/bash\nSTEPS=7\n{}\nThat's all.",
    ],
)
def test_a_script_is_found_inside_a_page(vime_import, page):
    assert vime_import(page.format(SMALL + "--num-rollout $STEPS"), name="guide.md").job().train.steps == 7


def test_assumptions_and_lost_flags_are_said(vime_import):
    spec = vime_import(SMALL + "--lr ${LR:-2e-6} \\\n  # --clip-grad 2\n  --weight-decay 0").spec
    assert "defaults hold: LR." in spec
    assert "--weight-decay at run-job.sh:9 is cut off" in spec
    assert "hardware: a2  # assumed" in spec and "lr: 2e-6" in spec


def test_a_script_s_text_stays_text(vime_import):
    imported = vime_import(
        "export NOTE=$'a: \"b\"\\n#\\e[0m' OFF=off\n" + SMALL + "--input-key 010 --odd $'\\nname: x'"
    )
    job = imported.job()
    assert (job.env, job.data.prompt_key) == ({"NOTE": 'a: "b"\n#\x1b[0m', "OFF": "off"}, "010")
    assert job.name == "job" and "\x1b" not in imported.spec + imported.report


def test_a_result_that_lint_refuses_fails(vime_import):
    imported = vime_import(SMALL + "--tensor-model-parallel-size 3")
    assert imported.exit_code == 1 and "error[trainer-devices]" in imported.report


def test_mistakes_are_refused_with_their_cause(vime_import, tmp_path):
    (tmp_path / "mine.yaml").write_text("mine")
    refusals = {
        "exists": vime_import(SMALL, "-o", str(tmp_path / "mine.yaml")),
        "cannot write": vime_import(SMALL, "-o", str(tmp_path / "no/such.yaml")),
        "found no command that starts train.py": vime_import("echo python train.py"),
        "run-job.sh:2: this cannot be read as bash": vime_import('a=1\necho "\n' + SMALL.replace('"', "")),
        "is not text": vime_import("\0"),
        "drop --runtime": vime_import(VERL, "--runtime", "upstream"),
    }
    for cause, imported in refusals.items():
        assert (imported.exit_code, imported.spec) == (1, "") and cause in imported.report
    assert (tmp_path / "mine.yaml").read_text() == "mine"


def test_an_absurd_number_of_devices_is_left_to_lint(vime_import):
    imported = vime_import(f"{BARE} --actor-num-gpus-per-node {10**20}")
    assert imported.exit_code == 1
    assert f"devices_per_node: {10**20}" in imported.spec


def test_odd_values_give_a_spec_that_lint_can_explain(tmp_path):
    scripts = [script for script, _ in SETTINGS] + [SMALL.replace("--colocate", "--rollout-num-gpus 8") + SHAPE]
    values = [
        "0",
        "-1",
        "''",
        "x",
        "1.5",
        "$U",
        "true",
        "null",
        "'[1,'",
        "'{\"a\": null}'",
        "9" * 30,
        "1 2",
        "/",
    ]
    for seed in range(120):
        generator = random.Random(seed)

        def odd(match, generator=generator):
            return generator.choice(values) if generator.random() < 0.25 else match[0]

        script = re.sub(r"(?<=[a-z][= ])[\d/][\w./-]*", odd, scripts[seed % len(scripts)])
        (tmp_path / "job.sh").write_text(script)
        (tmp_path / "job.yaml").write_text(import_script(tmp_path / "job.sh").as_yaml())
        rules = {found.rule for found in lint([str(tmp_path / "job.yaml")]).findings}
        assert not rules & {"yaml-syntax", "unknown-key", "duplicate-key"}, script
