"""The rules on the algorithm, their fixes, and what `vime plan` and `vime show` say of it."""

import json
import re

import pytest
import yaml

from tests.support.lint import CPU, DENSE, findings_for, report_for
from tests.support.specs import with_keys, write_spec
from vime.cli.main import main
from vime.spec.job_file import JobFile
from vime.spec.loading.annotated import annotated_yaml
from vime.spec.rules import check

UPDATES = {"train.samples_per_update": 64}
ONE_SAMPLE = {"rollout.samples_per_prompt": 1}
UPSTREAM = {"runtime": "upstream"}
OURS = {"function": "my.part"}


def algorithm(**keys):
    return {"algorithm": keys}


# fmt: off
CLEAN = [
    *(algorithm(name=name) for name in ("grpo", "dapo", "dr_grpo", "rloo")),
    *(algorithm(name=name) | UPDATES for name in ("gspo", "cispo", "sapo")),
    algorithm(name="dapo", dual_clip=10) | UPDATES,
    algorithm(name="gspo", clip_low=0.003, clip_high=0.004, dual_clip=3) | UPDATES,
    algorithm(name="cispo", clip_high=0.2) | UPDATES,
    # A preset's own range is not something that the user has asked for.
    algorithm(name="gspo", policy_loss="sapo") | UPDATES,
    algorithm(name="cispo", policy_loss=OURS),
    algorithm(name="sapo", sapo={"tau_neg": 1.1}) | UPDATES,
    algorithm(name="gspo") | UPSTREAM | {"upstream.args": ["--use-rollout-logprobs"]},
    algorithm(overlong={"penalty": 0, "mask": True}),
    algorithm(overlong={"buffer_tokens": 2047}),
    algorithm(name="dapo") | {"rollout.max_response_tokens": 1},
    algorithm(correction={"low": 1}),
    algorithm(correction={"high": 1}),
    algorithm(correction={"level": "sequence", "mode": "mask", "high": 3}),
    {"train.overlap": 4},
    {"train.overlap": True} | UPSTREAM,
    algorithm(policy_loss=OURS, correction=False) | {"train.overlap": True},
    algorithm(advantage=OURS) | ONE_SAMPLE,
    algorithm(policy_loss=OURS) | ONE_SAMPLE,
    algorithm(advantage=OURS, dynamic_sampling=OURS) | ONE_SAMPLE,
    algorithm(name="dapo") | ONE_SAMPLE | {"rollout.generate": "multi_agent"},
    algorithm(dynamic_sampling=OURS) | {"rollout.generate_args": {"least": 0.5}},
    {"eval.data.a": {"path": "/a.jsonl", "reward": OURS}, "rollout.generate_args": {"least": 0.5}},
    {"rollout.top_k": 2, "eval": {"data": {"a": "/a.jsonl"}, "top_k": 1}},
    {"rollout.top_k": 1, "rollout.generate": "my.agent"},
]

