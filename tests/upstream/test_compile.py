"""A spec as train.py's command line, and back."""

import random
import re
import subprocess
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.lint import CPU, DENSE, MOE, findings_for, report_for
from tests.support.upstream import training_settings
from vime.cli.main import main
from vime.compile.folder import Folder
from vime.compile.render import render
from vime.compile.upstream import flag_groups
from vime.importers.script import import_script
from vime.spec.backends.upstream import derived_flags, flags_among, known_flags, optional_flags
from vime.spec.loading.loader import load
from vime.spec.loading.validation import all_keys

UPSTREAM = {"runtime": "upstream"}
ODD = '/data/it\'s $HOME "é" `x`;*'
INLINE = {"model_type": "qwen3_moe", "num_hidden_layers": 4, "hidden_size": 512, "intermediate_size": 1024}
INLINE |= {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 1000, "num_experts": 8}
INLINE |= {"num_experts_per_tok": 2, "moe_intermediate_size": 128, "mlp_only_layers": [0, 2]}
# For each key that upstream honours, values other than its default.
CHOICES = {
    "seed": [0, 7],
    "placement": ["colocated"],
    "cluster.hardware": ["a3"],
    "cluster.slurm": [{"nodes": 2}],
    "model": [
        *({"path": f"/m/{name}"} for name in ("Qwen3-0.6B", "Qwen2.5-3B-Instruct", "Llama-3.2-1B")),
        {"path": "/m/ours", "architecture": INLINE},
    ],
    "model.weights": ["/m/start_torch_dist"],
    "model.reference": ["/m/reference"],
    "data.path": [f"{ODD}.jsonl", "/data/a.parquet@[0:100]"],
    "model.root": ["/site/models"],
    "data.root": ["/site/data"],
    "data.prompt_key": ["input", "010", "-q"],
    "data.label_key": ["the answer"],
    "data.chat_template": [False, {"enable_thinking": False}],
    "data.shuffle": [False],
    "data.max_prompt_tokens": [300],
    "reward": ["dapo", "deepscaler", {"function": "hooks.score"}, {"url": "http://192.0.2.1:80/a?b=c"}],
    "rollout.devices_per_engine": [2],
    "rollout.prompts_per_step": [64],
    "rollout.samples_per_prompt": [4],
    "rollout.max_response_tokens": [777],
    "rollout.max_context_tokens": [4096],
    "rollout.temperature": [0.7],
    "rollout.top_p": [0.95],
    "rollout.top_k": [20],
    "rollout.stop": ["---", ["</answer>", "\n\nQ: $1"]],
    "rollout.memory_fraction": [0.75],
    "rollout.expert_parallel": [True],
    "rollout.eager": [False],
    "rollout.generate": ["multi_agent", "hooks.generate"],
    "rollout.engine_args": [
        {"max_num_seqs": 96, "enable_prefix_caching": False, "async_scheduling": True},
        {"cudagraph_capture_sizes": [1, 2], "compilation_config": {"mode": 0}},
    ],
    "train": [{"epochs": 3}],
    "train.devices": [4],
    "train.samples_per_update": [32],
    "train.max_tokens_per_device": [5000],
    "train.recompute": ["selective", "none"],
    "train.parallel": [
        *({"tensor": 2}, {"tensor": 2, "sequence": False}, {"context": 2}, {"expert": 2, "expert_tensor": 2}),
        {"pipeline": 4, "first_stage_layers": 1, "last_stage_layers": 1},
    ],
    "train.offload.optimizer": [True],
    "train.optimizer": [
        {"lr": 3e-5, "schedule": "cosine", "warmup_steps": 3, "weight_decay": 0, "clip_grad": 0},
        {"schedule": "linear", "betas": [0.8, 0.999], "eps": 1e-15},
    ],
    "train.overlap": [True],
    "algorithm.advantage": ["centered"],
    "algorithm.policy_loss": ["gspo"],
    "algorithm.correction": [True, {"low": 0.5, "high": 3}],
    "algorithm.clip_low": [0.1],
    "algorithm.clip_high": [0.2, 0.28],
    "algorithm.kl_loss_coef": [0.001],
    "algorithm.kl_type": ["k1", "k3"],
    "algorithm.entropy_coef": [0.01, -1e-5],
    "algorithm.loss_average": ["token"],
    "eval": [
        {"data": {"aime": "/e/a.jsonl", "b.2": f"{ODD}.parquet"}, "every": 3, "at_start": False},
        {"data": {"a": {"path": "/e/a.jsonl", "prompt_key": "q", "label_key": "l"}}, "temperature": 0},
        {"data": {"a": "/e/a.jsonl"}, "samples_per_prompt": 4, "top_p": 0.5, "max_response_tokens": 99},
        {"data": {"a": "/e/a.jsonl"}, "top_k": 5},
    ],
    "checkpoint": [False, {"every": 4}],
    "tracking": [
        {"tensorboard": {}},
        {"wandb": {"project": "p", "entity": "e", "group": "g", "mode": "offline"}},
    ],
    "upstream.args": [["--use-opsm", "--opsm-delta", "2.5"]],
    "env": [{"HCCL_BUFFSIZE": "300", "NOTE": ODD}],
}
SMALL = {"name": "job", "output_root": "/runs", "cluster": {"hardware": "a2"}, "reward": "math", **UPSTREAM}
SMALL |= {"model": {"path": "/m/Qwen3-1.7B"}, "data": {"path": "/d.jsonl"}, "train": {"steps": 9}}


