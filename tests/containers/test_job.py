"""Real jobs in a real container, launched by someone who is not root."""

import shutil
import subprocess

import pytest

from tests.containers.engine import BORROWED, IMAGE, USER
from tests.support.jobs import Workspace

pytestmark = pytest.mark.heavy


class ContainedJob(Workspace):
    def __init__(self, engine, folder, changes=None):
        # The tests' hooks look for files in the folder that they run in.
        container = {"image": IMAGE, "mounts": [*BORROWED, str(folder)], "args": ["--workdir", str(folder)]}
        super().__init__(folder, {"container": container} | (changes or {}))
        self.engine = engine
        shutil.chown(self.inputs, USER)

    def launch(self, *flags, script="docker.sh", node="local"):
        env = self.engine.env | {"RAY_AUTH_TOKEN": "f00d" * 16}
        return self.start(*flags, script=script, node=node, wrapper=self.engine.as_user(self.folder), env=env)


def test_a_job_runs_to_its_end_and_its_user_can_read_and_delete_the_output(engine, folder):
    job = ContainedJob(engine, folder, {"container.mounts": BORROWED, "container.args": [], "train.steps": 2})
    assert "doctor found no problem" in job.launch().assert_succeeds().text
    assert [line["step"] for line in job.metrics] == [1, 2]
    assert (job.output / "model/config.json").stat().st_uid == 0
    assert engine.containers() == []
    command = ["sh", "-c", 'tar -cf copy.tar -C "$0" . && rm -r "$0"', job.output]
    subprocess.run([*engine.as_user(folder), *command], check=True)


def test_a_worker_detaches_while_it_waits_for_the_head(engine, folder):
    nodes = [{"name": "a", "address": "10.77.0.1"}, {"name": "b", "address": "10.77.0.2"}]
    job = ContainedJob(engine, folder, {"cluster.nodes": nodes})
    assert "going on in the background" in job.launch("--detach", node="b").assert_succeeds().text
    job.launch(script="stop.sh", node="b").assert_succeeds()
    assert engine.containers() == []


@pytest.mark.slow
def test_a_detached_job_outlives_a_recompile_and_stop_saves_it(engine, folder):
    job = ContainedJob(engine, folder, {"train.steps": 1000, "checkpoint": {"every": 1000}})
    job.launch("--detach").assert_succeeds()
    job.compile({"seed": 5})
    job.wait_for_step(1)
    job.launch(script="stop.sh").assert_succeeds()
    assert engine.containers() == []
    assert job.status["state"] == "stopped"
    assert (job.output / f"checkpoints/step-{job.status['step']}").is_dir()
