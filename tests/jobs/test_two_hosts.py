"""The generated scripts on two hosts, with and without faults."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.cluster import TOKEN, Cluster, listed_ports
from tests.support.hosts import ADDRESSES, Hosts
from tests.support.jobs import assert_same_learning, command_of, kill_all, wait_for

pytestmark = pytest.mark.heavy
slow = pytest.mark.slow

TWO_NODES = {
    "cluster.nodes": [{"name": name, "address": address} for name, address in ADDRESSES.items()],
    "cluster.devices_per_node": 1,
    "train.steps": 6,
    "checkpoint": {"every": 2},
}
# One pass over the 18 rows, in order. With two prompts a step, samples/ shows every row that a step has trained on.
OVERLAP = {
    "train.overlap": 2,
    "train.steps": 9,
    "rollout.prompts_per_step": 2,
    "rollout.samples_per_prompt": 8,
    "data.shuffle": False,
}
with_and_without_overlap = pytest.mark.parametrize("overlap", [{}, OVERLAP], ids=["synchronous", "overlap"])


@pytest.fixture
def cluster(workspace):
    with Hosts() as hosts:
        yield lambda changes=None: Cluster(workspace(TWO_NODES | (changes or {})), hosts)


@pytest.mark.parametrize("overlap", [pytest.param({}, marks=slow), OVERLAP], ids=["synchronous", "overlap"])
def test_a_worker_that_is_killed_and_started_again_rejoins(cluster, unbroken, overlap):
    """The same job also shows which ports are open, and that the token is written nowhere."""
    two = cluster(overlap | {"restarts": 1})
    job, hold = two.job, two.run_until(3)

    allowed = listed_ports((job.folder / "generated/tiny/README.md").read_text())
    for name in ADDRESSES:
        sockets = [line.split()[3].rpartition(":") for line in two.hosts.run(name, "ss -Hltn").splitlines()]
        exposed = [int(port) for host, _, port in sockets if "127.0.0.1" not in host and host != "[::1]"]
        assert exposed
        assert [port for port in exposed if not any(port in span for span in allowed)] == []
    assert not [pid for pid in job.processes() if TOKEN in command_of(pid)]

    two.hosts.kill_processes("b")
    two.start("b")
    wait_for(lambda: "restart 1 of 1" in two.scripts["a"].text or two.scripts["a"].process.poll(), "the restart")
    hold.unlink()

    two.assert_finishes(unbroken)
    assert "resuming from step 2" in two.scripts["a"].text
    assert re.search(r"restart +1 of 1, after step 3: .*\bb\b", job.vime("status", job.output).stdout)
    assert not [path for path, (_, content) in job.snapshot().items() if TOKEN.encode() in content]


@slow
@with_and_without_overlap
def test_a_network_that_comes_back_costs_one_restart(cluster, unbroken, overlap):
    two = cluster(overlap | {"restarts": 1})
    hold = two.run_until(3)
    two.hosts.cut("b")
    wait_for(lambda: "waiting for it to come back" in two.scripts["b"].text, "b to miss the head")
    wait_for(lambda: two.job.status["reason"] == "waiting for b to join", "the head to wait for b")
    assert two.hosts.processes("b") == [two.scripts["b"].process.pid]
    hold.unlink()
    two.hosts.connect("b")
    two.assert_finishes(unbroken)
    assert len(two.job.status["restarts"]) == 1


@slow
def test_a_head_that_is_killed_and_started_again_keeps_its_worker(cluster, unbroken):
    two = cluster({"restarts": 1})
    hold = two.run_until(3)
    two.hosts.kill_processes("a")
    hold.unlink()
    two.start("a")
    two.assert_finishes(unbroken)
    assert two.job.status["restarts"] == ["1 of 1, after step 3: the head, a, was started again while the job ran"]


@slow
@with_and_without_overlap
def test_restarts_get_past_a_killed_rank_and_a_killed_engine(cluster, unbroken, overlap):
    two = cluster(overlap | {"restarts": 2})
    job, second_hold = two.job, two.hold_after(5)
    first_hold = two.run_until(3)
    kill_all(job.trainer_ranks())
    first_hold.unlink()
    job.wait_for_step(5, *two.scripts.values())
    kill_all(job.processes("engines.transformers"))
    wait_for(lambda: "restart 2 of 2" in two.scripts["a"].text, "the second restart")
    second_hold.unlink()
    two.assert_finishes(unbroken)
    assert re.search(r"trainer rank 0 on a died.*engine 0 on b was killed", two.scripts["a"].text, re.DOTALL)


@slow
@pytest.mark.parametrize(
    "changes",
    [{}, {"cluster.devices_per_node": 2, "train.devices": 3}],
    ids=["a role each", "trainer on both"],
)
def test_two_hosts_learn_what_one_does(cluster, unbroken, changes):
    two = cluster(changes)
    two.start("a", "b")
    two.assert_succeeds()
    assert_same_learning(two.job.metrics, unbroken.job.metrics)


@slow
def test_a_worker_never_starts(cluster):
    two = cluster({"cluster.join_timeout": 30})
    two.start("a")
    cause = r"b did not join within cluster.join_timeout \(30 s\)"
    two.assert_fails(cause, a=cause)


def test_the_head_never_starts(cluster):
    two = cluster({"cluster.join_timeout": 2})
    two.start("b")
    two.assert_fails(None, b="the head, a, did not answer")
    assert not two.job.output.exists()


@slow
@with_and_without_overlap
def test_a_workers_host_dies(cluster, unbroken, overlap):
    two = cluster(overlap)
    two.run_until(3)
    two.hosts.power_off("b")
    two.assert_fails(r"\bb has been silent", a=r"\bb has been silent.*set `restarts`")
    two.hosts.connect("b")
    two.assert_resumes(unbroken)


@slow
@with_and_without_overlap
def test_the_heads_host_dies_and_its_lock_blocks_no_one(cluster, unbroken, overlap):
    two = cluster(overlap)
    two.run_until(3)
    two.hosts.power_off("a")
    two.assert_fails("exited without writing a status .* the head, a", b="the head, a, has been silent")
    two.hosts.connect("a")
    two.assert_resumes(unbroken)


@slow
@with_and_without_overlap
def test_the_network_is_cut(cluster, unbroken, overlap):
    two = cluster(overlap)
    two.run_until(3)
    two.hosts.cut("b")
    silence = r"\bb has been silent"
    two.assert_fails(silence, a=silence, b="the head, a, has been silent")
    two.hosts.connect("b")
    two.assert_resumes(unbroken)


@slow
@with_and_without_overlap
def test_a_trainer_rank_is_killed(cluster, unbroken, overlap):
    two = cluster(overlap | {"cluster.devices_per_node": 2, "train.devices": 3})
    hold = two.run_until(3)
    kill_all(set(two.job.trainer_ranks()) & set(two.hosts.processes("b")))
    hold.unlink()
    two.assert_both_say("trainer rank 2 on b died")
    two.assert_resumes(unbroken)


@slow
@with_and_without_overlap
def test_an_engine_is_killed(cluster, unbroken, overlap):
    two = cluster(overlap)
    two.run_until(3)
    kill_all(two.job.processes("engines.transformers"))
    two.assert_both_say(r"engine 0 on b was killed .* The end of .*engine-0.log:\n  \| ")
    two.assert_resumes(unbroken)


@slow
@with_and_without_overlap
@pytest.mark.parametrize("culprit", ["engine", "hook"])
def test_something_hangs(cluster, unbroken, culprit, overlap):
    two = cluster(overlap | {"stall_timeout": 45})
    hold = two.run_until(3)
    if culprit == "engine":
        os.kill(two.job.processes("engines.transformers")[0], signal.SIGSTOP)
        hold.unlink()
    in_hook = r"stall_timeout \(45 s\).*hooks.score, on .*rows.jsonl, \w+ \d+.*, on a"
    two.assert_both_say("engine 0 on b hangs" if culprit == "engine" else in_hook)
    two.assert_resumes(unbroken)


@slow
@with_and_without_overlap
def test_the_disk_fills_during_a_save(cluster, unbroken, overlap):
    """The head keeps its checkpoints on a file system that has room for one and a half."""
    two = cluster(overlap)
    small = two.job.output / "checkpoints"
    small.mkdir(parents=True)
    script = 'mount -t tmpfs -o size=1800k none "$0" && "$@"; code=$?; cp -r "$0" kept; exit $code'
    two.hold = two.hold_after(3)
    two.start("b")
    two.start("a", wrapper=["unshare", "--mount", "sh", "-c", script, small])
    two.job.wait_for_step(3, *two.scripts.values())
    two.fault_at = time.monotonic()
    two.hold.unlink()
    two.assert_both_say("trainer rank 0 on a.*No space left on device")
    shutil.copytree(two.job.folder / "kept", small, dirs_exist_ok=True)
    assert os.listdir(small) == ["step-2"]
    two.assert_resumes(unbroken)


def test_a_port_is_taken(cluster):
    two = cluster()
    port = two.job.keys["cluster.ports.base"] + 100
    code = f"import socket, time; s = socket.create_server(('', {port})); print(flush=True); time.sleep(600)"
    with subprocess.Popen([*two.hosts.wrapper("b"), sys.executable, "-c", code], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            two.start("a", "b")
            two.assert_both_say(rf"(?s)\bb\b.*{port}.*taken")
            assert other.poll() is None
        finally:
            other.kill()


def test_the_tokens_differ(cluster):
    two = cluster()
    two.start("a")
    two.start("b", token="beef" * 16)
    two.assert_both_say("b has another RAY_AUTH_TOKEN than a")


def test_the_token_is_missing(cluster):
    two = cluster()
    two.start("a", "b", token="")
    two.assert_fails(None, a="needs the same RAY_AUTH_TOKEN", b="needs the same RAY_AUTH_TOKEN")


def test_the_nodes_hold_different_compilations(cluster):
    two = cluster()
    two.start("b")
    wait_for(lambda: "waiting for the head" in two.scripts["b"].text, "b to read its folder")
    two.job.compile({"seed": 5})
    two.start("a")
    two.assert_both_say("b holds another compilation of the job than a")


@slow
def test_the_output_is_not_shared(cluster):
    two = cluster({"cluster.join_timeout": 12})
    two.job.output.mkdir(parents=True)
    two.start("a")
    two.start(
        "b",
        wrapper=["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', two.job.output],
    )
    two.assert_both_say("b does not see what a writes")


@slow
@with_and_without_overlap
def test_weights_that_are_not_finite_are_never_sent_or_saved(cluster, overlap):
    """The resumed job's reference model is broken, so the loss of its first update is NaN."""
    two = cluster(overlap | {"train.steps": 2})
    two.start("a", "b")
    two.assert_succeeds()
    broken = shutil.copytree(two.job.inputs / "model", two.job.inputs / "broken")
    weights = load_file(broken / "model.safetensors")
    save_file(weights | {"model.norm.weight": torch.full([64], torch.nan)}, broken / "model.safetensors")
    two.job.compile({"train.steps": 6, "model.reference": broken, "algorithm.kl_loss_coef": 0.1})
    hold = two.job.hold_after(2)
    two.start("b")
    two.start("a", wrapper=["sh", "-c", 'exec "$0" --accept-changes'])
    two.job.wait_for_step(2, *two.scripts.values())
    two.fault_at = time.monotonic()
    hold.unlink()
    two.assert_both_say("the update is not finite")
    assert [line["step"] for line in two.job.metrics] == [1, 2]
    two.assert_checkpoint_is_whole(2)


@slow
def test_repeated_stops_on_a_worker_save_and_end_both(cluster):
    two = cluster()
    two.run_until(3)
    two.scripts["b"].process.send_signal(signal.SIGHUP)
    stops = [two.job.start(node="b", script="stop.sh", wrapper=two.hosts.wrapper("b")) for _ in range(2)]
    assert all("has stopped on b" in stop.assert_succeeds().text for stop in stops)
    two.assert_both_say(r"b lost its terminal \(SIGHUP\); step 3 is saved")
    assert "waiting for: " in two.scripts["b"].text
    two.assert_checkpoint_is_whole(3)


@slow
def test_under_nohup_only_a_stop_ends_the_job_and_stop_now_saves_nothing(cluster):
    two = cluster()
    two.run_until(3, wrapper=["nohup"])
    for script in two.scripts.values():
        script.process.send_signal(signal.SIGHUP)
    two.job.start("--now", node="b", script="stop.sh", wrapper=two.hosts.wrapper("b")).assert_succeeds()
    cause = r"b was interrupted \(Ctrl-C or SIGINT\)"
    two.assert_fails(cause, a=f"{cause}; step 3 is lost", b=cause)
    two.assert_checkpoint_is_whole(2)