@pytest.fixture(scope="module")
def jobs():
    """Seeded jobs that pass lint, until every value of CHOICES has been in one."""
    found, generator = [], random.Random(8)
    unseen = {(key, at) for key, values in CHOICES.items() for at in range(len(values))}
    for _ in range(2000):
        chosen = {key: generator.randrange(len(values)) for key, values in CHOICES.items() if generator.random() < 0.3}
        report = report_for({key: CHOICES[key][at] for key, at in chosen.items()}, SMALL)
        if not report.has_errors and (len(found) < 40 or unseen & set(chosen.items())):
            found.append(report.specs[0].job)
            unseen -= set(chosen.items())
        if not unseen and len(found) >= 40:
            return found
    raise AssertionError(f"no job passes with {unseen}")


def flags_of(job):
    return {flag: values for lines in flag_groups(job).values() for flag, *values in lines}


def settings_without(job, keys):
    return {key: value for key, value in training_settings(job).items() if not key.startswith(keys)}


def trackers(job):
    """Without checkpoints no script names the output, and TensorBoard's default folder comes back as a path."""
    events = job.tracking.tensorboard
    return job.tracking.wandb, events and (events.path or f"{job.output}/tensorboard")


def added_flags(job):
    """The optional flags and those of upstream.args, each with its values, however they are split into words."""
    names = {flag for flags in optional_flags(job).values() for flag in flags}
    names |= {flag for _, flag in flags_among(job.upstream.args)}
    lines = ([*flag.split("=", 1), *values] for flag, values in flags_of(job).items())
    return {flag: values for flag, *values in lines if flag in names}


def test_the_scripts_alone_give_the_spec_s_training_settings_back(jobs, tmp_path):
    for number, job in enumerate(jobs):
        folder = tmp_path / str(number) / job.name
        for name, text in render(job).items():
            if name.endswith(".sh"):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(text)
        script = min(folder.glob("nodes/*/launch.sh")) if number % 2 else folder / "train.sh"
        draft = import_script(script, job.cluster.hardware)
        assert draft.grouped("unsupported") == {}
        if job.cluster.slurm and draft.settings.pop("cluster.nodes", None):
            draft.set("cluster.slurm", {"nodes": 2})
        (folder / "back.yaml").write_text(draft.as_yaml())
        back = load(folder / "back.yaml").job
        # The optional flags come back in upstream.args, and a preset's name adds nothing to its values.
        skipped = ("algorithm.name", *optional_flags(job), *["eval.top_k"] * bool(job.rollout.top_k))
        skipped += (
            tuple(f"eval.data.{name}.top_k" for name in job.eval.sets) if job.eval and "eval.top_k" in skipped else ()
        )
        assert settings_without(back, skipped) == settings_without(job, skipped)
        assert (back.name, back.upstream.path, trackers(back)) == (job.name, job.upstream.path, trackers(job))
        assert added_flags(back) == added_flags(job)
        assert bool(back.checkpoint) == bool(job.checkpoint)
        if job.checkpoint:
            assert (back.output, back.checkpoint.every) == (job.output, job.checkpoint.every)
        assert back.env == (job.env if number % 2 else {})


