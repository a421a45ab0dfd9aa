"""`vime import` on the advantages, losses, corrections, filters and length penalties of verl and slime."""

import random
import re
from pathlib import Path

import pytest
import torch
import yaml

from tests.support.launch_scripts import FULLY_ASYNC, ONE_STEP_OFF, SMALL, VERL, value_of
from vime.importers.script import import_script
from vime.spec.lint import lint
from vime.spec.loading.loader import load

SPECS = Path(__file__).parents[2] / "specs"
ACTOR, WEIGHTS, FILTER = "actor_rollout_ref.actor", "algorithm.rollout_correction", "algorithm.filter_groups"
BUFFER = "reward.reward_kwargs.overlong_buffer_cfg"

# VERL has four updates a step, a KL term, and DAPO's data, whose rewards are -1 and 1 in verl. GSM8K's are 0 and 1.
GSM8K = VERL.replace("dapo-math-17k", "gsm8k/train") + f"{ACTOR}.use_kl_loss=False "
LOSS = f"{GSM8K} {ACTOR}.policy_loss.loss_mode"
RECIPE = VERL.replace("verl.trainer.main_ppo", "recipe.dapo.main_dapo") + f"{ACTOR}.use_kl_loss=False "
FILTERED = f"{FILTER}.enable=True {FILTER}.metric=acc "
PENALISED = f"{BUFFER}.enable=True {BUFFER}.len=256 {BUFFER}.penalty_factor=1.0 reward.reward_kwargs.max_resp_len=1024 "
MANAGER = "reward.reward_manager.name=dapo "
CENTERED = "algorithm.norm_adv_by_std_in_grpo=False "
CONSTANT = f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm "
VERL_0_6 = GSM8K + "algorithm.rollout_is=True algorithm.rollout_is_threshold=4 "
SLIME = SMALL + "--num-steps-per-rollout 2 "
SLIME_ASYNC = SLIME.replace("train.py", "train_async.py").replace("--colocate", "--rollout-num-gpus 8")
SLIME_FILTER = (
    "--dynamic-sampling-filter-path slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std"
)

VANILLA = {"clip_high": 0.2, "dual_clip": 3, "loss_average": "token"}  # verl's defaults
HALF = {"buffer_tokens": 256, "penalty": 0.5}

