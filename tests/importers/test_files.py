"""`vime import` on the files that a command names, and on what a script asks of its machine."""

import pytest

from tests.support.launch_scripts import SMALL, VERL

ACTOR = "actor_rollout_ref.actor"
RECIPE = VERL.replace("verl.trainer.main_ppo", "recipe.dapo.main_dapo")


def submitted(file):
    return VERL.replace("python3", f"ray job submit --runtime-env={file} -- python3")


@pytest.fixture
def put(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    return write


@pytest.mark.parametrize(
    ("before", "file"),
    [("", "ops/env.yaml"), ("", "$PWD/ops/env.yaml"), ("", "$(dirname $0)/../ops/env.yaml"), ("cd ops\n", "env.yaml")],
)
def test_the_runtime_environments_variables_are_imported(vime_import, put, before, file):
    put("ops/env.yaml", "pip: [six]\nenv_vars: {HCCL_BUFFSIZE: 010, VLLM_USE_V1: '1', HF_TOKEN: hunter2abc}")
    put("jobs/.keep", "")
    imported = vime_import(before + submitted(file), name="jobs/run.sh")
    assert (imported.unsupported, imported.job().env) == ("", {"HCCL_BUFFSIZE": "010"})
    assert "HF_TOKEN" in imported.job().secrets and "hunter" not in imported.spec + imported.report
    assert "env.yaml also has pip" in imported.notes


@pytest.mark.parametrize("text", [None, "a: [", "- a", "a: &a [*a]", "\0"])
def test_a_runtime_environment_that_cannot_be_read_is_unsupported(vime_import, put, text):
    if text:
        put("env.yaml", text)
    assert "--runtime-env: env.yaml is not" in vime_import(submitted("env.yaml")).unsupported


def test_verls_own_runtime_environment_need_not_be_here(vime_import):
    imported = vime_import(submitted("$PWD/verl/trainer/runtime_env.yaml"))
    assert imported.unsupported == "" and "runtime_env.yaml is not here" in imported.notes


@pytest.mark.parametrize("flags", ["--config-path=conf", '-cp "$PWD/conf"', "--config-dir conf"])
def test_config_files_come_after_their_defaults_and_before_the_overrides(vime_import, put, flags):
    put(
        "conf/base.yaml", "defaults: [ppo_megatron_trainer]\nactor_rollout_ref: {rollout: {n: 2, top_p: 0.5, top_k: 3}}"
    )
    put(
        "conf/ours.yaml",
        """
        hydra: {searchpath: [file://verl/trainer/config]}
        defaults: [base, _self_]
        data: {max_prompt_length: "${data.max_response_length}"}
        actor_rollout_ref:
          rollout: {top_p: 0.9, temperature: "${oc.env:HEAT,0.3}"}
          actor: {_target_: a.B, optim: {lr: "${oc.env:LR,2e-6}"}}""",
    )
    imported = vime_import(f"export HEAT=0.7\n{VERL} {flags} --config-name ours.yaml")
    job, rollout = imported.job(), imported.job().rollout
    assert (rollout.samples_per_prompt, rollout.top_p, rollout.top_k, rollout.temperature) == (5, 0.9, 3, 0.7)
    assert (job.train.backend, job.train.optimizer.lr, job.data.max_prompt_tokens) == ("megatron", 2e-6, 1024)
    assert imported.unsupported == ""


def test_a_config_may_put_itself_first_and_choose_the_trainer(vime_import, put):
    put("config/base.yaml", "actor_rollout_ref: {rollout: {top_k: 3}}")
    put(
        "config/a.yaml",
        "defaults: [_self_, base, {override model_engine: megatron}]\nactor_rollout_ref: {rollout: {top_k: 4}}",
    )
    job = vime_import(VERL + "--config-name a").job()
    assert (job.rollout.top_k, job.train.backend) == (3, "megatron")


def test_an_edited_config_of_a_recipe_is_read(vime_import, put):
    reward = "{reward_manager: {name: dapo}, reward_kwargs: {overlong_buffer_cfg: {enable: false, len: 0}}}"
    put(
        "config/dapo_trainer.yaml",
        f"defaults: [ppo_trainer]\nreward: {reward}\ndata: {{shuffle: false}}",
    )
    old_names = "reward_model.overlong_buffer"
    imported = vime_import(RECIPE + f"{old_names}.enable=True {old_names}.len=64 {old_names}.penalty_factor=1")
    assert (imported.job().data.shuffle, imported.job().algorithm.overlong.buffer_tokens) == (False, 64)
    assert imported.unsupported == ""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("algorithm: {use_kl_in_reward: true}", "use_kl_in_reward=true"),
        ("algorithm: {our_idea: 1}", "our_idea=1"),
        ("defaults: [gone]", "gone.yaml: this file is not here"),
        ("defaults: [ours]", "without end"),
        ("defaults: [{reward: mine}]", "reward=mine in ours.yaml"),
        ("a: [", "ours.yaml is not a YAML map"),
    ],
)
def test_what_a_config_file_cannot_give_is_unsupported(vime_import, put, text, expected):
    put("config/ours.yaml", text)
    assert expected in vime_import(VERL + "--config-name=ours").unsupported


