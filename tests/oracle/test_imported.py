"""Imported scripts against the config that Hydra composes for verl 0.9.1, and against verl's gradient under it."""

import pytest

from tests.oracle import imported
from tests.support.launch_scripts import ONE_STEP_OFF, VERL

pytestmark = pytest.mark.slow

ACTOR, MODEL, BUFFER = "actor_rollout_ref.actor", "actor_rollout_ref.model", "reward.reward_kwargs.overlong_buffer_cfg"
SCRIPTS = {
    "grpo": VERL.replace("dapo-math-17k", "gsm8k/train") + f"{ACTOR}.entropy_coeff=0.01",
    "dapo": f"""{VERL} {ACTOR}.use_kl_loss=False {ACTOR}.clip_ratio_high=0.28 {ACTOR}.clip_ratio_c=1.5 \\
      algorithm.filter_groups.enable=True algorithm.filter_groups.metric=acc reward.reward_manager.name=dapo \\
      +{BUFFER}.enable=True +{BUFFER}.len=512 +{BUFFER}.penalty_factor=1 +reward.reward_kwargs.max_resp_len=1024""",
    "gspo": f"{VERL} {ACTOR}.policy_loss.loss_mode=gspo {ACTOR}.clip_ratio_low=3e-4 {ACTOR}.clip_ratio_high=4e-4",
    "k3+": f"{VERL} {ACTOR}.kl_loss_type=k3+ {ACTOR}.kl_loss_coef=0.1 algorithm.rollout_correction.rollout_is=token",
    "megatron": f"{VERL} model_engine=megatron {ACTOR}.optim.betas=[0.8,0.9] {ACTOR}.optim.lr_warmup_steps=3",
    "veomni": f"{VERL} model_engine=veomni {ACTOR}.optim.lr_warmup_steps=3 {ACTOR}.veomni.ulysses_parallel_size=2",
    "lora": f"{VERL} {MODEL}.lora_rank=8 +{MODEL}.override_config='{{rope_scaling:{{type:yarn,factor:4}}}}'",
    "one step off": ONE_STEP_OFF.replace("recipe.", "verl.experimental."),
}


@pytest.fixture(scope="module")
def composed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    paths = {name: folder / f"{number}.sh" for number, name in enumerate(SCRIPTS)}
    for name, path in paths.items():
        path.write_text(SCRIPTS[name])
    questions = [imported.hydra_question(imported.launch_of(path)) for path in paths.values()]
    configs = imported.ask_verl("verl_config_side.py", questions, folder)
    return {name: (paths[name], config) for name, config in zip(paths, configs, strict=True)}


@pytest.mark.parametrize("name", SCRIPTS)
def test_every_training_setting_is_that_of_the_composed_config(composed, name, tmp_path):
    script, config = composed[name]
    expected = imported.expected_settings(config, imported.launch_of(script).entry)
    assert imported.differences(imported.imported_job(script, tmp_path), expected) == {}


@pytest.mark.parametrize("name", ["grpo", "dapo", "gspo", "k3+"])
def test_the_gradient_is_verls(composed, name, tmp_path):
    assert imported.compare_gradients(*composed[name], tmp_path) < 1e-4