FAULTY = [
    *((algorithm(name=name), "warning single-update algorithm.name") for name in ("gspo", "cispo", "sapo")),
    (algorithm(policy_loss="sapo") | {"train.overlap": 2}, "warning single-update algorithm.policy_loss"),
    (algorithm(name="dapo", dual_clip=10), "warning single-update algorithm.dual_clip"),
    (algorithm(name="gspo") | {"rollout.prompts_per_step": 7, "rollout.samples_per_prompt": 7}, "warning single-update algorithm.name"),
    (algorithm(name="gspo") | UPSTREAM | {"train.parallel": {}, "rollout.prompts_per_step": 1}, "warning single-update algorithm.name"),
    (algorithm(name="gspo") | {"train.samples_per_update": 200}, "error update-size train.samples_per_update"),
    (algorithm(policy_loss="gspo") | UPDATES, "warning clip-range algorithm.policy_loss"),
    (algorithm(name="gspo", clip_high=0.28) | UPDATES, "warning clip-range algorithm.clip_high"),
    (algorithm(name="gspo", policy_loss="ppo"), "warning clip-range algorithm.policy_loss"),
    (algorithm(name="gspo", policy_loss="cispo") | UPDATES, "warning clip-range algorithm.policy_loss"),
    (algorithm(clip_low=3e-4), "warning clip-range algorithm.clip_low"),
    (algorithm(name="sapo", clip_low=0.1), "error unused-algorithm-setting algorithm.clip_low"),
    (algorithm(policy_loss=OURS, clip_high=0.3), "error unused-algorithm-setting algorithm.clip_high"),
    (algorithm(policy_loss=OURS, clip_low=0.2), "error unused-algorithm-setting algorithm.clip_low"),
    (algorithm(name="cispo", dual_clip=10), "error unused-algorithm-setting algorithm.dual_clip"),
    (algorithm(name="sapo", dual_clip=3), "error unused-algorithm-setting algorithm.dual_clip"),
    (algorithm(policy_loss=OURS, dual_clip=3), "error unused-algorithm-setting algorithm.dual_clip"),
    (algorithm(sapo={"tau_pos": 2}), "error unused-algorithm-setting algorithm.sapo"),
    (algorithm(name="dapo", overlong={"penalty": 0}), "error unused-algorithm-setting algorithm.overlong.penalty"),
    (algorithm(overlong={"penalty": 0, "mask": True, "buffer_tokens": 99}), "warning unused-algorithm-setting algorithm.overlong.buffer_tokens"),
    (algorithm(dual_clip=1.28) | UPDATES, "warning tight-dual-clip algorithm.dual_clip"),
    (algorithm(dual_clip=3, clip_high=4) | UPDATES, "warning tight-dual-clip algorithm.dual_clip"),
    (algorithm(correction=False) | {"train.overlap": 3}, "warning uncorrected-overlap algorithm.correction"),
    (algorithm(correction={"low": 1, "high": 1}), "error correction-limits algorithm.correction.high"),
    (algorithm(correction={"mode": "mask", "low": 1, "high": 1}), "error correction-limits algorithm.correction.high"),
    (algorithm(correction={"mode": "mask", "low": 1, "high": 3}), "warning correction-limits algorithm.correction.low"),
    (algorithm(correction={"mode": "mask", "level": "sequence", "low": 0.999, "high": 1.001}), "warning correction-limits algorithm.correction.high"),
    (algorithm(name="dapo") | ONE_SAMPLE, "error no-learning-signal rollout.samples_per_prompt"),
    (algorithm(name="dapo", advantage=OURS) | ONE_SAMPLE, "error unfillable-step rollout.samples_per_prompt"),
    (algorithm(name="dapo", advantage=OURS) | {"rollout.top_k": 1}, "error unfillable-step rollout.top_k"),
    (algorithm(dynamic_sampling=OURS | {"max_rounds": 1}), "warning unfillable-step algorithm.dynamic_sampling.max_rounds"),
    (algorithm(overlong={"buffer_tokens": 2048}), "warning length-buffer algorithm.overlong.buffer_tokens"),
    (algorithm(overlong={"buffer_tokens": 2049}), "error length-buffer algorithm.overlong.buffer_tokens"),
    ({"rollout.top_k": 1}, "error no-learning-signal rollout.top_k"),
    ({"rollout.top_k": 1, "rollout.generate": "multi_agent"}, "error no-learning-signal rollout.top_k"),
    (algorithm(name="dapo", advantage=OURS) | {"rollout.generate_args": {"a": 1}}, "error unused-setting rollout.generate_args"),
]
# fmt: on


def summary(findings):
    return [f"{found.severity} {found.rule} {found.key}" for found in findings]


@pytest.mark.parametrize("changes", CLEAN, ids=str)
def test_an_algorithm_that_works_has_no_finding(changes):
    assert findings_for(changes) == []


@pytest.mark.parametrize(("changes", "expected"), FAULTY, ids=[expected for _, expected in FAULTY])
def test_a_mistake_gives_its_finding_and_no_other(changes, expected):
    assert summary(findings_for(changes)) == [expected]


