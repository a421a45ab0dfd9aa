"""The generated scripts on real Ray, with stand-ins for CANN's scripts and for train.py."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.hosts import Hosts
from tests.support.jobs import ENVIRONMENT, Script, pids_whose, wait_for
from tests.support.specs import write_spec
from vime.cli.main import main
from vime.compile.upstream import flag_groups
from vime.runtime.supervisor.config import NodeConfig
from vime.runtime.supervisor.upstream import prepare, start_flags
from vime.runtime.system.errors import JobError
from vime.spec.backends.upstream import known_flags
from vime.spec.loading.loader import load

NOTE = 'it\'s $HOME; "é"'


class UpstreamJob:
    def __init__(self, folder):
        self.folder, self.output = folder.resolve(), folder.resolve() / "runs/tiny"
        files = {
            "cann/ascend-toolkit/set_env.sh": "export FROM_CANN=toolkit$NEVER_SET",
            "cann/nnal/atb/set_env.sh": "FROM_CANN+=,atb",
            "Qwen3-0.6B/config.json": '{"rms_norm_eps": 1e-06, "rope_parameters": {"rope_theta": 5000000.0}}',
            "rows.jsonl": "{}",
            "functions/hooks.py": "NAME = 'ours'",
            "checkout/train.py": Path(__file__).with_name("stand_in_train.py").read_text(),
            # Upstream's own package has this name, and so the scripts cannot be using ours.
            "functions/vime/__init__.py": "raise ImportError",
        }
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        self.keys = {
            "runtime": "upstream",
            "upstream.path": self.folder / "checkout",
            "container": False,
            "cluster": {"hardware": "a2", "devices": [2, 5], "dashboard": False},
            "reward": "math",
            "cluster.cann_path": self.folder / "cann",
            "model.path": self.folder / "Qwen3-0.6B",
            "data.path": self.folder / "rows.jsonl",
            "python_path": [str(self.folder / "functions")],
            "output_root": self.output.parent,
            "checkpoint.every": 1,
            "train.steps": 4,
            "data.prompt_key": NOTE,
            "env": {"NOTE": NOTE, "OMP_NUM_THREADS": "1"},
        }
        self.compile()

    def compile(self, changes=None):
        self.keys |= changes or {}
        self.spec = write_spec(self.folder / "job.yaml", self.keys)
        assert main(["compile", str(self.spec), "-o", str(self.folder / "generated")]) == 0

    def start(self, hosts, script="launch.sh"):
        command = [*hosts.wrapper("a"), self.folder / "generated/tiny/nodes/local" / script]
        return Script(command, self.folder, ENVIRONMENT)

    def prepare(self, *flags):
        config = NodeConfig.read(self.folder / "generated/tiny/job.json")
        self.output.mkdir(parents=True, exist_ok=True)
        return prepare(config, list(flags)) or start_flags(config)

    def save(self, iteration):
        (self.output / f"checkpoints/iter_{iteration:07}").mkdir(parents=True)
        (self.output / "checkpoints/latest_checkpointed_iteration.txt").write_text(str(iteration))

    @property
    def status(self):
        path = self.output / "status.json"
        return json.loads(path.read_text()) if path.exists() else {}

    @property
    def starts(self):
        return [json.loads(line) for line in (self.folder / "starts.jsonl").read_text().splitlines()]

    def wait_for_step(self, step, script):
        wait_for(lambda: self.status.get("step") == step or script.process.poll() is not None, f"step {step}")
        assert script.process.poll() is None, script.text


@pytest.fixture
def job(tmp_path):
    return UpstreamJob(tmp_path)


@pytest.mark.heavy
def test_train_py_runs_on_ray_and_is_restarted_from_its_own_save(job):
    job.compile({"restarts": 1})
    expected = [word for lines in flag_groups(load(job.spec).job).values() for line in lines for word in line]
    (job.folder / "crash-after-2").touch()
    (hold := job.folder / "hold-after-2").touch()
    with Hosts(["a"]) as hosts:
        script = job.start(hosts)
        job.wait_for_step(2, script)
        assert not list((job.folder / "generated").rglob("__pycache__"))
        shutil.rmtree(job.folder / "generated")  # a running job works from its own copy
        hold.unlink()
        script.assert_succeeds()
        assert hosts.processes("a") == []

    first, second = job.starts
    assert NOTE in expected
    assert first["arguments"] == [*expected, "--rotary-base", "5000000", "--norm-epsilon", "1e-06"]
    resume = ["--load", str(job.output / "checkpoints"), "--override-opt_param-scheduler"]
    assert second["arguments"] == first["arguments"] + resume
    assert {word for word in second["arguments"] if word.startswith("--") and "vllm" not in word} <= set(known_flags())
    wanted = {"NOTE": NOTE, "FROM_CANN": "toolkit,atb", "HOME": os.path.expanduser("~")}
    wanted |= {"ASCEND_RT_VISIBLE_DEVICES": "2,5", "VLLM_ASCEND_ENABLE_NZ": "0", "VIME_HOST_IP": "127.0.0.1"}
    for env in (first["env"], first["manager"]["env"], first["rank"]["env"]):
        assert {name: env.get(name) for name in wanted} == wanted
    assert first["rank"]["npus"] in (["2"], ["5"]) and first["manager"]["hook"] == "ours"

    for text in (script.text, (job.output / "logs/job.log").read_text()):
        assert all(f"trained rollout {rollout}\n" in text for rollout in range(4))
        assert "train.py exited with code 1" in text and "the stand-in's crash" in text
    assert (job.status["state"], job.status["step"]) == ("succeeded", 4)
    assert sorted(path.name for path in job.output.glob("checkpoints/iter_*")) == [
        "iter_0000002",
        "iter_0000003",
    ]


@pytest.mark.heavy
@pytest.mark.slow
@pytest.mark.parametrize("ending", ["stop", "stall", "crash"])
def test_a_job_that_does_not_finish_says_why_and_leaves_nothing_running(job, ending):
    job.compile({"stall_timeout": 45 if ending == "stall" else 600})
    (job.folder / ("crash-after-1" if ending == "crash" else "hold-after-1")).touch()
    with Hosts(["a"]) as hosts:
        command = [*hosts.wrapper("a"), sys.executable, "-m", "vime", "run", job.spec]
        script = Script(command, job.folder, ENVIRONMENT) if ending == "crash" else job.start(hosts)
        if ending == "stop":
            job.wait_for_step(1, script)
            job.start(hosts, "stop.sh").assert_succeeds()
        assert script.wait() == 1
        assert pids_whose("cwd", job.folder) == []
    state, reason = {
        "stop": ("stopped", "the next start goes on after step 1"),
        "stall": ("failed", "train.py, which has stopped printing"),
        "crash": ("failed", "the stand-in's crash"),
    }[ending]
    assert job.status["state"] == state and reason in script.last_lines


def test_a_change_to_what_is_learnt_is_refused_unless_it_is_accepted_or_the_start_is_fresh(job):
    assert "--load" not in job.prepare()
    job.save(1)
    job.compile({"train.steps": 9, "checkpoint.every": 3})
    assert "--load" in job.prepare()
    job.compile({"train.optimizer.lr": 1e-5})
    with pytest.raises(JobError, match=r"train.optimizer.lr: 0.002 -> 1e-05"):
        job.prepare()
    assert "--load" in job.prepare("--accept-changes")
    (job.folder / "rows.jsonl").write_text("{} ")
    with pytest.raises(JobError, match=r"data\.path: "):
        job.prepare()
    assert "--load" not in job.prepare("--fresh")
    assert (job.output / "previous/checkpoints/iter_0000001").is_dir()


def as_the_first_release_stored_it(output):
    """Takes out of an output's job.json and learnt.json each key that the release did not write."""
    released = json.loads((Path(__file__).parents[1] / "stored/52ffd45/reference/compiled/addition.json").read_text())
    compiled, learnt = (json.loads((output / name).read_text()) for name in ("job.json", "learnt.json"))
    for section in ("algorithm", "rollout"):
        for name in compiled["job"][section].keys() - released["job"][section].keys():
            del compiled["job"][section][name]
            learnt.pop(f"{section}.{name}", None)
    (output / "job.json").write_text(json.dumps(compiled))
    (output / "learnt.json").write_text(json.dumps(learnt))


