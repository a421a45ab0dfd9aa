"""cluster.sh on two hosts, each with a Docker engine. A shell on the host takes the place of ssh."""

import shlex
import subprocess

import pytest

from tests.containers.engine import Engine
from tests.containers.test_job import ContainedJob
from tests.support.jobs import ENVIRONMENT, Script

pytestmark = [pytest.mark.heavy, pytest.mark.slow]


def connect(hosts):
    ends = [f"name eth0 netns {engine.daemon.pid}" for engine in hosts.values()]
    subprocess.run(["ip", "link", "add", *" type veth peer ".join(ends).split()], check=True)
    for address, engine in hosts.items():
        command = f"ip address add {address}/24 dev eth0 && ip link set eth0 up"
        subprocess.run(["nsenter", "--target", str(engine.daemon.pid), "--net", "sh", "-c", command], check=True)


def login_script(hosts, folder):
    def shell_on(engine):
        variables = [f"{name}={value}" for name, value in (engine.env | {"HOME": folder}).items()]
        return shlex.join([*engine.as_user(folder), "env", "-i", *variables, "bash", "-s"])

    return "".join(f'[[ $* != *" {address} "* ]] || exec {shell_on(engine)}\n' for address, engine in hosts.items())


def test_it_checks_starts_and_stops_each_nodes_container(engine, folder):
    with Engine() as second:
        connect(hosts := {"10.79.0.1": engine, "10.79.0.2": second})
        nodes = [{"name": name, "address": address} for name, address in zip("ab", hosts, strict=True)]
        job = ContainedJob(engine, folder, {"cluster.nodes": nodes, "cluster.devices_per_node": 1, "train.steps": 6})
        (folder / "ssh").write_text(login_script(hosts, folder))
        script, env = folder / "generated/tiny/cluster.sh", ENVIRONMENT | {"VIME_SSH": f"bash {folder}/ssh"}

        job.hold_after(1)
        job.wait_for_step(1, start := Script([script, "start"], folder, env))
        assert (len(engine.containers()), len(second.containers())) == (1, 1)
        Script([script, "stop"], folder, env).assert_succeeds()
        assert engine.containers() + second.containers() == []
        assert start.wait() == 1 and "step 1 is saved" in start.text
