"""The checks of the model, the data and the hooks."""

import json
import os
import re
import sys

import pytest

from tests.support.models import SHAPE

# The trainer is on a, and the engines on b. Nothing runs on c.
THREE_NODES = {
    "cluster.nodes": [{"name": name, "address": f"127.0.0.{n}"} for n, name in enumerate("abc", 1)],
    "train.devices": 2,
    "rollout.devices": 2,
}
THINKING = {"reward": "deepscaler", "data.chat_template": {"opening": "<think>\n"}}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\n"


def write_rows(node, prompt, label=1, num_rows=8):
    node.data.write_text(f"{json.dumps({'prompt': prompt, 'label': label})}\n" * num_rows)


def replace_with_dead_link(path):
    path.unlink()
    path.symlink_to("../../blobs/0a")


def split_in_two_and_lose_one(path):
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    path.with_name("model.safetensors.index.json").write_text(json.dumps(index))
    path.rename(path.with_name("model-1.safetensors"))


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda path: None, ""),
        (lambda path: path.rename(path.with_name("pytorch_model.bin")), ""),
        (lambda path: path.unlink(), "error: .*holds no weights.*"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "error: .*model.safetensors: cut short.*"),
        (lambda path: path.write_bytes(b""), "error: .*damaged.*"),
        (lambda path: path.write_bytes(LFS_POINTER), "error: .*Git LFS pointer.*"),
        (replace_with_dead_link, "error: .*a link to a file that is not there.*"),
        (split_in_two_and_lose_one, "error: .*, model-2.safetensors: missing.*"),
        (lambda path: path.with_name("config.json").write_text("{"), "error: .*no config.json.*"),
    ],
)
def test_the_models_files(node, damage, expected):
    damage(node.model / "model.safetensors")
    assert re.fullmatch(expected, node.check("model"))


def test_a_node_needs_only_the_models_that_it_reads(node):
    changes = THREE_NODES | {"model": {"path": "/no/a", "weights": "/no/b", "reference": "/no/c"}}

    def missing(name, more=None):
        return re.findall(r"error: model\.(\w+) is /no", node.check("model", changes | (more or {}), name))

    assert [missing(name) for name in "abc"] == [["path", "weights"], ["path"], []]
    assert missing("a", {"algorithm.kl_loss_coef": 0.1}) == ["path", "weights", "reference"]
    assert missing("a", {"algorithm.kl_loss_coef": 0.1, "train.lora.rank": 4}) == ["path", "weights", "reference"]
    assert missing("b", {"train.devices": 4}) == ["path", "weights"]
    assert missing("b", {"train.devices": 4, "train.backend": "megatron"}) == ["path", "weights"]


def test_only_megatron_reads_a_megatron_checkpoint(node):
    weights = node.folder / "torch_dist"
    (weights / "release").mkdir(parents=True)
    (weights / "release/.metadata").touch()
    (weights / "latest_checkpointed_iteration.txt").write_text("release")
    assert node.check("model", {"model.weights": weights, "train.backend": "megatron"}) == ""
    assert "is a Megatron checkpoint" in node.check("model", {"model.weights": weights})


def test_a_hub_model_is_checked_once_the_cache_has_it(node, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(node.folder))
    changes = {"model.path": "us/tiny", "data.max_prompt_tokens": 2}
    assert node.check("model", changes) + node.check("shape", changes) == ""
    assert re.fullmatch("warning: us/tiny is not downloaded yet.*", node.check("data", changes))
    os.environ["HF_HUB_OFFLINE"] = "1"
    assert node.check("model", changes).startswith("error: us/tiny is not in the hub's cache")
    for name in ("refs", "snapshots"):
        (node.folder / "models--us--tiny" / name).mkdir(parents=True)
    (node.folder / "models--us--tiny/refs/main").write_text("0a")
    node.model.rename(node.folder / "models--us--tiny/snapshots/0a")
    assert node.check("model", changes) == ""
    assert "18 of the first 18 rows are longer" in node.check("data", changes)


def test_config_json_is_held_against_the_spec(node):
    stated = SHAPE | {"model_type": "qwen3"}
    assert node.check("shape") + node.check("shape", {"model.architecture": stated}) == ""
    said = node.check("shape", {"model.architecture": stated | {"num_hidden_layers": 3, "vocab_size": 99}})
    assert re.fullmatch("error: .*num_hidden_layers is 2, not 3, vocab_size is 64, not 99;.*", said)


def test_the_rules_that_lint_skipped_run_on_the_real_shape(node):
    def split(ways):
        parallel = {"train.backend": "megatron", "train.devices": ways, "train.parallel.tensor": ways}
        return node.check("shape", parallel | {"cluster.devices_per_node": ways + 1})

    assert split(2) == ""
    assert re.fullmatch(r"error: train.parallel.tensor: .*\[trainer-heads\]", split(3))
    assert re.match("error: .*512", node.check("shape", {"rollout.max_response_tokens": 600}))