def test_every_emitted_flag_is_one_that_train_py_parses_and_that_the_spec_cannot_repeat(jobs):
    emitted = {flag.partition("=")[0] for job in jobs for flag in flags_of(job)}
    engine = {flag.partition("vllm-")[2].replace("-", "_") for flag in emitted if "-vllm-" in flag}
    source = Path(find_spec("vllm").origin).with_name("engine").joinpath("arg_utils.py").read_text()
    assert len(engine) > 8 and engine <= {name.replace("-", "_") for name in re.findall(r'"--([\w-]+)"', source)}
    own = {flag for flag in emitted if "-vllm-" not in flag}
    assert len(own) > 100 and own <= set(known_flags())
    optional = {flag for job in jobs for flags in optional_flags(job).values() for flag in flags}
    replaceable = {"--reward-key", "--train-memory-margin-bytes", "--no-gradient-accumulation-fusion"}
    assert own - set(derived_flags(True)) == {*replaceable, *optional, "--use-opsm", "--opsm-delta"}
    assert {flag for flag in derived_flags(True) if "-vllm-" not in flag} <= set(known_flags())


def test_every_key_is_honoured_or_refused():
    """A new key of the spec must be put into one of these, which is the moment to decide."""
    refused = {key for case in REFUSED for key in case[1]}
    by_the_scripts = (
        "version",
        "name",
        "output_root",
        "runtime",
        "upstream",
        "restarts",
        "stall_timeout",
        "cluster",
    )
    by_the_scripts += ("container", "python_path", "secrets", "lint", "rollout.backend", "rollout.devices")
    always = ("algorithm.name", "train.steps", "train.epochs", "train.offload.reference")
    # Whole sections are chosen only as shorthands, so a new key of theirs is not covered by them.
    covered = {*CHOICES, *refused, *by_the_scripts, *always, "model.path", "model.architecture"} - {
        "model",
        "train",
    }
    leaves = [path for path in all_keys() if not any(other[:-1] == path for other in all_keys())]
    prefixes = ({".".join(path[:depth]) for depth in range(1, len(path) + 1)} for path in leaves)
    assert [max(names, key=len) for names in prefixes if not names & covered] == []