# The whole `algorithm` section as it is written, so that a key too many fails too.
# fmt: off
SECTIONS = {
    "verl's defaults": (GSM8K, VANILLA),
    "dual clip": (GSM8K + f"{ACTOR}.clip_ratio_c=1.5", VANILLA | {"dual_clip": 1.5}),
    "one update": (GSM8K + f"{ACTOR}.ppo_mini_batch_size=256 {ACTOR}.clip_ratio_c=10", {"clip_high": 0.2, "loss_average": "token"}),  # noqa: E501
    "one clip_ratio": (GSM8K + f"{ACTOR}.clip_ratio=0.1", VANILLA),
    "a null clip": (GSM8K + f"{ACTOR}.clip_ratio=0.1 {ACTOR}.clip_ratio_low=null", VANILLA | {"clip_low": 0.1}),
    "a low clip alone": (GSM8K + f"{ACTOR}.clip_ratio_low=0.1 {ACTOR}.clip_ratio_high=0.28", VANILLA | {"clip_low": 0.1, "clip_high": 0.28}),  # noqa: E501
    "gspo": (f"{LOSS}=gspo {ACTOR}.clip_ratio_low=3e-4 {ACTOR}.clip_ratio_high=4e-4 {ACTOR}.clip_ratio_c=10 {ACTOR}.loss_agg_mode=seq-mean-token-mean", {"name": "gspo"}),  # noqa: E501
    "gspo's defaults": (f"{LOSS}=gspo", {"name": "gspo", "clip_low": 0.2, "clip_high": 0.2, "loss_average": "token"}),
    "cispo": (f"{LOSS}=cispo {ACTOR}.clip_ratio_low=10", {"name": "cispo", "clip_high": 0.2}),
    "sapo": (f"{LOSS}=sapo {ACTOR}.clip_ratio_high=0.3 {ACTOR}.clip_ratio_c=10 {ACTOR}.loss_agg_mode=token-mean", {"name": "sapo"}),  # noqa: E501
    "sapo's taus": (f"{LOSS}=sapo {ACTOR}.tau_neg=2 +{ACTOR}.policy_loss.tau_pos=3", {"name": "sapo", "sapo": {"tau_neg": 2}}),  # noqa: E501
    "taus without sapo": (GSM8K + f"{ACTOR}.tau_neg=2", VANILLA),
    "rloo": (GSM8K + "algorithm.adv_estimator=rloo " + CENTERED, VANILLA | {"name": "rloo"}),
    "centered": (GSM8K + CENTERED, VANILLA | {"advantage": "centered"}),
    "dr_grpo": (GSM8K + CENTERED + CONSTANT + f"{ACTOR}.loss_scale_factor=1024", {"name": "dr_grpo", "clip_high": 0.2, "dual_clip": 3}),  # noqa: E501
    "token weights": (GSM8K + f"{WEIGHTS}.rollout_is=token", VANILLA | {"correction": True}),
    "sequence weights": (GSM8K + f"{WEIGHTS}.rollout_is=sequence {WEIGHTS}.rollout_is_threshold=3", VANILLA | {"correction": {"level": "sequence", "high": 3}}),  # noqa: E501
    "icepop": (GSM8K + f"{WEIGHTS}.rollout_is=token {WEIGHTS}.rollout_is_threshold=0.5_5.0", VANILLA | {"correction": {"mode": "mask", "low": 0.5, "high": 5}}),  # noqa: E501
    "a threshold alone": (GSM8K + f"{WEIGHTS}.rollout_is=null {WEIGHTS}.rollout_is_threshold=3", VANILLA),
    "no engine probabilities": (GSM8K + f"{WEIGHTS}.rollout_is=token actor_rollout_ref.rollout.calculate_log_probs=False", VANILLA),  # noqa: E501
    "0.6's truncation": (VERL_0_6 + "algorithm.rollout_is_threshold_lower=0.5", VANILLA | {"correction": {"high": 4}}),
    "0.6's mask": (VERL_0_6 + "algorithm.rollout_is_mode=mask", VANILLA | {"correction": {"mode": "mask", "low": 0.25, "high": 4}}),  # noqa: E501
    "0.6's metrics alone": (VERL_0_6 + "algorithm.rollout_is=False", VANILLA),
    "tis cap": (GSM8K + f"{ACTOR}.tis_imp_ratio_cap=5", VANILLA | {"correction": {"high": 5}}),
    "tis cap off": (GSM8K + f"{ACTOR}.tis_imp_ratio_cap=-1", VANILLA),
    "async bypass": (ONE_STEP_OFF + f"{WEIGHTS}.rollout_is=sequence", VANILLA | {"kl_loss_coef": 0.001}),
    "async uncorrected": (ONE_STEP_OFF + f"{WEIGHTS}.bypass_mode=False", VANILLA | {"kl_loss_coef": 0.001, "correction": False}),  # noqa: E501
    "async corrected": (FULLY_ASYNC + f"async_training.staleness_threshold=2 {WEIGHTS}.bypass_mode=False {WEIGHTS}.rollout_is=sequence", VANILLA | {"kl_loss_coef": 0.001, "correction": {"level": "sequence"}}),  # noqa: E501
    "async filter": (ONE_STEP_OFF + FILTERED, VANILLA | {"kl_loss_coef": 0.001}),
    "dapo": (RECIPE + FILTERED + PENALISED + f"{FILTER}.max_num_gen_batches=10 {ACTOR}.clip_ratio_high=0.28", {"name": "dapo", "dual_clip": 3, "overlong": HALF}),  # noqa: E501
    "larger rounds": (RECIPE + FILTERED + f"{FILTER}.max_num_gen_batches=3 data.gen_batch_size=384", VANILLA | {"dynamic_sampling": {"max_rounds": 5}}),  # noqa: E501
    "ten rounds": (RECIPE + FILTERED + f"{FILTER}.max_num_gen_batches=10", VANILLA | {"dynamic_sampling": True}),
    "endless rounds": (RECIPE + FILTERED, VANILLA | {"dynamic_sampling": {"max_rounds": 100}}),
    "main_ppo's filter": (GSM8K + f"{FILTER}.enable=True {FILTER}.max_num_gen_batches=3 data.gen_batch_size=1", VANILLA | {"dynamic_sampling": {"max_rounds": 100}}),  # noqa: E501
    "the older main_ppo": (GSM8K + FILTERED + "trainer.use_v1=False", VANILLA),
    "rewards of 0 and 1": (GSM8K + MANAGER + PENALISED, VANILLA | {"overlong": HALF | {"penalty": 1}}),
    "a half halved": (RECIPE + PENALISED + f"{BUFFER}.penalty_factor=0.5", VANILLA | {"overlong": HALF | {"penalty": 0.25}}),  # noqa: E501
    "legacy names": (RECIPE + PENALISED.replace("reward.", "reward_model."), VANILLA | {"overlong": HALF}),
    "oldest names": (RECIPE + PENALISED.replace(BUFFER, "reward_model.overlong_buffer"), VANILLA | {"overlong": HALF}),
    "the naive manager": (GSM8K + PENALISED, VANILLA),
    "no penalty": (RECIPE + PENALISED + f"{BUFFER}.penalty_factor=0", VANILLA),
    "a buffer past the limit": (RECIPE + PENALISED + "reward.reward_kwargs.max_resp_len=2048", VANILLA),
    "slime's gspo": (SLIME + "--advantage-estimator gspo --eps-clip 3e-4 --eps-clip-high 4e-4 --eps-clip-c 3", {"name": "gspo", "dual_clip": 3}),  # noqa: E501
    "upstream's dual clip": (SLIME + "--vllm-enforce-eager --eps-clip-c 3 --use-tis", {"correction": True}),
    "slime's cispo": (SLIME + "--advantage-estimator cispo --eps-clip 1 --eps-clip-high 4 --eps-clip-c 3", {"name": "cispo", "loss_average": "sample"}),  # noqa: E501
    "slime's centered": (SLIME + "--disable-grpo-std-normalization", {"advantage": "centered"}),
    "slime's tis": (SLIME + "--use-tis", {"correction": True}),
    "slime's tis clips": (SLIME + "--use-tis --tis-clip 3 --tis-clip-low 0.5", {"correction": {"low": 0.5, "high": 3}}),
    "slime's clips alone": (SLIME + "--tis-clip 3 --over-sampling-batch-size 32", None),
    "slime's icepop": (SLIME + "--use-tis --custom-tis-function-path slime.backends.megatron_utils.loss.icepop_function", {"correction": {"mode": "mask"}}),  # noqa: E501
    "slime's async": (SLIME_ASYNC, {"correction": False}),
    "slime's async tis": (SLIME_ASYNC + "--use-tis", None),
    "slime's filter": (SLIME + f"{SLIME_FILTER} --over-sampling-batch-size 64", {"dynamic_sampling": {"max_rounds": 100}}),  # noqa: E501
    "an own filter": ("export PYTHONPATH=/hooks\n" + SLIME + "--dynamic-sampling-filter-path my.keep", {"dynamic_sampling": {"max_rounds": 100, "function": "my.keep"}}),  # noqa: E501
}
UNSUPPORTED = [
    (GSM8K + "algorithm.adv_estimator=remax", "adv_estimator=remax: vime has grpo"),
    (f"{LOSS}=kl_cov", "loss_mode=kl_cov: vime has vanilla, gspo"),
    (GSM8K + f"{ACTOR}.loss_agg_mode=seq-mean-token-sum", "seq-mean-token-sum: vime has token-mean"),
    (GSM8K + CONSTANT + f"{ACTOR}.loss_scale_factor=100", "loss_scale_factor=100: vime's constant"),
    (GSM8K + f"{WEIGHTS}.bypass_mode=True", "bypass_mode=True"),
    (ONE_STEP_OFF + f"{WEIGHTS}.loss_type=reinforce", "vime has no REINFORCE"),
    (GSM8K + f"{WEIGHTS}.rollout_rs=seq_mean_k1", "rollout_rs=seq_mean_k1"),
    (GSM8K + f"{WEIGHTS}.rollout_token_veto_threshold=1e-4", "rollout_token_veto_threshold=1e-4"),
    (GSM8K + f"{WEIGHTS}.rollout_is=token {WEIGHTS}.rollout_is_batch_normalize=True", "batch_normalize=True"),
    (VERL_0_6 + "algorithm.rollout_is_level=geometric", "rollout_is_level=geometric"),
    (VERL_0_6 + "algorithm.rollout_is_veto_threshold=0.01", "rollout_is_veto_threshold=0.01"),
    (RECIPE + FILTERED + PENALISED + f"{FILTER}.metric=seq_reward", "seq_reward: it includes the length penalty"),
    (GSM8K + MANAGER + PENALISED + f"{FILTER}.enable=True", "metric=reward: it includes the length penalty"),
    (RECIPE + FILTERED + f"{FILTER}.metric=format", "metric=format: vime filters by the reward"),
    (RECIPE + f"{FILTER}.enable=$ON", "neither true nor false"),
    (GSM8K + "data.gen_batch_size=512", "gen_batch_size=512"),
    (GSM8K + "reward.reward_manager.name=prime", "reward_manager.name=prime"),
    (SLIME + "--advantage-estimator reinforce_plus_plus", "reinforce_plus_plus: vime has grpo"),
    (SLIME + "--normalize-advantages", "--normalize-advantages"),
    (SLIME + "--disable-rewards-normalization", "--disable-rewards-normalization"),
    (SLIME + "--use-rollout-logprobs", "--use-rollout-logprobs"),
    (SLIME + "--use-tis --custom-tis-function-path my.weights", "my.weights"),
    (SLIME + "--over-sampling-batch-size 64", "the groups that finish first"),
    (SLIME + f"{SLIME_FILTER}_with_fallback", "vime never fills a step"),
]
NOTED = [
    (ONE_STEP_OFF, "bypass_mode, the default of this loop"),
    (ONE_STEP_OFF + FILTERED, "ignores algorithm.filter_groups"),
    (GSM8K + FILTERED, "only since verl 0.9"),
    (GSM8K + FILTERED, "Filtered rows count towards train.epochs"),
    (GSM8K + PENALISED, "needs the reward manager dapo"),
    (GSM8K + CONSTANT, "the length that responses are padded to"),
    (f"{LOSS}=gspo", "GSPO always averaged over samples"),
    (f"{LOSS}=sapo {ACTOR}.use_kl_loss=True", "KL and entropy terms by token-mean"),
    (f"{LOSS}=sapo +{ACTOR}.policy_loss.tau_pos=3", "so tau_pos is 1 here too"),
    (VERL_0_6, "below 1e-4"),
    (GSM8K + "actor_rollout_ref.rollout.val_kwargs.temperature=0.6", "set eval.temperature to 0.6"),
    (SLIME + SLIME_FILTER, "the groups that finish first"),
]
# fmt: on