def first_fix(found):
    """The changes of the hint's first alternative that names its values. None removes a key."""
    for option in re.split(r", or ", found.hint):
        if option.startswith("set ") and (values := re.findall(r"([a-z_.]+): ([\w.]+)", option)):
            return {key: yaml.safe_load(value) for key, value in values}
        if option.startswith("remove "):
            return dict.fromkeys(re.findall(r"(?:^remove|and) ([a-z_]+\.[a-z_.]+)", option) or [found.key])
    return None


def test_a_hints_first_fix_leaves_no_finding_of_the_algorithm():
    fixed = 0
    for changes, _ in FAULTY:
        spec = with_keys(DENSE, changes)
        (found,) = findings_for(base=spec)
        if fix := first_fix(found):
            # An error may have hidden that the loss needs more updates.
            left = [
                each for each in findings_for(fix, spec) if found.severity != "error" or each.rule != "single-update"
            ]
            assert left == [], (found.hint, fix)
            fixed += 1
    assert fixed >= len(FAULTY) - 2


@pytest.mark.parametrize("changes", [*CLEAN, *(changes for changes, _ in FAULTY)], ids=str)
def test_the_shown_spec_and_job_json_lint_as_the_spec_does(changes, tmp_path):
    report = report_for(changes)
    expected, (spec,) = [(found.severity, found.rule, found.message) for found in report.findings], report.specs
    shown = findings_for(base=yaml.safe_load(annotated_yaml(spec)))
    (path := tmp_path / "job.json").write_text(JobFile.of(spec.job).to_json())
    for findings in (shown, check(JobFile.read(path).job)):
        assert [(found.severity, found.rule, found.message) for found in findings] == expected


@pytest.mark.parametrize("key", ["advantage", "policy_loss", "dynamic_sampling"])
def test_a_bare_function_is_told_its_map(key):
    (found,) = findings_for({f"algorithm.{key}": "my.part"})
    assert (found.key, found.hint) == (f"algorithm.{key}", "for your own function, write {function: my.part}")
    assert findings_for({f"algorithm.{key}": OURS}) == []


@pytest.fixture
def plan(tmp_path, capsys):
    def run(changes, *words):
        assert main(["plan", str(write_spec(tmp_path / "job.yaml", changes, CPU)), *words]) == 0
        return capsys.readouterr().out

    return run


def test_the_plan_gives_the_loss_and_the_most_that_a_step_draws(plan):
    changes = algorithm(name="dapo", dual_clip=10, correction=True) | {"train": {"epochs": 2, "samples_per_update": 4}}
    assert {
        "Algorithm: dapo",
        "normalized advantages; ppo loss, averaged by token",
        "the ratio is clipped at 0.8 and 1.28, with a dual clip at 10",
        "an importance weight for each token, truncated to [0, 2]",
        "a length penalty that grows to 0.5, from 10 to 12 tokens",
        "4 prompts x 4 = 16 samples, in 4 updates of 4",
        "up to 40 prompts (160 samples) are drawn, to find groups whose rewards differ",
        "train.epochs counts the rows drawn, so the number of steps is not known beforehand",
    } < set(map(str.strip, plan(changes).splitlines()))
    planned = json.loads(plan(changes, "--format", "json"))
    assert (planned["batch"]["max_prompts_per_step"], planned["algorithm"]["clip_range"]) == (40, [0.8, 1.28])


def test_the_plan_leaves_out_what_the_algorithm_does_not_read(plan):
    text = plan({})
    assert "with one update a step it is always 1" in text
    assert not re.search("drawn|penalty|importance|gate", text)
    text = plan(
        algorithm(advantage=OURS, policy_loss={"function": "my.loss"}, dynamic_sampling={"function": "my.keep"})
    )
    assert "my.part's advantages; my.loss's loss" in text and "groups that my.keep keeps" in text
    assert not re.search("clipped|epochs", text)
    assert "temperatures are 1 and 1.05" in plan(algorithm(name="sapo"))