# fmt: off
ROOMY = {"rollout.max_response_tokens": 512}
REFUSED = [
    (CPU, {}, "upstream-setting cluster.hardware"),
    (DENSE, {"data.path": None, "data.sources": {"a": "/a.jsonl"}}, "upstream-setting data.sources"),
    (DENSE, {"data.path": "/a.csv"}, "upstream-data data.path"),
    (DENSE, {"rollout.tools": ["a.b"], "rollout.max_turns": 2, **ROOMY}, "upstream-setting rollout.tools"),
    (DENSE, {"rollout.agent": {"function": "a.b"}, **ROOMY}, "upstream-setting rollout.agent"),
    (DENSE, {"cluster.platform.nodes": 1}, "upstream-setting cluster.platform"),
    (DENSE, {"save_rollouts": True}, "upstream-setting save_rollouts"),
    (MOE, {"rollout.data_parallel": 2}, "engine-data-parallel rollout.data_parallel"),
    (DENSE, {"checkpoint.best": "reward"}, "upstream-setting checkpoint.best"),
    (DENSE, {"train.steps": 0, "eval.data.a": "/a.jsonl"}, "upstream-setting train.steps"),
    (DENSE, {"reward": {"sum": {"a": "math"}}}, "upstream-setting reward.sum"),
    (DENSE, {"reward": {"url": "http://a.example", "on_error": 0}}, "upstream-setting reward.on_error"),
    (DENSE, {"eval.data.a": {"path": "/a.jsonl", "temperature": 0}}, "upstream-data eval.data.a.temperature"),
    (DENSE, {"train.backend": "fsdp", "train.parallel": {}}, "upstream-setting train.backend"),
    (DENSE, {"reward": "last_number"}, "upstream-setting reward"),
    (DENSE, {"model.dtype": "float32"}, "upstream-setting model.dtype"),
    (DENSE, {"model.path": "Qwen/Qwen3-4B"}, "upstream-setting model.path"),
    (DENSE, {"model.config_overrides": {"rope_theta": 5}}, "upstream-setting model.config_overrides"),
    (DENSE, {"model.chat_template": "/ops/chat.jinja"}, "upstream-setting model.chat_template"),
    (DENSE, {"model.trust_remote_code": True}, "upstream-setting model.trust_remote_code"),
    (DENSE, {"train.lora": {"rank": 8}}, "upstream-setting train.lora"),
    (DENSE, {"data.prompt_suffix": "Box it."}, "upstream-setting data.prompt_suffix"),
    (DENSE, {"train.backend_args": {"a": 1}}, "upstream-setting train.backend_args"),
    (DENSE, {"train.fused_kernels": False}, "upstream-setting train.fused_kernels"),
    (DENSE, {"train.offload.parameters": True}, "upstream-setting train.offload.parameters"),
    (DENSE, {"rollout.generate": "a.b", "rollout.generate_args": {"a": 1}}, "upstream-setting rollout.generate_args"),
    (DENSE, {"rollout.engine_args": {"tokenizer_mode": "slow"}}, "upstream-setting rollout.engine_args.tokenizer_mode"),
    (DENSE, {"tracking.swanlab": {}}, "upstream-setting tracking.swanlab"),
    (DENSE, {"rollout.stop": ["</a>", "---"]}, "upstream-setting rollout.stop"),
    (DENSE, {"algorithm.advantage": "leave_one_out"}, "upstream-algorithm algorithm.advantage"),
    (DENSE, {"algorithm.advantage": {"function": "a.b"}}, "upstream-algorithm algorithm.advantage"),
    (DENSE, {"algorithm.name": "cispo"}, "upstream-algorithm algorithm.policy_loss"),
    (DENSE, {"algorithm.name": "sapo", "algorithm.sapo": {"tau_pos": 2}}, "upstream-algorithm algorithm.policy_loss"),
    (DENSE, {"algorithm.policy_loss": {"function": "a.b"}}, "upstream-algorithm algorithm.policy_loss"),
    (DENSE, {"algorithm.dual_clip": 3}, "upstream-algorithm algorithm.dual_clip"),
    (DENSE, {"algorithm.name": "dr_grpo"}, "upstream-algorithm algorithm.loss_average"),
    (DENSE, {"algorithm.correction.level": "sequence"}, "upstream-algorithm algorithm.correction.level"),
    (DENSE, {"algorithm.correction.mode": "mask"}, "upstream-algorithm algorithm.correction.mode"),
    (DENSE, {"algorithm.dynamic_sampling": True}, "upstream-algorithm algorithm.dynamic_sampling"),
    (DENSE, {"algorithm.overlong": True}, "upstream-algorithm algorithm.overlong"),
    (DENSE, {"data.path": ["/a.jsonl", "/b.jsonl"]}, "upstream-data data.path"),
    (DENSE, {"data.path": "/a.Jsonl"}, "upstream-data data.path"),
    (DENSE, {"eval.data": {"a": {"path": "/a.jsonl", "reward": "dapo"}}}, "upstream-data eval.data.a.reward"),
    (DENSE, {"eval.data": {"a": "/a.jsonl", "b": {"path": "/b.jsonl", "label_key": "l"}}}, "upstream-data eval.data.b"),
    (DENSE, {"upstream.args": ["--use-tis", "--num-layers=2"]}, "upstream-flag upstream.args.1"),
    (DENSE, {"upstream.args": ["--tis-clip 2"]}, "upstream-flag upstream.args.0"),
    (DENSE, {"upstream.args": ["--vllm-block-size", "8"]}, "upstream-flag upstream.args.0"),
    (DENSE, {"train.parallel": {}, "train.samples_per_update": 2}, "upstream-batch train.samples_per_update"),
]
# fmt: on


@pytest.mark.parametrize(("base", "changes", "expected"), REFUSED, ids=[case[2] for case in REFUSED])
def test_what_upstream_cannot_do_is_an_error_there_and_only_there(base, changes, expected):
    errors = [found for found in findings_for(changes | UPSTREAM, base) if found.severity == "error"]
    assert [f"{found.rule} {found.key}" for found in errors] == [expected]
    assert not [found for found in findings_for(changes, base) if found.rule.startswith("upstream")]


def test_each_fix_for_a_missing_algorithm_passes():
    for _, changes, _ in (case for case in REFUSED if case[2].startswith("upstream-algorithm")):
        (found,) = [found for found in findings_for(changes | UPSTREAM) if found.severity == "error"]
        key, value = re.match(r"set (\S+): (\w+)", found.hint).groups()
        kept = {name: each for name, each in changes.items() if name != "algorithm.sapo"}
        assert not report_for(kept | UPSTREAM | {key: value}).has_errors