def written(imported):
    # YAML 1.1 reads 1e-4 as text.
    return yaml.safe_load(re.sub(r"(?<=[ \[]\d)(e-\d)", r".0\1", imported.spec))


@pytest.mark.parametrize(("script", "expected"), SECTIONS.values(), ids=SECTIONS)
def test_an_algorithm_is_written_with_its_hidden_defaults_and_nothing_unread(vime_import, script, expected):
    imported = vime_import(script)
    assert written(imported).get("algorithm") == expected
    assert (imported.unsupported, imported.exit_code) == ("", 0), imported.report


@pytest.mark.parametrize(("script", "expected"), UNSUPPORTED, ids=[expected for _, expected in UNSUPPORTED])
def test_what_has_no_exact_form_heads_the_spec_and_fails(vime_import, script, expected):
    imported = vime_import(script)
    assert imported.exit_code == 1
    assert expected in imported.unsupported.replace(" # ", " ")


@pytest.mark.parametrize(("script", "expected"), NOTED, ids=[expected for _, expected in NOTED])
def test_an_approximation_is_noted(vime_import, script, expected):
    assert expected in vime_import(script).notes


def test_the_recipe_without_a_filter_trains_on_all_that_it_generates(vime_import):
    assert vime_import(RECIPE + "data.gen_batch_size=512").job().rollout.prompts_per_step == 512