def test_a_usual_name_in_another_folder_is_not_taken_for_verls(vime_import):
    assert "this file is not here" in vime_import(VERL + "--config-path=/gone/ours").unsupported


def test_slimes_evaluation_file_gives_each_set_its_settings(vime_import, put):
    put(
        "sets.yaml",
        """eval:
          defaults: {top_p: 0.7, max_response_len: 99}
          datasets:
          - {name: a, path: /a.jsonl, rm_type: deepscaler, n_samples_per_eval_prompt: 4, top_p: 0.5}
          - {name: b, path: /b.jsonl, min_new_tokens: 3}
          - {name: c, path: /c.jsonl, rm_type: gpqa}""",
    )
    imported = vime_import(SMALL + "--eval-interval 2 --eval-config sets.yaml")
    a, b = imported.job().eval.data.values()
    assert (a.reward, a.samples_per_prompt, a.top_p, b.top_p, b.max_response_tokens) == ("deepscaler", 4, 0.5, 0.7, 99)
    assert "min_new_tokens of the set b" in imported.unsupported and "scored by gpqa" in imported.unsupported
    assert "this file is not here" in vime_import(SMALL + "--eval-interval 2 --eval-config gone.yaml").unsupported


@pytest.mark.parametrize(
    "probe",
    [
        "python3 -c 'import torch_npu' 2>/dev/null",
        "command -v npu-smi >/dev/null",
        "npu-smi info &>/dev/null",
        "[ -e /dev/davinci0 ]",
        "[[ -d /usr/local/Ascend ]]",
        "[ $(python3 - <<E\nfrom verl.utils.device import get_device_name\nprint(get_device_name())\nE\n) = npu ]",
    ],
)
def test_a_probe_is_answered_by_the_hardware(vime_import, probe):
    script = f"if nvidia-smi -L; then N=3; elif {probe}; then N=7; else N=9; fi\n{SMALL} --num-rollout $N"
    assert "steps: 7\n" in vime_import(script, "--hardware", "a3").spec
    assert "steps: 9\n" in vime_import(script, "--hardware", "cpu").spec
    assumed = vime_import(script)
    assert "steps: 7\n" in assumed.spec and "probes for NPUs" in assumed.notes


@pytest.mark.parametrize(
    "assignment",
    ["N=$(wc -l < hosts)", "export N=$(nproc)", "N=$(($(nproc) / 2))", "if [ -f a ]; then N=1; else N=2; fi", "read N"],
)
def test_env_settles_a_variable_that_is_found_at_run_time(vime_import, assignment):
    script = f"{assignment}\nexport COPY=$N\n{SMALL} --num-rollout $((N * 2))"
    assert 'steps: "<FILL IN' in vime_import(script).spec
    job = vime_import(script, "--env", "N=4").job()
    assert (job.train.steps, set(job.env.values())) == (8, {"4"})


def test_env_does_not_replace_what_the_script_decides(vime_import):
    script = f"N=3 DATA=$HOME/d\nexport MORE=$MORE:$(id)\n{SMALL} --num-rollout $N --prompt-data $DATA"
    spec = vime_import(script, "--env", "N=4", "--env", "DATA=/e", "--env", "MORE=a").spec
    assert "steps: 3\n" in spec and "$HOME>/d" in spec and "a:<FILL IN: the output of id>" in spec
