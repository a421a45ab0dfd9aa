"""A credential in a spec is an error that is never printed, and what only looks like one is left alone.

Every value here is made up.
"""

import json

import pytest

from tests.support.lint import CPU, DENSE, findings_for
from tests.support.specs import make_job, with_keys, write_spec
from vime.cli.main import main
from vime.spec.loading.published import HIDDEN, published_settings
from vime.spec.reference.starters import STARTERS

RANDOM = "madeup0a1b2c3d4e5f6a7b8c9d"
HOOK = {"rollout.generate": "my.agent"}
URL = "http://scorer.example/score"
COMMANDS = [
    *(["lint", "--format", form] for form in ("text", "json", "github", "sarif")),
    *(["show", "--format", form] for form in ("yaml", "json")),
    ["plan"],
    ["compile"],
]


def arguments(**values):
    return HOOK | {"rollout.generate_args": values}


# fmt: off
EXPOSED = [
    (arguments(api_key=f"sk-{RANDOM}"), "rollout.generate_args.api_key"),
    (arguments(password="madeup"), "rollout.generate_args.password"),
    (arguments(judgeApiKey="madeup"), "rollout.generate_args.judgeApiKey"),
    (arguments(judge_token="madeup-pw-1"), "rollout.generate_args.judge_token"),
    (arguments(serper_key=RANDOM), "rollout.generate_args.serper_key"),
    (arguments(note=f"call it with sk-proj-{RANDOM}"), "rollout.generate_args.note"),
    (arguments(judges=[{"Authorization": "Bearer madeup-1"}]), "rollout.generate_args.judges.0.Authorization"),
    (arguments(headers=["X-Api-Key: madeup-1"]), "rollout.generate_args.headers.0"),
    (arguments(api_keys=["madeup"]), "rollout.generate_args.api_keys.0"),
    (arguments(api_keys={"judge": RANDOM}), "rollout.generate_args.api_keys.judge"),
    (arguments(variables=[{"name": "DB_PASSWORD", "value": "madeup"}]), "rollout.generate_args.variables.0.value"),
    (arguments(client='{"model": "a", "api_key": "madeup"}'), "rollout.generate_args.client"),
    (arguments(store=f"https://a.example/b?sv=1&sig={RANDOM}"), "rollout.generate_args.store"),
    (arguments(repository=f"https://{RANDOM}@git.example/a"), "rollout.generate_args.repository"),
    (arguments(alerts=f"https://open.example/open-apis/bot/v2/hook/{RANDOM}"), "rollout.generate_args.alerts"),
    (arguments(pem="-----BEGIN RSA PRIVATE KEY-----\nmadeup\n"), "rollout.generate_args.pem"),
    (arguments(api_key_backup=RANDOM), "rollout.generate_args.api_key_backup"),
    (arguments(api_key2="madeup"), "rollout.generate_args.api_key2"),
    (arguments(reward_token=RANDOM), "rollout.generate_args.reward_token"),
    (arguments(db_pass="madeup-1"), "rollout.generate_args.db_pass"),
    (arguments(header=f"Authorization: Token {RANDOM}"), "rollout.generate_args.header"),
    (arguments(dsn="host=db user=me password=madeup"), "rollout.generate_args.dsn"),
    ({"env.http_proxy": "http://me@corp.example:madeup@proxy.example"}, "env.http_proxy"),
    ({"env.OBS_AK": RANDOM}, "env.OBS_AK"),
    ({"container.args": ["-e", "http_proxy=me:madeup@proxy.example:80"]}, "container.args.1"),
    ({"rollout.engine_args.hf-token": "madeup"}, "rollout.engine_args.hf-token"),
    ({"rollout.engine_args.api_key": "madeup"}, "rollout.engine_args.api_key"),
    ({"train.backend_args.hub_token": "madeup"}, "train.backend_args.hub_token"),
    ({"model.config_overrides.use_auth_token": f"hf_{RANDOM}"}, "model.config_overrides.use_auth_token"),
    ({"data.chat_template.api_key": "madeup"}, "data.chat_template.api_key"),
    ({"data.prompt_suffix": f"Search with the key tvly-{RANDOM}."}, "data.prompt_suffix"),
    ({"data.path": "https://me:madeup@files.example/a.jsonl"}, "data.path"),
    ({"model.path": "https://me:madeup@hub.example/Qwen3-4B"}, "model.path"),
    ({"container.args": ["-e", "HF_TOKEN=madeup"]}, "container.args.1"),
    ({"container.args": ["--env=DB_PASSWORD=madeup"]}, "container.args.0"),
    ({"env.CACHE_URL": "redis://:madeup-pw-2@cache.example"}, "env.CACHE_URL"),
    ({"env.https_proxy": "me:madeup@proxy.example:8080"}, "env.https_proxy"),
    ({"env.PGPASSWORD": "madeup"}, "env.PGPASSWORD"),
    ({"env.VLLM_API_KEY": "madeup"}, "env.VLLM_API_KEY"),
    ({"runtime": "upstream", "upstream.args": ["--wandb-key", "madeup"]}, "upstream.args.1"),
    ({"cluster.slurm": {"nodes": 1, "options": {"export": "ALL,HF_TOKEN=madeup"}}}, "cluster.slurm.options.export"),
    ({"reward": {"url": "http://team:made@up-madeup@scorer.example/"}, "eval.data.a": "/a.jsonl"}, "reward.url"),
    ({"reward": {"url": f"{URL}?a=1&api_key=madeup"}}, "reward.url"),
    ({"eval.data.a": {"path": "/a.jsonl", "reward": {"url": f"{URL}?key={RANDOM}"}}}, "eval.data.a.reward.url"),
    ({"reward": {"url": URL, "token": f"hf_{RANDOM}"}}, "reward.token"),
    ({"secrets": [f"hf_{RANDOM}"]}, "secrets.0"),
]
# Each is an error of another rule, and must still not be printed.
MISPLACED = [
    {"reward": {"url": URL, "token": "madeup1"}},
    {"reward": {"url": URL, "token": "madeup-1.x"}},
    {"reward": {"function": "a.b", "token": "madeup1"}},
    {"reward": {"url": URL, "api_key": "madeup"}},
    {"reward": {"url": "ftp://me:madeup@scorer.example"}},
    {"eval.data.a": "https://me:madeup@files.example/a.csv"},
    {"secrets": ["madeup-1"]},
    {"secrets": {"HF_TOKEN": "madeup"}},
    {"tracking.wandb": {"api_key": "madeup"}},
    {"env.HF_TOKEN": "madeup", "name": None},
]
HARMLESS = [
    arguments(max_tokens=512, api_key="EMPTY", answer_key="solution", label_key="gsm8k_answer_v2"),
    arguments(eos_token="<|im_end|>", stop_token="END2END", pad_token_id=151643, think_token="</think>", token="yes"),
    arguments(api_key="sk-xxxxxxxxxxxxxxxxxxxxxxxx", openai_api_key="not-needed", password="", hf_token=True),
    arguments(api_key="JUDGE_API_KEY", api_key_env="JUDGE", secret_key="${KEY}", access_token="<your token>"),
    arguments(api_key="token-abc123", private_key="/keys/id_rsa", credentials="gcp2024.json", auth="basic"),
    arguments(secret="banana", secret_word="plum42x", keys=["question", "answer"], account_key="account_id"),
    arguments(revision="0123456789abcdef0123456789abcdef01234567", cache_key=RANDOM, run="sk-learn-baseline-2024-01"),
    arguments(url="http://a.example:8080?mail=me@b.example", git="ssh://git@a.example/b", db="pg://me:${PW}@db/a"),
    arguments(image="docker://vime:1@sha256:00", query=f"{URL}?key=math&max_tokens=5", special_tokens=["<a1b2c3>"]),
    arguments(fail_to_pass="tests/test_a.py::test_1", judge_pass="qwen3-32b", turn_token="<|im_start|>user1"),
    arguments(model="/models/hf_DeepSeekR1DistillQwen32B0528", signature="findMedianSortedArraysOfTwoLists"),
    arguments(api_key="from_env", password="/Users/me/password", auth="oauth2", image_pull_secret="harbor-reg01"),
    arguments(api_key_sha256=RANDOM, tool={"password": "str", "api_key": "Your key for the weather service"}),
    arguments(prompt="Call login(password=passwords[0]), then get(access_token=login_result_1)"),
    arguments(prompt="请不要泄露password：这是秘密"),
    {"container.args": ["-v", "/etc/passwd:/etc/passwd:ro", "-v", "hf_token:/run/hf_token:ro"]},
    {"container.mounts": ["/etc/passwd:/etc/passwd:ro", "/ops/api_key:/run/api_key:ro"]},
    {"data.prompt_suffix": "Bearer bonds pay 5%. Basic arithmetic only. End with password: swordfish"},
    {"env": {"HF_HUB_DISABLE_IMPLICIT_TOKEN": 1, "OPENAI_API_KEY": "EMPTY", "EOS_TOKEN": "</s>", "MAX_TOKEN": 1000000}},
    {"env": {"HF_TOKEN_PATH": "/run/token", "GOOGLE_APPLICATION_CREDENTIALS": "/run/gcp.json"}},
    {"container.args": ["-e", "HF_TOKEN", "--env-file", "/ops/secrets.env", "--security-opt", "seccomp=unconfined"]},
    {"reward": {"url": URL, "token": "SCORER2_TOKEN"}, "secrets": ["SCORER2_TOKEN", "HUGGINGFACEHUBAPITOKEN2"]},
]
# fmt: on