def test_an_own_filter_is_looked_for_on_the_scripts_python_path(vime_import):
    assert vime_import(SECTIONS["an own filter"][0]).job().python_path == ("/hooks",)


def test_a_script_of_the_recipe_gives_the_reference_jobs_algorithm(vime_import):
    script = f"""{RECIPE} {FILTERED} {PENALISED} data.max_response_length=20480 {BUFFER}.len=4096 \\
      reward.reward_kwargs.max_resp_len=20480 data.gen_batch_size=768 {FILTER}.max_num_gen_batches=10 \\
      {ACTOR}.clip_ratio_high=0.28 {ACTOR}.clip_ratio_c=10.0"""
    assert vime_import(script).job().algorithm == load(SPECS / "qwen2.5-32b-dapo.yaml").job.algorithm


@pytest.mark.parametrize("end", [900, 1024, 1100])
def test_every_length_gets_the_scripts_penalty(vime_import, end):
    job = vime_import(GSM8K + MANAGER + PENALISED + f"reward.reward_kwargs.max_resp_len={end}").job()
    lengths, overlong = torch.arange(1025), job.algorithm.overlong
    ours = overlong.penalty * ((lengths - (1024 - overlong.buffer_tokens)) / overlong.buffer_tokens).clamp(0, 1)
    torch.testing.assert_close(ours, ((lengths - (end - 256)) / 256).clamp(min=0))