def test_the_algorithm_and_the_sampling_become_train_py_s_own_flags():
    changes = {"algorithm": {"name": "gspo", "advantage": "centered", "correction": {"low": 0.5}}}
    changes |= {"rollout.top_k": 20, "rollout.stop": ["</a>", "Q:"], "eval": {"data": {"a": "/a.jsonl"}, "top_k": -1}}
    before, after = (
        flags_of(report_for(each | UPSTREAM).specs[0].job) for each in ({"eval.data.a": "/a.jsonl"}, changes)
    )
    assert {flag: values for flag, values in after.items() if before.get(flag) != values} == {
        "--advantage-estimator": ["gspo"],
        "--eps-clip": ["0.0003"],
        "--eps-clip-high": ["0.0004"],
        "--disable-grpo-std-normalization": [],
        "--use-tis": [],
        "--tis-clip": ["2.0"],
        "--tis-clip-low": ["0.5"],
        "--rollout-top-k": ["20"],
        "--rollout-stop": ["</a>", "Q:"],
        "--eval-top-k": ["-1"],
    }


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        (["--rollout-top-k", "20"], {"rollout.top_k": 20}),
        (["--eval-top-k=20"], {"eval.top_k": 5}),
        (["--rollout-stop", "Q:"], {"rollout.stop": "A:"}),
        (["--use-tis"], {"algorithm.correction": True}),
        (["--use-rollout-logprobs"], {"algorithm.correction": True}),
        (["--disable-grpo-std-normalization"], {"algorithm.advantage": "centered"}),
    ],
)
def test_a_flag_may_stay_in_upstream_args_until_its_key_is_set(words, changes):
    passed = UPSTREAM | {"eval.data.a": "/a.jsonl", "train.overlap": True, "upstream.args": words}
    report = report_for(passed)
    assert report.findings == []
    emitted = [word for lines in flag_groups(report.specs[0].job).values() for line in lines for word in line]
    assert emitted[-len(words) :] == words and words[0].partition("=")[0] not in emitted[: -len(words)]
    (found,) = findings_for(passed | changes)
    assert (found.severity, found.key) == ("error", "upstream.args.0") and next(iter(changes)) in found.hint


def test_a_flag_that_train_py_would_ignore_is_named():
    (found,) = findings_for({"upstream.args": ["--use-tiss"], **UPSTREAM})
    assert (found.severity, found.hint) == ("warning", "did you mean --use-tis?")


@pytest.mark.parametrize("hardware", ["a2", "a3"])
def test_the_image_is_the_pinned_published_one(hardware):
    report = report_for({"cluster.hardware": hardware, **UPSTREAM})
    assert report.specs[0].job.container.image == f"quay.io/ascend/vime:0.3.0-{hardware}-vllm0.22.1rc1"
    assert report.findings == []


def test_counts_are_given_in_train_py_s_units():
    changes = {"cluster.devices_per_node": 6, "train.devices": 3, "train.parallel": {"context": 3}}
    changes |= {
        "rollout.devices_per_engine": 1,
        "train.samples_per_update": 64,
        "train.optimizer.warmup_steps": 5,
    }
    flags = flags_of(report_for(changes | UPSTREAM).specs[0].job)
    assert (flags["--seq-length"], flags["--lr-warmup-iters"]) == (["4098"], ["20"])
    assert (flags["--num-gpus-per-node"], flags["--actor-num-gpus-per-node"]) == (["6"], ["3"])


def test_the_folder_needs_no_vime_and_is_clean(tmp_path):
    changes = {"data.path": f"{ODD}.jsonl@[0:9]", "python_path": ["/hooks"], **UPSTREAM}
    files = render(report_for(changes, MOE).specs[0].job)
    Folder(tmp_path / "job", files).write()
    scripts = sorted(tmp_path.rglob("*.sh"))
    for tool in (["shellcheck"], ["shfmt", "-d"]):
        subprocess.run([Path(sysconfig.get_path("scripts"), tool[0]), *tool[1:], *scripts], check=True)
    script = files["shared/docker.sh"]  # on every node, since Ray may put the reader anywhere
    assert "\nadd_mount ro /hooks\n" in script and re.search(r"\nadd_mount ro .*\.jsonl'\n", script)
    assert "docker pull" in files["shared/container.sh"]
    python = Path(sysconfig.get_path("scripts"), "python")
    command = [python, "-S", tmp_path / "job/supervise.py", "interface", "127.0.0.1"]
    assert subprocess.run(command, env={}, cwd="/", check=True, capture_output=True).stdout == b"lo\n"
    assert not list(tmp_path.rglob("__pycache__"))


def test_rehearse_refuses_it(capsys):
    spec = Path(__file__).parents[2] / "specs/qwen3-4b.yaml"
    assert main(["rehearse", str(spec), "--set", "runtime=upstream"]) == 1
    assert "--set runtime=bundled" in capsys.readouterr().err