@pytest.mark.parametrize(
    ("key", "value"),
    [("rollout.top_k", 5), ("rollout.stop", "Q:"), ("algorithm.advantage", "centered"), ("algorithm.correction", True)],
)
def test_a_run_from_before_a_key_resumes_unless_that_key_is_set(job, key, value):
    job.compile({"train.overlap": True})
    job.prepare()
    job.save(1)
    as_the_first_release_stored_it(job.output)
    assert "--load" in job.prepare()
    as_the_first_release_stored_it(job.output)
    job.compile({key: value})
    with pytest.raises(JobError, match=f"changed since step 2:\n  {key}: .*\nuse --fresh"):
        job.prepare()


def test_a_finished_run_from_before_a_key_is_still_finished(job):
    job.compile({"train.steps": None, "train.epochs": 1, "checkpoint": False})
    job.prepare()
    (job.output / "status.json").write_text('{"state": "succeeded"}')
    as_the_first_release_stored_it(job.output)
    assert "already finished" in job.prepare().reason
    job.compile({"train.epochs": 2})
    with pytest.raises(JobError, match="no checkpoint"):
        job.prepare()


def test_results_are_never_overwritten(job):
    job.prepare()
    job.save(3)
    verdict = job.prepare()
    assert verdict.state == "succeeded" and "already finished" in verdict.reason
    job.save(4)
    (job.output / "checkpoints/latest_checkpointed_iteration.txt").unlink()
    with pytest.raises(JobError, match="--fresh moves them aside"):
        job.prepare()


def test_megatron_weights_start_a_run_rather_than_resume_one(job):
    (job.folder / "dist").mkdir()
    (job.folder / "dist/latest_checkpointed_iteration.txt").write_text("release")
    job.compile({"model.weights": job.folder / "dist"})
    flags = job.prepare()
    assert flags[-5:] == ["--finetune", "--no-load-optim", "--no-load-rng", "--start-rollout-id", "0"]


@pytest.mark.parametrize(
    ("missing", "key"),
    [
        ("checkout/train.py", "upstream.path"),
        ("Qwen3-0.6B/config.json", "model.path"),
        ("rows.jsonl", "data.path"),
    ],
)
def test_a_missing_input_is_refused_before_ray_starts(job, missing, key):
    (job.folder / missing).unlink()
    with pytest.raises(JobError, match=key):
        job.prepare()


def test_going_back_to_a_step_is_refused(job):
    with pytest.raises(JobError, match="resumes only from its newest checkpoint; leave out --from-step"):
        job.prepare("--from-step=2")