def weights_after_training(rewards, advantage, kl, entropy, clip_grad, eps):
    """Trains a policy over four answers with AdamW. Its gradients are on both sides of the limit, and near eps."""
    logits = torch.tensor([0.3, -0.2, 0.1, 0.5], dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.AdamW([logits], lr=0.1, eps=eps)
    advantages = rewards - rewards.mean()
    advantages *= {"normalized": 1 / rewards.std(), "centered": 1, "leave_one_out": 4 / 3}[advantage]
    for size in (1e-8, 0.4, 5):
        log_probs = logits.log_softmax(0)
        loss = -advantages * log_probs + kl * log_probs**2 + entropy * log_probs.exp() * log_probs
        optimizer.zero_grad()
        (size * loss.sum()).backward()
        logits.grad *= min(1, clip_grad / logits.grad.norm())
        optimizer.step()
    return logits.detach()


@pytest.mark.parametrize("estimator", ["", CENTERED, "algorithm.adv_estimator=rloo"], ids=["grpo", "centered", "rloo"])
def test_rewards_of_0_and_1_give_the_updates_of_the_scripts_signed_ones(vime_import, estimator):
    terms = f"{ACTOR}.kl_loss_coef=0.1 {ACTOR}.entropy_coeff=0.2 "
    job = vime_import(VERL + MANAGER + PENALISED + terms + estimator).job()
    algorithm, optimizer = job.algorithm, job.train.optimizer
    is_right, excess = torch.tensor([[1, 0, 0, 1], [0, 0.5, 1, 0.25]], dtype=torch.float64)
    theirs = weights_after_training(2 * is_right - 1 - excess, algorithm.advantage, 0.1, 0.2, 1, 1e-8)
    settings = (algorithm.kl_loss_coef, algorithm.entropy_coef, optimizer.clip_grad, optimizer.eps)
    ours = weights_after_training(is_right - algorithm.overlong.penalty * excess, algorithm.advantage, *settings)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("key", "clip_grad"), [("score", 0.5), ("acc", 1)])
def test_slimes_dapo_reward_is_signed_only_by_its_score(vime_import, key, clip_grad):
    job = vime_import(SLIME + f"--rm-type dapo --reward-key {key} --disable-grpo-std-normalization").job()
    assert value_of(job, "train.optimizer.clip_grad") == clip_grad


def test_upstream_is_passed_the_flags_and_keeps_its_own_rewards(vime_import):
    flags = "--eps-clip-c 3 --disable-grpo-std-normalization --rollout-top-k 5"
    imported = vime_import(SLIME + f"--rm-type dapo --reward-key score {flags}", "--runtime", "upstream")
    job = imported.job()
    assert (job.upstream.args, job.train.optimizer.clip_grad) == (tuple(flags.split()), 1)


def test_odd_values_give_a_spec_that_lint_can_explain(tmp_path):
    values = ["0", "-1", "''", "x", "1.5", "$U", "true", "null", "'[1,'", "9" * 400, "_", "1_", "1e999"]
    for seed, (script, _) in enumerate(list(SECTIONS.values()) * 2):
        generator = random.Random(seed)

        def odd(match, generator=generator):
            return generator.choice(values) if generator.random() < 0.2 else match[0]

        script = re.sub(r"(?<=[a-z][= ])\d[\w.-]*|(?<==)[A-Za-z][\w-]*", odd, script)
        (tmp_path / "job.sh").write_text(script)
        (tmp_path / "job.yaml").write_text(import_script(tmp_path / "job.sh").as_yaml())
        rules = {found.rule for found in lint([str(tmp_path / "job.yaml")]).findings}
        assert not rules & {"yaml-syntax", "unknown-key", "duplicate-key"}, script


@pytest.mark.parametrize(("flags", "factor"), [("", 1), (PENALISED, 2)])
def test_a_mixed_file_is_scored_by_its_data_source_at_verls_scale(vime_import, flags, factor):
    reward = vime_import(RECIPE + flags + "data.train_files=/d/gsm8k_math_mix/train.parquet").job().reward
    assert (reward.by, reward.cases["openai/gsm8k"], reward.otherwise) == ("data_source", "gsm8k", None)
    dapo = reward.cases["math_dapo"]
    assert dapo == "dapo" if factor == 1 else (dapo.sum, dapo.weights) == ({"dapo": "dapo"}, {"dapo": 2})