@pytest.fixture
def printed(tmp_path, monkeypatch, capsys):
    """All that the commands print about a spec, once each but `show` has refused it."""
    monkeypatch.chdir(tmp_path)

    def run(text, *flags):
        (tmp_path / "job.yaml").write_text(text)
        for name, *options in COMMANDS:
            assert main([name, "job.yaml", *options, *flags]) == 1 or name == "show"
        assert not (tmp_path / "generated").exists()
        return "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(("changes", "key"), EXPOSED, ids=[key for _, key in EXPOSED])
def test_a_credential_is_an_error_that_no_command_prints(changes, key, printed, tmp_path):
    assert [(f.severity, f.key) for f in findings_for(changes) if f.rule == "exposed-secret"] == [("error", key)]
    assert "madeup" not in printed(write_spec(tmp_path / "block.yaml", changes, DENSE).read_text())
    assert "madeup" not in printed(json.dumps(with_keys(DENSE, changes | {"checkpoint": False})))  # on one line


@pytest.mark.parametrize("changes", MISPLACED, ids=str)
def test_a_credential_in_a_faulty_key_is_not_printed(changes, printed, tmp_path):
    assert "madeup" not in printed(write_spec(tmp_path / "block.yaml", changes, DENSE).read_text())


@pytest.mark.parametrize("value", ["!madeup", "*madeup", "'madeup", "madeup: x", '"made\\x75p madeup"'])
def test_a_password_that_is_not_plain_yaml_is_not_printed(value, printed):
    assert "madeup" not in printed(f"{STARTERS['ascend']}env:\n  DB_PASSWORD: {value}\n")


