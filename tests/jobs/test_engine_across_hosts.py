"""Whole jobs whose one vLLM engine has a device on each of two hosts."""

import functools
import re
import time

import pytest

from tests.support.cluster import Cluster, listed_ports
from tests.support.hosts import ADDRESSES, Hosts
from tests.support.jobs import Workspace, assert_same_learning, command_of, kill_all, wait_for

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

JOB = {
    "rollout.backend": "vllm",
    "rollout.devices_per_engine": 2,
    "rollout.expert_parallel": True,
    "rollout.engine_args": {"max_num_seqs": 16},
    "train.steps": 4,
    "checkpoint": {"every": 2},
    "lint.ignore": ["engine-placement"],  # decoupled, host a has two devices, so the engine would fit there
}
# Hosts share no memory, and vLLM decides by /dev/shm whether two workers do.
OWN_MEMORY = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]
FAULT_SECONDS = 50


def job_keys(placement, data_parallel):
    ranks = 2 if placement == "colocated" else 1
    return JOB | {"placement": placement, "train.devices": ranks, "rollout.data_parallel": data_parallel}


@pytest.fixture(scope="module")
def on_one_host(tmp_path_factory):
    """The metrics of the same job on one host."""

    @functools.cache
    def run(placement, data_parallel):
        keys = job_keys(placement, data_parallel) | {"cluster.devices_per_node": 2 if placement == "colocated" else 3}
        with Workspace(tmp_path_factory.mktemp("one-host"), keys, "qwen3_moe") as job, Hosts(["a"]) as hosts:
            job.start(wrapper=hosts.wrapper("a")).assert_succeeds()
            assert job.processes() == []
            return job.metrics

    return run


@pytest.fixture
def cluster(workspace):
    def make(placement, data_parallel, changes=None):
        devices = {"a": [0] if placement == "colocated" else [0, 1], "b": [0]}
        nodes = [{"name": name, "address": address, "devices": devices[name]} for name, address in ADDRESSES.items()]
        keys = job_keys(placement, data_parallel) | {"cluster.nodes": nodes} | (changes or {})
        return Cluster(workspace(keys, family="qwen3_moe"), hosts)

    with Hosts() as hosts:
        yield make


def assert_named_in_time(two, pattern, survivors):
    two.assert_fails(pattern, **dict.fromkeys(survivors, pattern))
    assert time.monotonic() - two.fault_at < FAULT_SECONDS


def assert_ports_are_listed_and_bound(two):
    readme = (two.job.folder / "generated/tiny/README.md").read_text()
    for name, address in ADDRESSES.items():
        for line in two.hosts.run(name, "ss -Hltnp").splitlines():
            host, _, port = line.split()[3].rpartition(":")
            if "127.0.0.1" not in host and host != "[::1]":
                assert any(int(port) in span for span in listed_ports(readme)), line
                owner = command_of(re.search(r"pid=(\d+)", line)[1])
                assert address in host or "vllm" not in owner.lower(), line


def kill_the_second_process(two):
    """Only vLLM's process on b dies. An idle server on a would go on answering /health."""
    kill_all(pid for pid in two.hosts.processes("b") if "vllm_plugin.serve" in command_of(pid))
    assert_named_in_time(two, r"(?s)engine 0 on b was killed.*engine-0-b\.log", "ab")


def power_off_the_second_host(two):
    two.hosts.power_off("b")
    assert_named_in_time(two, "b has been silent|on b died: its node is down", "a")


@pytest.mark.parametrize(
    ("placement", "data_parallel", "fault"),
    [
        pytest.param("decoupled", 1, kill_the_second_process, id="decoupled-tensor"),
        pytest.param("decoupled", 2, power_off_the_second_host, id="decoupled-data"),
        pytest.param("colocated", 1, power_off_the_second_host, id="colocated-tensor"),
        pytest.param("colocated", 2, kill_the_second_process, id="colocated-data"),
    ],
)
def test_a_fault_is_named_and_the_resumed_job_has_the_one_host_metrics(
    cluster, on_one_host, placement, data_parallel, fault
):
    two = cluster(placement, data_parallel)
    hold = two.run_until(3, wrapper=OWN_MEMORY)
    assert_ports_are_listed_and_bound(two)
    two.fault_at = time.monotonic()
    fault(two)

    hold.unlink()
    two.hosts.connect("b")
    two.start("b", "a", wrapper=OWN_MEMORY)
    two.assert_succeeds()
    assert "resuming from step 2" in two.scripts["a"].text
    assert_same_learning(two.job.metrics, on_one_host(placement, data_parallel))
    assert all(line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0 for line in two.job.metrics)


def test_a_second_process_that_dies_while_the_engine_starts_is_named(cluster):
    """The first would wait for it until stall_timeout."""
    two = cluster("decoupled", 1)
    two.start("b", "a")
    wait_for(lambda: any("vllm_plugin.serve" in command_of(pid) for pid in two.hosts.processes("b")), "vLLM on b")
    two.fault_at = time.monotonic()
    kill_the_second_process(two)
