"""The real scripts that import takes whole, against their frameworks' own settings: `make test-imports`.

The scripts are only read. Of the clones' code, only verl's functions for advantages and losses run.
"""

import ast
import os
from pathlib import Path

import pytest

from tests.oracle import imported
from tools.count_imports import scripts_in
from vime.importers.script import import_script

SLIME, VERL, RECIPES = (Path(os.environ[name]).resolve() for name in ("SLIME", "VERL", "VERL_RECIPE"))
SLIMES = [script for script in scripts_in(SLIME) if not script.cause()]
VERLS = [script for clone in (VERL, RECIPES) for script in scripts_in(clone) if not script.cause()]
GRADIENTS = [
    VERL / "examples/grpo_trainer/run_qwen3_4b_fsdp.sh",
    RECIPES / "dapo/run_dapo_qwen2.5_32b_npu.sh",
    VERL / "tests/special_npu/nightly_ci_ascend/run_gspo_qwen3_8b_fsdp2_npu.sh",
]
# Megatron's defaults for the flags that slime leaves to it.
MEGATRONS = {"weight-decay": 0.01, "adam-beta1": 0.9, "adam-beta2": 0.999, "adam-eps": 1e-8, "lr-warmup-iters": 0}
MEGATRONS |= {"lr-decay-style": "linear", "attention-dropout": 0.1, "hidden-dropout": 0.1, "moe-aux-loss-coeff": 0}
SLIME_KEYS = {
    **{f"train.optimizer.{name.replace('-', '_')}": name for name in ("lr", "weight-decay", "clip-grad")},
    **{f"rollout.{name.replace('-', '_')}": f"rollout-{name}" for name in ("temperature", "top-p")},
    "train.optimizer.eps": "adam-eps",
    "train.optimizer.schedule": "lr-decay-style",
    "train.optimizer.warmup_steps": "lr-warmup-iters",
    "train.steps": "num-rollout",
    "rollout.prompts_per_step": "rollout-batch-size",
    "rollout.samples_per_prompt": "n-samples-per-prompt",
    "rollout.max_response_tokens": "rollout-max-response-len",
    "rollout.devices_per_engine": "rollout-num-gpus-per-engine",
    "data.prompt_key": "input-key",
    "data.shuffle": "rollout-shuffle",
    "data.chat_template": "apply-chat-template",
    "algorithm.clip_low": "eps-clip",
    "algorithm.entropy_coef": "entropy-coef",
}


def name_of(script):
    return "/".join(script.path.parts[-2:])


@pytest.fixture(scope="module")
def composed(tmp_path_factory):
    questions = [imported.hydra_question(imported.launch_of(each.path, each.env), RECIPES) for each in VERLS]
    configs = imported.ask_verl("verl_config_side.py", questions, tmp_path_factory.mktemp("verl"), VERL)
    return {script.path: config for script, config in zip(VERLS, configs, strict=True)}


@pytest.mark.parametrize("script", VERLS, ids=name_of)
def test_verls_settings(composed, script, tmp_path):
    expected = imported.expected_settings(composed[script.path], imported.launch_of(script.path, script.env).entry)
    assert imported.differences(imported.imported_job(script.path, tmp_path, script.env), expected) == {}


@pytest.mark.parametrize("path", GRADIENTS, ids=["grpo", "dapo", "gspo"])
def test_verls_gradient(composed, path, tmp_path):
    error = imported.compare_gradients(path, composed[path], tmp_path, clone=VERL)
    print(f"{path.name}: the largest relative error is {error:.1e}")
    assert error < 1e-4


def slimes_defaults():
    """Reads the defaults from the source of slime's parser, which cannot be imported without its whole stack."""
    defaults = dict(MEGATRONS)
    for call in ast.walk(ast.parse((SLIME / "slime/utils/arguments.py").read_text())):
        flags = (
            [each.value for each in getattr(call, "args", ()) if isinstance(each, ast.Constant)]
            if isinstance(call, ast.Call)
            else []
        )
        if flags and str(flags[0]).startswith("--"):
            given = {each.arg: ast.unparse(each.value) for each in call.keywords}
            defaults[flags[0][2:]] = literal(given.get("default", str("action" not in given and None)))
    return defaults


def literal(text):
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


@pytest.mark.parametrize("script", SLIMES, ids=name_of)
def test_slimes_settings(script, tmp_path):
    launch, args = imported.launch_of(script.path, script.env), slimes_defaults()
    for word, following in zip(launch.arguments, [*launch.arguments[1:], "--"], strict=True):
        if word.startswith("--"):
            args[word[2:]] = following.startswith("--") or literal(following)
    off = "moe-aux-loss-coeff normalize-advantages use-rollout-logprobs use-opsm"
    assert [name for name in f"{off} use-unbiased-kl partial-rollout eps-clip-c".split() if args[name]] == []
    is_noted = "dropout of 0.1" in str(import_script(script.path).notes)  # docs/import.md has this approximation
    assert is_noted == bool(args["attention-dropout"] or args["hidden-dropout"])
    if args["rollout-stop-token-ids"]:  # vime stops at a model's own end tokens, and these are GLM's
        assert "GLM-4" in args["hf-checkpoint"]
        assert "--rollout-stop-token-ids 151329 151336 151338 --" in " ".join(launch.arguments)
    samples = args["rollout-batch-size"] * args["n-samples-per-prompt"]
    expected = {key: args[flag] for key, flag in SLIME_KEYS.items()} | {
        "train.samples_per_update": args["global-batch-size"] or samples // args["num-steps-per-rollout"],
        "train.optimizer.betas": (args["adam-beta1"], args["adam-beta2"]),
        "train.overlap": launch.entry.endswith("async.py"),
        "rollout.top_k": max(args["rollout-top-k"], 0),
        "algorithm.policy_loss": args["advantage-estimator"].replace("grpo", "ppo"),
        "algorithm.advantage": "centered" if args["disable-grpo-std-normalization"] else "normalized",
        "algorithm.clip_high": args["eps-clip-high"] or args["eps-clip"],
        "algorithm.dual_clip": False,
        "algorithm.loss_average": "token" if args["calculate-per-token-loss"] else "sample",
        "algorithm.kl_loss_coef": args["kl-loss-coef"] * args["use-kl-loss"],
    }
    expected |= {"algorithm.kl_type": args["kl-loss-type"]} if expected["algorithm.kl_loss_coef"] else {}
    tis = {"algorithm.correction.low": args["tis-clip-low"], "algorithm.correction.high": args["tis-clip"]}
    expected |= tis if args["use-tis"] else {"algorithm.correction": False}
    # The reward is a placeholder where a script's generate function gives it.
    job = imported.imported_job(script.path, tmp_path, script.env, ["reward=math"])
    assert imported.differences(job, expected) == {}
    assert bool(job.algorithm.dynamic_sampling) == bool(args["dynamic-sampling-filter-path"])
