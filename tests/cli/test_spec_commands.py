"""lint, show, plan, schema, init and explain."""

import json
import shlex
from pathlib import Path

import jsonschema
import pytest
import yaml

from tests.support.lint import DENSE, MOE
from tests.support.specs import with_keys, write_spec
from tests.support.work import counting_calls
from vime.cli.main import COMMANDS, main
from vime.runtime.rewards.scorers import SCORERS
from vime.spec.loading.loader import load
from vime.spec.reference.starters import STARTERS
from vime.spec.rules import PAGES

BROKEN = STARTERS["ascend"].replace("tensor: 4", "tensor: 3") + "env: {A: 中文, HF_TOKEN: hunter2}\n"


@pytest.fixture
def vime(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder, and gives its exit code and standard output."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        code = main(words)
        return code, capsys.readouterr().out

    return run


def save(text, name="job.yaml"):
    Path(name).write_text(text, encoding="utf-8")
    return name


@pytest.mark.parametrize("template", STARTERS)
def test_what_init_prints_lints_clean(vime, template):
    assert vime("lint", "--strict", save(vime("init", template)[1])) == (0, "1 spec checked, no findings\n")


def test_text_quotes_the_line_with_a_caret_and_hides_credentials(vime):
    code, text = vime("lint", save(BROKEN))
    assert code == 1
    assert text.splitlines()[:4] == [
        "error[trainer-devices]: tensor 3 x context 1 x pipeline 1 = 3 does not divide the trainer's 4 devices",
        "  --> job.yaml:24:22",
        "24 |   parallel: {tensor: 3}",
        "   |                      ^",
    ]
    assert "25 | env: {A: 中文, HF_TOKEN: *******}\n   |                          ^^^^^^^\n" in text
    assert "hunter2" not in text


@pytest.mark.parametrize("form", ["text", "json"])
@pytest.mark.parametrize("slip", ["secrets=[HF_TOKEN=hunter2]", "env=HF_TOKEN=hunter2", "reward.url=htp://u:hunter2@x"])
def test_a_message_that_repeats_a_wrong_value_hides_its_credential(vime, slip, form):
    code, text = vime("lint", save(STARTERS["ascend"]), "--set", slip, "--format", form)
    assert code == 1 and "invalid-value" in text
    assert "hunter2" not in text


def test_warnings_fail_only_when_strict(vime):
    words = ("lint", save(STARTERS["ascend"]), "--set", "checkpoint=false")
    assert [vime(*words)[0], vime(*words, "--strict")[0]] == [0, 1]
    assert vime(*words, "--strict", "--set", "lint.ignore=[no-checkpoint]")[0] == 0


def test_the_formats_for_programs_agree(vime):
    path = save(BROKEN, "a b,c.yaml")
    error, exposed = json.loads(vime("lint", path, "--format", "json")[1])
    assert list(error) == ["file", "line", "column", "severity", "rule", "key", "message", "hint"]
    assert (error["line"], error["key"], exposed["severity"]) == (24, "train.parallel.tensor", "error")

    (run,) = json.loads(vime("lint", path, "--format", "sarif")[1])["runs"]
    assert [(each["ruleId"], each["level"]) for each in run["results"]] == [
        ("trainer-devices", "error"),
        ("exposed-secret", "error"),
    ]
    assert run["results"][0]["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "a%20b%2Cc.yaml"},
        "region": {"startLine": 24, "startColumn": 22},
    }
    assert [rule["id"] for rule in run["tool"]["driver"]["rules"]] == list(PAGES)

    first, _ = vime("lint", path, "--format", "github")[1].splitlines()
    place = "file=a b%2Cc.yaml,line=24,col=22,title=trainer-devices"
    assert first == f"::error {place}::{error['message']}%0Ahint: {error['hint']}"


def test_each_further_spec_adds_little_work_to_lint(tmp_path, vime):
    paths = [str(write_spec(tmp_path / f"{n}.yaml", {"name": f"job-{n}"}, MOE)) for n in range(50)]
    vime("lint", paths[0])  # builds the models
    with counting_calls() as work:
        code = vime("lint", *paths)[0]
    assert (code, work.calls / len(paths) < 10_000) == (0, True)


def test_show_says_where_each_value_came_from_and_loads_as_the_same_job(vime):
    save(STARTERS["multi-node"], "base.yaml")
    odd = "env: {A: 010, B: 'null', C: \"a\\nb: #\"}\n"
    odd += "rollout: {memory_fraction: 0.75, generate: my.agent, generate_args: {a: '1', b: 1e-7, c: [on, 'on', ~]}}"
    words = (save(f"extends: base.yaml\neval: {{data: {{a: /a.jsonl}}}}\n{odd}"), "--set", "seed=5")
    text = vime("show", *words)[1]
    lines = {" ".join(line.split()) for line in text.splitlines()}
    assert {"seed: 5 # --set", "steps: 200 # base.yaml:27", "top_p: 1.0 # default"} <= lines
    assert {"path: /a.jsonl # job.yaml:2", "head_dim: 128 # from model.path"} <= lines
    assert load(save(text, "shown.yaml")).job == load("job.yaml", ["seed=5"]).job
    assert yaml.safe_load(text) == json.loads(vime("show", *words, "--format", "json")[1])
    assert vime("lint", "--strict", "shown.yaml")[0] == 0


def test_plan_draws_the_devices_and_gives_the_arithmetic(vime):
    code, text = vime("plan", save(STARTERS["multi-node"]), "--set", "train.samples_per_update=64")
    assert code == 0
    assert "npu-01 192.0.2.1   T0  T1  T2  T3  T4  T5  T6  T7\n  npu-02 192.0.2.2   E0  E0  E0  E0  E1" in text
    assert "32 prompts x 8 = 256 samples, in 4 updates of 64" in text
    assert "train    [#############.................] 26.4 of 61.0" in text
    planned = json.loads(vime("plan", "job.yaml", "--format", "json", "--set", "placement=colocated")[1])
    assert planned["nodes"][1]["devices"][5] == {"id": 5, "trainer_rank": 13, "engine": 3}
    assert planned["trainer"]["fused_kernels"] is True
    assert [phase["phase"] for phase in planned["memory"]] == ["train", "generate", "sync", "host"]


@pytest.mark.parametrize("change", ["model.path=Qwen/Qwen3-32B", "train.parallel.tensor=3", "train.devices=9"])
def test_suggested_flags_mend_a_job_that_does_not_fit_or_divide(vime, change):
    words = (save(STARTERS["ascend"]), "--set", change)
    code, text = vime("plan", *words, "--suggest")
    flags = [shlex.split(line) for line in text.splitlines() if line.strip().startswith("--set")]
    assert code == 1 and flags
    assert all(vime("lint", "--strict", *words, *each)[0] == 0 for each in flags)


def test_the_schema_describes_every_key_and_agrees_with_the_loader(vime):
    schema = json.loads(vime("schema")[1])
    jsonschema.Draft202012Validator.check_schema(schema)
    for section in [schema, *schema["$defs"].values()]:
        assert all(key["description"] for key in section["properties"].values())
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    assert is_valid(yaml.safe_load(vime("show", save(STARTERS["multi-node"]))[1]))
    assert is_valid({"extends": "base.yaml", "train": {"steps": None}, "env": {"A": 1, "B": None}})
    for good in ({"container": True}, {"checkpoint.keep": "all"}, {"model.architecture": "qwen3-8b"}):
        assert is_valid(with_keys(DENSE, good))
    assert is_valid(
        with_keys(DENSE, {"save_rollouts": True, "reward": {"sum": {"a": {"url": "http://a", "on_error": 0}}}})
    )
    for bad in (
        {"rollout.temprature": 1},
        {"train.steps": -1},
        {"reward": {"sum": {"a": "mth"}}},
        {"reward": "mth"},
        {"cluster.nodes": [{}]},
    ):
        assert not is_valid(with_keys(DENSE, bad))


def test_explain_prints_every_page_and_corrects_a_typo(vime, capsys):
    for name, page in PAGES.items():
        assert page.summary in vime("explain", name)[1]
    assert len(vime("explain")[1].splitlines()) == len(PAGES)
    assert main(["explain", "idle-device"]) == 2
    assert "did you mean idle-devices?" in capsys.readouterr().err


@pytest.mark.parametrize("template", ["ascend", "multi-node"])
def test_init_offers_a_suffix_that_asks_for_the_rewards_format(vime, template):
    job = load(save(vime("init", template)[1].replace("# prompt_suffix", "prompt_suffix"))).job
    assert "\\boxed{}" in job.data.prompt_suffix
    assert SCORERS[job.reward].is_asked_for(job.data.prompt_suffix)


@pytest.mark.parametrize("chip", ["910B", "Ascend910C"])
def test_a_chips_name_is_answered_with_its_hardware(vime, chip):
    code, text = vime("lint", save(STARTERS["ascend"]), "--set", f"cluster.hardware={chip}")
    assert code == 1 and "a2 (910B" in text and "a3 (910C" in text


def test_without_a_command_all_are_listed(capsys):
    assert main([]) == 2
    said = capsys.readouterr().err
    assert all(f"    {name}" in said for name in COMMANDS)
