"""Lint, plan and compile for mixed data, combined rewards, the best checkpoint and a job that only evaluates."""

import pytest

from tests.support.lint import DENSE, report_for
from tests.support.specs import make_job, with_keys, write_spec
from vime.cli.main import main
from vime.compile.render import render
from vime.spec.loading.loader import load
from vime.spec.loading.published import published_settings

KEY = "hf_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0hJ3k"
MIXED = {
    "data.path": None,
    "data.sources": {
        "math": {"path": "/data/math/**/*.parquet", "weight": 3},
        "code": {"path": "/data/code", "weight": 1, "reward": {"function": "tests.score", "processes": 4}},
    },
    "reward": {"sum": {"right": {"by": "kind", "cases": {"a.b/c": "math"}}, "judge": {"url": "http://judge.example"}}},
    "reward.weights": {"judge": 0.5},
}
LONG_EVALUATION = {"eval.data.a": {"path": "/a.jsonl", "max_response_tokens": 50_000}}
EVALUATING = {"train.steps": 0, "eval.data.aime": "/data/aime.jsonl"}


def findings(changes):
    return [f"{found.rule} {found.key}" for found in report_for(changes, DENSE).findings]


@pytest.mark.parametrize(
    ("changes", "finding"),
    [
        ({"data.path": None}, "data-source data.path"),
        ({"data.sources.a": "/a.jsonl"}, "data-source data.sources"),
        (MIXED | {"data.sources.code.weight": 0}, "invalid-value data.sources.code.weight"),
        (MIXED | {"data.sources.code.path": "code"}, "relative-path data.sources.code.path"),
        (MIXED | {"data.sources.code.label": "a"}, "unknown-key data.sources.code.label"),
        (MIXED | {"data.sources.code.reward.by": "a"}, "reward-source data.sources.code.reward"),
        (MIXED | {"reward.sum.judge.processes": 2}, "reward-setting reward.sum.judge.processes"),
        (MIXED | {"reward.sum.judge.on_error": "skip"}, "invalid-value reward.sum.judge.on_error"),
        (MIXED | {"reward.sum.judge.token": "NAME"}, "reward-token reward.sum.judge.token"),
        (MIXED | {"reward.sum.judge.token": KEY}, "exposed-secret reward.sum.judge.token"),
        (MIXED | {"reward.sum.judge.url": f"http://a.example?key={KEY}"}, "exposed-secret reward.sum.judge.url"),
        (MIXED | {"reward.sum.right.otherwise": "deepscaler"}, "reward-needs-thinking reward.sum.right.otherwise"),
        (MIXED | {"reward.timeout": 3}, "reward-setting reward.timeout"),
        ({"reward": {"by": "kind"}}, "reward-setting reward.by"),
        ({"reward": {"function": "a.b", "processes": 0, "timeout": 3}}, "reward-setting reward.timeout"),
        ({"checkpoint.best": "reward/accuracy"}, "best-metric checkpoint.best"),
        ({"checkpoint.best": "loss"}, "best-metric checkpoint.best"),
        ({"checkpoint.best": "eval/a/pass@2", "eval.data.a": "/a.jsonl"}, "best-metric checkpoint.best"),
        (LONG_EVALUATION, "beyond-positions eval.data.a.max_response_tokens"),
        (EVALUATING | {"model.weights": "/other"}, "evaluation-only model.weights"),
        (EVALUATING | {"train.epochs": 1}, "job-length train.epochs"),
    ],
)
def test_a_mistake_gives_its_finding_and_no_other(changes, finding):
    assert findings(changes) == [finding]


@pytest.mark.parametrize(
    "changes",
    [
        MIXED | {"checkpoint.best": "source/code/reward"},
        EVALUATING | {"data.path": None},
        {"reward": {"sum": {"a": {"sum": {"b": "math"}}}}, "checkpoint.best": "reward/a/b"},
        {"reward": {"function": "a.b"}, "checkpoint.best": "reward/any"},
        {"data.path": ["/data/v1.2", "/data/a.tsv.gz"]},
        {"eval.data.a": {"path": "/a.jsonl", "samples_per_prompt": 6}, "checkpoint.best": "eval/a/pass@6"},
        EVALUATING | {"rollout.temperature": 0, "rollout.samples_per_prompt": 1, "checkpoint": False},
        EVALUATING | {"model.path": "/m/Qwen3-32B", "rollout": {"devices_per_engine": 4}, "train.parallel.tensor": 3},
    ],
)
def test_a_sound_job_has_no_finding(changes):
    assert findings(changes) == []


def test_set_changes_a_rewards_setting_and_replaces_its_scorer(tmp_path):
    def reward(*overrides):
        return load(write_spec(tmp_path / "job.yaml", MIXED, DENSE), overrides).job.reward.model_dump(exclude_none=True)

    assert reward("reward.weights.judge=2") == reward() | {"weights": {"judge": 2}}
    assert reward("reward.sum.more=exact")["sum"].keys() == {"right", "judge", "more"}
    assert reward("reward.function=a.b", "reward.timeout=3", "reward.function=c.d") == {"function": "c.d", "timeout": 3}


def test_a_container_mounts_the_folder_of_a_pattern():
    script = render(make_job(MIXED, DENSE))["shared/docker.sh"]
    assert "\nmount_matches '/data/math/**/*.parquet' /data/math\n" in script and " ro /data/code\n" in script


def test_published_settings_show_built_in_parts_and_hide_a_parts_url():
    parts = published_settings(make_job(MIXED, DENSE))["reward"]["sum"]
    assert (parts["right"]["cases"], parts["judge"]["url"]) == ({"a.b/c": "math"}, "<hidden>")


def test_plan_shows_each_source_with_its_share_and_reward(tmp_path, capsys):
    assert main(["plan", str(write_spec(tmp_path / "job.yaml", MIXED, DENSE))]) == 0
    printed = capsys.readouterr().out
    assert "75% of the prompts, 8 samples a prompt; right (by kind (a.b/c: math)) + 0.5 x judge (a URL)" in printed
    assert "data.sources.code: 25% of the prompts, 8 samples a prompt; tests.score in 4 processes" in printed


def test_a_job_that_only_evaluates_gives_every_device_to_the_engines(tmp_path, capsys):
    spec = with_keys(DENSE, EVALUATING | {"rollout": {"devices_per_engine": 2}})
    assert main(["plan", str(write_spec(tmp_path / "job.yaml", base=spec))]) == 0
    printed = capsys.readouterr().out
    assert "trainer  none, since train.steps is 0" in printed and "engines  4 x vllm on 2 devices" in printed
    files = render(make_job(base=spec))
    assert "An evaluation of" in files["README.md"]
    assert not any(spec["data"]["path"] in text for name, text in files.items() if name.endswith(".sh"))
