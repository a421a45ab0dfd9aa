"""start.sh up to where it hands over to the supervisor, and what kubernetes.yaml holds."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.jobs import wait_for
from tests.support.lint import DENSE, findings_for
from tests.support.specs import make_job
from vime.compile.folder import Folder
from vime.compile.render import render
from vime.runtime.supervisor.beacon import beacon, read_beacon
from vime.spec.reference.starters import STARTERS

AWKWARD = "a 'b' $(POD_IP) ${X}\n中文 \u2028: #"
# `place` is the real command. The stand-in for `start` prints what it was given.
VIME = f"""#!{sys.executable}
import json, os, sys
if sys.argv[2] != "start":
    os.execv(sys.executable, [sys.executable, "-m", "vime", *sys.argv[1:]])
print(json.dumps([sys.argv[1:], dict(os.environ)]))
"""


def start(folder, variables, nodes=1, flags=()):
    for name, text in {"ascend-toolkit/set_env.sh": "", "nnal/atb/set_env.sh": "", "bin/vime": VIME}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    cluster = {"hardware": "a2", "platform": {"nodes": nodes}, "devices_per_node": 4, "cann_path": str(folder)}
    job = make_job({"cluster": cluster | {"join_timeout": 1}, "output_root": folder / "runs"})
    Folder(folder / "job", render(job)).write()
    env = {"PATH": f"{folder}/bin:{os.defpath}", **variables}
    return subprocess.run([folder / "job/start.sh", *flags], env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("variables", "devices"),
    [({}, "0,1,2,3"), ({"ASCEND_RT_VISIBLE_DEVICES": "7,6,2,3,5"}, "2,3,5,6"), ({"MA_NUM_GPUS": "8"}, "0,1,2,3")],
)
def test_a_node_uses_the_devices_that_it_was_given(tmp_path, variables, devices):
    words, env = json.loads(start(tmp_path, variables | {"RANK": "0", "WORLD_SIZE": "8"}, flags=["--fresh"]).stdout)
    assert words[4:7] == ["--node", "node-0", "--fresh"]
    assert env["ASCEND_RT_VISIBLE_DEVICES"] == devices
    assert not env.keys() & {"RANK", "WORLD_SIZE"}


@pytest.mark.parametrize(
    ("variables", "error"),
    [
        ({}, "none of VIME_NODE_RANK, VC_TASK_INDEX, JOB_COMPLETION_INDEX, RANK gives this node's rank"),
        ({"RANK": "2"}, "RANK is 2, and cluster.platform.nodes is 2"),
        ({"VC_TASK_INDEX": "0", "MA_NUM_HOSTS": "4"}, "MA_NUM_HOSTS is 4, and cluster.platform.nodes is 2"),
        ({"VC_TASK_INDEX": "0", "VC_MASTER_HOSTS": "a", "VC_WORKER_HOSTS": "b"}, "use one task, or set VIME_NODE_RANK"),
        ({"VC_TASK_INDEX": "0", "MA_NUM_GPUS": "2"}, "given this node 2 devices, and the job needs 4"),
        ({"JOB_COMPLETION_INDEX": "1"}, "the head, node-0, has not written to"),
    ],
)
def test_a_start_that_does_not_suit_the_job_is_refused(tmp_path, variables, error):
    result = start(tmp_path, variables, nodes=2)
    assert (result.returncode, result.stdout) == (1, "")
    assert error in result.stderr and "Traceback" not in result.stderr


def test_a_worker_does_not_trust_the_file_of_an_earlier_start(tmp_path):
    (left := tmp_path / "runs/tiny/.head/head.json").parent.mkdir(parents=True)
    left.write_text(json.dumps({"address": "127.0.0.1", "token": "old", "beat": "0"}))
    assert "has not written to" in start(tmp_path, {"RANK": "1"}, nodes=2).stderr


def manifest(changes):
    files = render(make_job({"cluster.kubernetes.nodes": 2} | changes, DENSE))
    return files, *yaml.safe_load_all(files["kubernetes.yaml"])


def test_the_config_map_has_the_folders_files_and_the_pod_none_of_the_users_text():
    files, workload, config_map = manifest({"env.NOTE": AWKWARD, "data.prompt_suffix": AWKWARD})
    for name in ("start.sh", "shared/launch.sh"):
        assert config_map["data"][Path(name).name] == files[name]
    for name in ("job.json", "runtime-env.json"):
        assert json.loads(config_map["data"][name]) == json.loads(files[name])
    assert "$(" not in json.dumps(workload)


def test_a_pod_mounts_only_the_version_of_the_files_that_it_was_compiled_with():
    names = []
    for changes in ({}, {}, {"train.steps": 7}, {"env.NOTE": "a"}):
        _, workload, config_map = manifest(changes | {"cluster.kubernetes.kind": "job"})
        names.append(config_map["metadata"]["name"])
        assert workload["spec"]["template"]["spec"]["volumes"][0]["configMap"]["name"] == names[-1]
    assert names[0] == names[1] and len(set(names)) == 3


def test_a_pod_asks_for_its_devices_and_takes_the_specs_additions():
    own = {"name": "ascend", "args": ["--fresh"], "resources": {"limits": {"memory": "1Ti"}}}
    added = {"spec": {"nodeSelector": {"pool": "y"}, "containers": [own]}}
    _, workload, _ = manifest({"cluster.kubernetes.pod": added, "cluster.kubernetes.resource": "huawei.com/npu"})
    [task] = workload["spec"]["tasks"]
    [container] = task["template"]["spec"]["containers"]
    assert (workload["spec"]["minAvailable"], task["replicas"]) == (2, 2)
    assert task["template"]["spec"]["nodeSelector"] == {"pool": "y"}
    assert container["resources"]["limits"] == {"huawei.com/npu": 8, "memory": "1Ti"}
    assert (container["command"], container["args"]) == (["bash", "/opt/vime-job/start.sh"], ["--fresh"])


def test_additions_are_text_where_kubernetes_wants_it_and_replace_what_has_their_name():
    own = {"name": "ascend", "args": ["--from-step", 20], "env": [{"name": "POD_IP", "value": 1}]}
    spec = {"containers": [own], "volumes": [{"name": "shm", "hostPath": {"path": "/dev/shm"}}], "priority": 5}
    pod = {"metadata": {"annotations": {"sp-block": 16}, "labels": {"team": "rl"}}, "spec": spec}
    _, workload, _ = manifest({"cluster.kubernetes.pod": pod, "cluster.kubernetes.kind": "ascendjob"})
    assert workload["metadata"]["annotations"] == {"sp-block": "16"}
    assert workload["metadata"]["labels"] == {"framework": "pytorch", "team": "rl"}
    written = workload["spec"]["replicaSpecs"]["Worker"]["template"]["spec"]
    assert written["containers"][0]["args"] == ["--from-step", "20"] and written["priority"] == 5
    assert written["containers"][0]["env"] == [{"name": "POD_IP", "value": "1"}]
    assert written["volumes"][1] == spec["volumes"][0]


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"seed": "x"}, "seed"),
        ({"cluster.kubernetes.namespace": "A_b"}, "cluster.kubernetes.namespace"),
        ({"container.privileged": True, "cluster.devices_per_node": 4}, "container.privileged"),
        ({"cluster.kubernetes.pod.spec.restartPolicy": "OnFailure"}, "cluster.kubernetes.pod.spec.restartPolicy"),
        ({"cluster.kubernetes.kind": "ascendjob", "cluster.kubernetes.resource": "a.io/b"}, "cluster.kubernetes.kind"),
        ({"output_root": "/elsewhere"}, "output_root"),
        ({"secrets": ["HF_TOKEN"]}, "secrets"),
    ],
    ids=str,
)
def test_lint_names_a_mistake_in_a_spec_for_kubernetes(changes, key):
    assert [found.key for found in findings_for(changes, yaml.safe_load(STARTERS["kubernetes"]))] == [key]


def test_the_heads_file_comes_back_after_an_earlier_head_has_removed_it(tmp_path):
    with beacon(tmp_path, "token", lambda: True):
        wait_for(lambda: read_beacon(tmp_path), "the file", deadline=30)
        shutil.rmtree(tmp_path / ".head")
        assert wait_for(lambda: read_beacon(tmp_path), "the file again", deadline=30)["token"] == "token"
        assert (tmp_path / ".head").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("model", "env", "key"),
    [
        ("Qwen/Qwen3-4B", {"HF_HOME": "/cache"}, "env.HF_HOME"),
        ("Qwen/Qwen3-4B", {"HF_HOME": "/shared/cache", "HF_HUB_CACHE": "/cache"}, "env.HF_HUB_CACHE"),
        ("Qwen/Qwen3-4B", {"HF_HOME": "/cache", "HF_HUB_CACHE": "/shared/cache"}, None),
        ("Qwen/Qwen3-4B", {"HF_HOME": "/shared/cache"}, None),
        ("/shared/models/Qwen3-4B", {"HF_HOME": "/cache"}, None),
    ],
)
def test_the_cache_of_a_hub_model_needs_a_volume(model, env, key):
    findings = findings_for({"model.path": model, "env": env}, yaml.safe_load(STARTERS["kubernetes"]))
    expected = [("warning", "missing-volume", key)] if key else []
    assert [(found.severity, found.rule, found.key) for found in findings] == expected
    assert all(found.hint.endswith("such as {/cache: {claim: NAME}}") for found in findings)