@pytest.mark.parametrize(
    ("rows", "changes", "expected"),
    [
        (["1+1"], {}, ""),
        (["1+1"], {"data.prompt_key": "input"}, "error: .*row 1 has no 'input'.*data.prompt_key"),
        (["1+1", "two"], {}, "error: .*row 1 cannot be scored by last_number.*"),
        (["1+1", 1, 3], {}, "error: the data has 3 usable rows, and a step takes 4.*"),
        (["1+1", 1, 4], {"algorithm.name": "dapo", "train": {"epochs": 1}}, ""),
        (["1+1", 1, 3], {"algorithm.name": "dapo"}, "error: the data has 3 usable rows, and a step takes 4.*"),
        (["1+1", 1, 300], {"rollout.prompts_per_step": 280}, ""),
        (["1" * 70], {}, "error: data: 8 of the first 8 rows are longer.*"),
        (["1" * 70, 1, 300], {}, "warning: data: 256 of the first 256 rows are longer.*"),
        ([[{"role": "user", "content": "1"}]], {"data.chat_template": False}, "error: .*holds messages.*"),
        (["1+1"], {"reward": "math"}, r"warning: data: math looks for .*boxed.*prompt_suffix.*"),
        (["1+1"], {"reward": "math", "data.prompt_suffix": " in \\boxed{}"}, ""),
        (["1+1"], {"data.chat_template": {"enable_thinking": False}}, "warning: .*reads enable_thinking.*"),
        (["\\boxed"], THINKING | {"rollout.max_response_tokens": 8192}, ""),
        (["\\boxed"], THINKING | {"lint.ignore": ["short-thinking"]}, ""),
        (
            ["\\boxed"],
            THINKING | {"rollout.max_response_tokens": 128},
            r"warning: rollout.max_response_tokens: this model thinks .* after 128 tokens.*\[short-thinking\]",
        ),
        (
            ["\\boxed"],
            {"reward": "deepscaler", "data.chat_template": {"opening": "</think>\n"}},
            "error: .*0;.*",
        ),
        (
            ["1+1"],
            {"eval.data": {"x": "/no/x.jsonl", "y": "/no/y.jsonl"}},
            "error: .*x.jsonl.*\nerror: .*y.*",
        ),
    ],
)
def test_the_rows_the_template_and_the_reward(node, rows, changes, expected):
    write_rows(node, *rows)
    assert re.fullmatch(expected, node.check("data", changes))


def test_a_broken_tokenizer_does_not_hide_a_wrong_key(node):
    (node.model / "tokenizer.json").write_text("{")
    said = node.check("data", {"data.label_key": "answer"})
    assert re.fullmatch("error: .*holds no tokenizer.*\nerror: .*has no 'answer'.*", said)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def score(args, sample, **more): ...\nasync def generate(a, b, c, evaluation): ...", ""),
        ("def score(sample): ...\ndef generate(a, b): ...", r"error: .*sampling_params\)\nerror: .*sample\)"),
        ("def generate(*words): ...", "error: cannot import the reward function patient.score.*"),
        ("import absent", "error: .*No module named 'absent'\nerror: .*"),
    ],
)
def test_hooks(node, source, expected):
    (node.folder / "patient.py").write_text(source)
    changes = {"reward": {"function": "patient.score"}, "rollout.generate": "patient.generate"}
    try:
        assert re.fullmatch(expected, node.check("hooks", changes | {"python_path": [str(node.folder)]}))
    finally:
        sys.modules.pop("patient", None)


def test_only_the_head_needs_data_and_hooks(node):
    changes = THREE_NODES | {"data.path": "/no/rows.jsonl", "reward": {"function": "absent.score"}}
    for check in ("data", "hooks"):
        assert node.check(check, changes, "a").startswith("error")
        assert node.check(check, changes, "b") == ""


PARTS = {name: {"function": f"parts.{name}"} for name in ("advantage", "policy_loss", "dynamic_sampling")}


@pytest.mark.parametrize(
    ("source", "on_the_head", "on_a_trainer"),
    [
        ("def advantage(rewards): ...\ndef policy_loss(log_probs): ...\ndef dynamic_sampling(samples): ...", "", ""),
        (
            "def advantage(scores): ...\ndef policy_loss(log_probs): ...",
            "error: the advantage .*from: rewards, lengths\nerror: cannot import the group filter .*",
            "",
        ),
        (
            "advantage = dynamic_sampling = lambda rewards: ...\ndef policy_loss(ratio): ...",
            *["error: the policy loss parts.policy_loss .*'ratio'.*"] * 2,
        ),
    ],
)
def test_the_algorithms_functions_are_checked_where_they_are_imported(node, source, on_the_head, on_a_trainer):
    (node.folder / "parts.py").write_text(source)
    changes = THREE_NODES | {"train.devices": 4, "algorithm": PARTS, "python_path": [str(node.folder)]}
    try:
        for name, expected in {"a": on_the_head, "b": on_a_trainer, "c": ""}.items():
            assert re.fullmatch(expected, node.check("hooks", changes, name))
    finally:
        sys.modules.pop("parts", None)


def test_a_trainers_node_needs_python_path_only_for_a_policy_loss(node):
    changes = THREE_NODES | {"train.devices": 4, "algorithm": PARTS, "python_path": ["/no/parts"]}
    assert re.fullmatch("error: python_path has /no/parts, .*policy loss.*", node.check("hooks", changes, "b"))
    assert node.check("hooks", changes | {"algorithm.policy_loss": "ppo"}, "b") == ""


def test_a_relative_path_that_leads_nowhere_is_shown_with_the_working_folder(node, monkeypatch):
    monkeypatch.chdir(node.folder)
    changes = {"data.path": "a.jsonl", "model.path": "./b", "python_path": ["c"], "reward": {"function": "json.score"}}
    for check, path in {"data": "a.jsonl", "model": "./b", "hooks": "python_path has c"}.items():
        assert f"{path} (counted from the working folder, {node.folder})" in node.check(check, changes)


@pytest.mark.parametrize("function", ["json.score", "json.mine.score"])
def test_a_hook_that_is_sought_in_a_namesake_says_where_that_is(node, function):
    said = node.check("hooks", {"python_path": ["/no/hooks"], "reward": {"function": function}})
    assert re.fullmatch(
        r"error: python_path has /no/hooks, which this node lacks; .*found at /.*json/__init__.py.*", said
    )
