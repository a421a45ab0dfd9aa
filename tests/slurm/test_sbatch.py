"""job.sbatch under a real controller: first with a few lines of bash in place of vime, then with real jobs."""

import re
import subprocess

import pytest

from tests.slurm.cluster import Slurm
from tests.support.jobs import Workspace, kill_all, wait_for
from tests.support.specs import make_job
from vime.compile.folder import Folder
from vime.compile.render import render

pytestmark = pytest.mark.heavy
slow = pytest.mark.slow

TWO_NODES = {"cluster.slurm.nodes": 2, "cluster.devices_per_node": 1}
# It prints its node, its flags and its place in the network, and then runs `body`.
STAND_IN = """#!/bin/bash
[[ $2 != interface ]] || exec echo eth0
[[ $2 != stop ]] || exec touch stopped
echo "$6 $7 at $VIME_NODE_ADDRESS, head at $VIME_HEAD_ADDRESS, token $RAY_AUTH_TOKEN."
{body}
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with Slurm(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture
def submit(slurm, tmp_path):
    def submit_with_stand_in(body, *flags, changes=None, options=()):
        (tmp_path / "vime").write_text(STAND_IN.format(body=body))
        (tmp_path / "vime").chmod(0o755)
        Folder(tmp_path / "a moved folder", render(make_job(TWO_NODES | (changes or {})))).write()
        env = {"PATH": f"{tmp_path}:{slurm.env['PATH']}", "SLURM_WAIT": "3"}
        return slurm.submit("a moved folder/job.sbatch", *flags, cwd=tmp_path, options=options, env=env)

    return submit_with_stand_in


def test_the_nodes_find_their_addresses_and_share_a_token(submit):
    job = submit("", "--fresh")
    assert job.wait() == "COMPLETED", job.text
    [token] = set(re.findall(r"token ([0-9a-f]{64})\.", job.text))
    assert sorted(re.findall(r"^\d: .*", job.text, re.MULTILINE)) == [
        f"0: node-0 --fresh at 10.77.0.1, head at 10.77.0.1, token {token}.",
        f"1: node-1 --fresh at 10.77.0.2, head at 10.77.0.1, token {token}.",
    ]


def test_going_back_is_tied_to_the_jobs_id(submit):
    job = submit('echo "flags: ${*:7:3} of $SLURM_JOB_ID."', "--from-step", "2")
    assert job.wait() == "COMPLETED", job.text
    assert re.search(r"flags: --slurm-job=(\d+) --from-step 2 of \1\.", job.text)


def test_an_ascend_job_asks_for_its_devices_and_options_stay_text(slurm, submit):
    comment = 'a "b" \\ $(c) #d'
    changes = {
        "cluster.hardware": "a2",
        "cluster.devices_per_node": 8,
        "cluster.slurm.options.comment": comment,
    }
    job = submit("", changes=changes, options=["--hold"])
    assert (job.field("TresPerNode"), job.field("Requeue"), job.field("MinMemoryNode")) == (
        "gres:npu:8",
        "1",
        "0",
    )
    assert slurm.run("squeue", "--noheader", "--format=%k", "--jobs", job.number) == f"{comment}\n"
    slurm.run("scancel", job.number)


@slow
def test_one_node_stays_on_loopback(submit):
    job = submit("", changes={"cluster.slurm.nodes": 1, "cluster.devices_per_node": 2})
    assert (job.wait(), "at 127.0.0.1, head at 127.0.0.1" in job.text) == ("COMPLETED", True), job.text


@slow
@pytest.mark.parametrize("node", ["node-0", "node-1"])
def test_one_dead_task_ends_all(submit, node):
    job = submit(f"[[ $6 != {node} ]] || kill -KILL $$; exec sleep 3000")
    assert job.wait() == "FAILED"


@slow
def test_the_warning_before_the_time_limit_reaches_only_the_heads_stop_script(slurm, submit):
    job = submit("trap 'echo signalled' TERM; until [[ -e stopped ]]; do sleep 0.1; done; echo saved; exit 1")
    wait_for(lambda: job.text.count("head at") == 2, "both tasks")
    slurm.run("scancel", "--batch", "--signal", "TERM", job.number)
    assert (job.wait(), job.field("ExitCode")) == ("FAILED", "1:0")
    assert (job.text.count("saved"), "signalled" in job.text) == (2, False)


@slow
@pytest.mark.parametrize(
    ("flags", "options", "refusal"),
    [(["--detach"], [], "leave out --detach"), ([], ["--nodes=1"], "cluster.slurm.nodes is 2")],
)
def test_what_cannot_work_is_refused(submit, flags, options, refusal):
    job = submit("", *flags, options=options)
    assert (job.wait(), refusal in job.text) == ("FAILED", True), job.text


def test_it_refuses_to_run_outside_slurm():
    script = render(make_job(TWO_NODES))["job.sbatch"]
    result = subprocess.run(["/bin/bash", "-c", script], env={}, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "error: submit this file with: sbatch job.sbatch\n")


@slow
@pytest.mark.timeout(1200)
def test_a_real_job_resumes_when_requeued_and_fails_when_a_task_dies(slurm, tmp_path):
    # Ray gives its agents 15 s to start, which a busy machine may miss.
    changes = {"train.steps": 5, "checkpoint": {"every": 2}, "restarts": 3}
    with Workspace(tmp_path, TWO_NODES | changes) as work:
        hold = work.hold_after(3)
        job = slurm.submit("generated/tiny/job.sbatch", "--fresh", cwd=work.folder)
        wait_for(lambda: work.status.get("step") == 3 or "tiny failed" in job.text, "step 3")
        assert work.status["state"] == "running", job.text
        job.requeue()
        hold.unlink()
        assert job.wait() == "COMPLETED", job.text
        assert (job.field("Restarts"), "resuming from step" in job.text) == ("1", True)
        assert [line["step"] for line in work.metrics] == [1, 2, 3, 4, 5]

        work.compile({"train.steps": 1000})
        job = slurm.submit("generated/tiny/job.sbatch", cwd=work.folder)
        wait_for(lambda: "joined node-0" in job.text, "the worker to join")
        kill_all(set(work.processes("supervisor start")) & set(slurm.hosts.processes("b")))
        assert job.wait() == "FAILED"
        assert "node-1" in work.status["reason"], job.text
        wait_for(lambda: not work.processes(), "the job's processes to end", deadline=60)