def test_a_credential_in_a_flag_is_not_printed(printed):
    flags = ["runtime=upstream", "upstream.args=[--wandb-key, x]", "upstream.args.1=madeup"]
    assert "madeup" not in printed(STARTERS["ascend"], *(f"--set={flag}" for flag in flags))


@pytest.mark.parametrize("changes", HARMLESS, ids=str)
def test_what_only_looks_like_a_credential_has_no_finding(changes):
    assert findings_for(changes) == []


@pytest.mark.parametrize("value", ["plum", "$MY_TOKEN"])
def test_a_doubtful_variable_is_a_warning_that_can_be_ignored(value):
    assert [(f.severity, f.rule) for f in findings_for({"env.MY_TOKEN": value})] == [("warning", "exposed-secret")]
    assert findings_for({"env.MY_TOKEN": value, "lint.ignore": ["exposed-secret"]}) == []


MENDED = [
    ({"env.HF_TOKEN": "madeup"}, "list HF_TOKEN under", {"secrets": ["HF_TOKEN"]}),
    ({"container.args": ["--env=JUDGE_API_KEY=madeup"]}, "list JUDGE_API_KEY under", {"secrets": ["JUDGE_API_KEY"]}),
    ({"rollout.engine_args.hf_token": "madeup"}, "list HF_TOKEN under", {"secrets": ["HF_TOKEN"]}),
    (arguments(judge={"api-key": "madeup"}), 'os.environ["JUDGE_API_KEY"]', HOOK | {"secrets": ["JUDGE_API_KEY"]}),
    (
        {"reward": {"url": f"{URL}?api_key=madeup"}},
        "reward.token: SCORER_TOKEN",
        {"reward": {"url": URL, "token": "SCORER_TOKEN"}, "secrets": ["SCORER_TOKEN"]},
    ),
]


