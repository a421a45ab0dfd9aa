"""Every built-in part of an algorithm against verl's own function for it. `make test-slow` installs verl."""

import json
import math
import subprocess
from dataclasses import asdict
from itertools import product
from pathlib import Path

import pytest

from tests.oracle.cases import BATCHES, CASES, NUM_SAMPLES, assert_equal, by_vime, job_of

pytestmark = pytest.mark.slow

VERL_PYTHON = Path(__file__).parents[2] / ".venv-verl/bin/python"
AVERAGES = {"sample": "seq-mean-token-mean", "token": "token-mean", "constant": "seq-mean-token-sum-norm"}
# How verl differs, and under which settings. test_formulas.py covers these too.
DIFFERENCES = {
    "its GSPO has no dual clip": lambda algorithm: algorithm.policy_loss == "gspo" and algorithm.dual_clip,
    "its SAPO always averages by sample": lambda algorithm: (
        algorithm.policy_loss == "sapo" and algorithm.loss_average != "sample"
    ),
    "its truncation has no floor": lambda algorithm: (
        algorithm.correction and algorithm.correction.mode == "truncate" and algorithm.correction.low
    ),
    "its k3 is low_var_kl": lambda algorithm: algorithm.kl_type == "k3",
}


def verl_settings(job):
    algorithm, limit = job.algorithm, job.rollout.max_response_tokens
    overlong, correction = algorithm.overlong, algorithm.correction
    return {
        "adv_estimator": "rloo" if algorithm.advantage == "leave_one_out" else "grpo",
        "by_std": algorithm.advantage == "normalized",
        "loss_mode": algorithm.policy_loss.replace("ppo", "vanilla"),
        "max_resp_len": limit,
        "overlong_buffer": overlong_buffer(overlong) if overlong else None,
        "correction": correction and {"rollout_is": correction.level, "rollout_is_threshold": threshold(correction)},
        "actor": {
            "rollout_n": job.rollout.samples_per_prompt,
            "clip_ratio_low": algorithm.clip_low,
            "clip_ratio_high": algorithm.clip_high,
            "clip_ratio_c": algorithm.dual_clip or math.exp(30),  # verl has no switch, and its ratios end at e^20
            "tau_pos": algorithm.sapo.tau_pos,
            "tau_neg": algorithm.sapo.tau_neg,
            "entropy_coeff": algorithm.entropy_coef,
            "kl_loss_coef": algorithm.kl_loss_coef,
            "kl_loss_type": algorithm.kl_type,
            "loss_agg_mode": AVERAGES[algorithm.loss_average],
            # As in verl's trainer, a response with no unmasked token still counts as a sample.
            "global_batch_info": {"global_batch_size": NUM_SAMPLES, "loss_scale_factor": limit},
        },
    }


def overlong_buffer(overlong):
    return {"enable": True, "len": overlong.buffer_tokens, "penalty_factor": overlong.penalty, "log": False}


def threshold(correction):
    """Two limits select masking. The lower must be above 0, and no weight is below e^-20."""
    return f"{correction.low or math.exp(-30)}_{correction.high}" if correction.mode == "mask" else correction.high


def question(job, batch):
    arrays = asdict(batch)
    if job.algorithm.overlong and job.algorithm.overlong.mask:  # verl has no such setting, so it is given the mask
        arrays["loss_mask"] &= ~batch.is_truncated[:, None]
    return {"batch": {name: values.tolist() for name, values in arrays.items()}, "settings": verl_settings(job)}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    assert VERL_PYTHON.exists(), "run `make .venv-verl/.installed`"
    keys, folder = list(product(CASES, BATCHES)), tmp_path_factory.mktemp("verl")
    asked, answered = folder / "questions.json", folder / "answers.json"
    asked.write_text(json.dumps([question(job_of(case), BATCHES[batch]) for case, batch in keys]))
    subprocess.run([VERL_PYTHON, "-I", Path(__file__).with_name("verl_side.py"), asked, answered], check=True)
    return dict(zip(keys, json.loads(answered.read_text()), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_value_and_gradient_equal_verls_except_for_the_known_differences(answers, case):
    def compare(name):
        assert_equal(by_vime(job_of(case), BATCHES[name])[0], answers[case, name], name)

    if any(applies(job_of(case).algorithm) for applies in DIFFERENCES.values()):
        with pytest.raises(AssertionError, match="Not equal to tolerance"):
            compare("far")
    else:
        for name in BATCHES:
            compare(name)
    if job_of(case).algorithm.kl_type == "k3":  # its estimates in this batch are below low_var_kl's limit
        compare("near")
