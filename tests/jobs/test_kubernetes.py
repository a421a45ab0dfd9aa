"""kubernetes.yaml under a real API server, scheduler and kubelet."""

import json
import os
import signal
import stat
from pathlib import Path

import pytest
import yaml

from tests.support.jobs import assert_same_learning, wait_for
from tests.support.kubernetes import BORROWED, IMAGE, Kubernetes
from tests.support.lint import DENSE
from tests.support.specs import make_job
from vime.compile.render import render

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

TOKEN = "f00d" * 16
HOST_SETTINGS = [Path("/proc/sys", name) for name in ("kernel/panic", "kernel/panic_on_oops", "vm/overcommit_memory")]


@pytest.fixture(scope="module")
def kubernetes():
    before = [path.read_text() for path in HOST_SETTINGS]
    with Kubernetes() as cluster:
        yield cluster
    assert [path.read_text() for path in HOST_SETTINGS] == before


@pytest.fixture
def in_pods(kubernetes, workspace):
    def make(changes=None):
        job = workspace()
        own = {"name": "ascend", "workingDir": str(job.folder)}
        settings = {
            "nodes": 2,
            "kind": "job",
            "volumes": BORROWED | {str(job.folder): {"host_path": str(job.folder)}},
            "pod": {"spec": {"containers": [own]}},
        }
        keys = {"cluster.kubernetes": settings, "cluster.devices_per_node": 1, "container": {"image": IMAGE}}
        job.compile(keys | {"train.steps": 6, "checkpoint": {"every": 2}} | (changes or {}))
        return job, job.folder / "generated/tiny/kubernetes.yaml"

    yield make
    kubernetes.clear()


def logs(kubernetes, index):
    selector = f"job-name=tiny,batch.kubernetes.io/job-completion-index={index}"
    return kubernetes.kubectl("logs", "--tail=-1", "--selector", selector)


def outcome(kubernetes):
    def condition():
        conditions = kubernetes.get("job", "tiny")["status"].get("conditions", [])
        return next((each["type"] for each in conditions if each["type"] in ("Complete", "Failed")), None)

    return wait_for(condition, "the Job to end", interval=1)


def wait_for_step(kubernetes, job, step):
    def is_there():
        assert not kubernetes.get("job", "tiny")["status"].get("failed"), logs(kubernetes, 0) + logs(kubernetes, 1)
        return job.status.get("state") == "running" and job.status["step"] >= step

    wait_for(is_there, f"step {step}", interval=1)


def test_two_pods_save_on_deletion_resume_and_learn_as_one_host_does(kubernetes, in_pods, unbroken):
    reward = {"function": "hooks.score_and_record_environment"}
    job, manifest = in_pods({"env.AWKWARD": f"{unbroken.awkward} $(POD_IP)", "reward": reward})
    hold = job.hold_after(3)
    kubernetes.kubectl("apply", "--filename", manifest)
    shared = wait_for(lambda: next(job.output.glob(".head/head.json"), None), "the head's file")
    assert (stat.S_IMODE(shared.stat().st_mode), stat.S_IMODE(shared.parent.stat().st_mode)) == (0o600, 0o700)
    token = json.loads(shared.read_text())["token"]
    wait_for_step(kubernetes, job, 3)
    assert len({pod["status"]["podIP"] for pod in kubernetes.get("pods")["items"]}) == 2
    assert token not in logs(kubernetes, 0) + logs(kubernetes, 1)

    kubernetes.kubectl("delete", "--cascade=foreground", "--filename", manifest)
    assert (job.status["state"], job.processes(), shared.exists()) == ("stopped", [], False)
    hold.unlink()
    kubernetes.kubectl("apply", "--filename", manifest)
    assert outcome(kubernetes) == "Complete", logs(kubernetes, 0)
    assert "resuming from step 3" in logs(kubernetes, 0)
    assert_same_learning(job.metrics, unbroken.job.metrics)
    assert json.loads((job.folder / "environment.json").read_text())["AWKWARD"] == job.keys["env.AWKWARD"]


def test_a_killed_pod_fails_the_whole_job_and_a_secret_stays_in_its_secret(kubernetes, in_pods):
    values = [f"--from-literal=RAY_AUTH_TOKEN={TOKEN}", "--from-literal=A_SECRET=never-written-down"]
    kubernetes.kubectl("create", "secret", "generic", "keys", *values)
    job, manifest = in_pods({"cluster.kubernetes.secret": "keys", "secrets": ["A_SECRET"]})
    job.hold_after(2)
    kubernetes.kubectl("apply", "--filename", manifest)
    wait_for_step(kubernetes, job, 2)
    [worker] = job.processes("--node node-1 ")
    assert b"A_SECRET=never-written-down\0" in Path(f"/proc/{worker}/environ").read_bytes()
    assert not [path for path, (_, content) in job.snapshot().items() if TOKEN.encode() in content]

    os.kill(worker, signal.SIGKILL)
    assert outcome(kubernetes) == "Failed"
    assert job.processes() == []
    for text in (logs(kubernetes, 0).rpartition("vime: ")[2], job.vime("status", job.output).stdout):
        assert "failed" in text and "node-1" in text


@pytest.mark.parametrize("kind", ["job", "volcano", "ascendjob"])
def test_the_api_server_accepts_each_kinds_pod_without_privileges(kubernetes, kind):
    """A custom resource's schema does not check a pod as the API server does, so its template is sent as a Job's."""
    volumes = {"/models": {"claim": "a", "sub_path": "m"}, "/data": {"claim": "a"}, "/x": {"nfs": "files:/x"}}
    settings = {"nodes": 4, "kind": kind, "volumes": volumes, "secret": "keys"}
    job = make_job({"name": "qwen2.5-1e3", "cluster.kubernetes": settings, "secrets": ["HF_TOKEN"]}, DENSE)
    workload, files = yaml.safe_load_all(render(job)["kubernetes.yaml"])
    holder = workload["spec"].get("tasks", [None])[0] or workload["spec"].get("replicaSpecs", {}).get("Worker")
    spec = {"template": holder["template"]} if holder else workload["spec"]
    plain = {"apiVersion": "batch/v1", "kind": "Job", "metadata": workload["metadata"], "spec": spec}
    kubernetes.kubectl("apply", "--dry-run=server", "--filename", "-", stdin=yaml.safe_dump_all([plain, files]))
    assert spec["template"]["spec"]["containers"][0]["securityContext"] == {"allowPrivilegeEscalation": False}