@pytest.mark.parametrize(("changes", "advice", "mended"), MENDED)
def test_the_hint_leads_to_a_job_whose_container_gets_the_secret(changes, advice, mended, tmp_path):
    (found,) = findings_for(changes)
    assert advice in found.hint
    assert main(["compile", str(write_spec(tmp_path / "job.yaml", mended, DENSE)), "-o", str(tmp_path)]) == 0
    (script,) = tmp_path.glob("*/shared/container.sh")
    assert f"for name in {mended['secrets'][0]} " in script.read_text()


def test_upstream_is_not_advised_a_token():
    (found,) = findings_for({"runtime": "upstream", "reward": {"url": f"{URL}?api_key=madeup"}})
    assert "reward.token" not in found.hint and "reward function" in found.hint


@pytest.mark.parametrize(
    ("changes", "key", "words"),
    [
        ({"reward": {"url": URL, "token": "T"}, "eval.data.a": "/a.jsonl"}, "reward.token", "does not list"),
        (
            {"eval.data.a": {"path": "/a.jsonl", "reward": {"url": URL, "token": "T"}}},
            "eval.data.a.reward.token",
            "list",
        ),
        ({"reward": {"function": "a.b", "token": "T"}, "secrets": ["T"]}, "reward.token", "no url"),
        ({"reward": {"url": URL, "token": "T"}, "secrets": ["T"], "runtime": "upstream"}, "reward.token", "train.py"),
    ],
)
def test_a_token_that_would_not_be_sent_is_an_error(changes, key, words):
    (found,) = findings_for(changes)
    assert (found.severity, found.rule, found.key) == ("error", "reward-token", key) and words in found.message


def test_published_settings_hold_no_free_form_text_or_long_number():
    free = {
        "note": "madeup",
        "pin": 73914682,
        "nested": {"a": ["madeup"]},
        "turns": 3,
        "strict": True,
        "path": "madeup",
    }
    places = ("rollout.generate_args", "rollout.engine_args", "train.backend_args", "model.config_overrides")
    changes = dict.fromkeys((*places, "data.chat_template"), free) | {
        "env.NOTE": "madeup",
        "container.args": ["madeup"],
        "upstream.args": ["--note", "madeup"],
        "reward": {"url": f"{URL}/madeup"},
        "eval.data.a": "https://me:madeup@files.example/a.jsonl",
    }
    job = make_job(changes, CPU)
    settings = published_settings(job)
    assert "madeup" not in str(settings) and "73914682" not in str(settings)
    assert settings["rollout"]["generate_args"] == dict.fromkeys(free, HIDDEN) | {"turns": 3, "strict": True}
    assert (settings["model"]["path"], settings["train"]["backend"]) == ("/models/tiny", "fsdp")
    assert settings["train"]["optimizer"] == job.train.optimizer.model_dump(mode="json")
    assert published_settings(job.model_dump(mode="json") | {"later_key": "madeup"}) == settings | {"later_key": HIDDEN}
