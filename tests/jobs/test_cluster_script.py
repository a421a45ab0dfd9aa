"""cluster.sh, through a real sshd on each of two hosts that have names as their addresses."""

import shlex
from pathlib import Path

import pytest

from tests.support.hosts import Hosts
from tests.support.jobs import ENVIRONMENT, Script, assert_same_learning, command_of, kill_all, wait_for
from tests.support.ssh import NAMES, Ssh

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

SECRET = "a 'value' that $is never\nwritten"
WRONG_INTERFACE = [{"name": "a", "address": NAMES["a"]}, {"name": "b", "address": NAMES["b"], "interface": "eth7"}]


class Terminal:
    """Host a sees the generated folder where it is, and host b does not."""

    def __init__(self, job, hosts):
        self.job, self.hosts = job, hosts
        profile = f"cd {shlex.quote(str(job.folder))}\n"
        self.ssh = Ssh(hosts, job.folder.with_name("ssh"), profile, hidden={"b": job.folder / "generated"})

    def run(self, *words):
        env = ENVIRONMENT | {"VIME_SSH": self.ssh.command, "A_SECRET": SECRET}
        env["LD_LIBRARY_PATH"] = self.ssh.env["LD_LIBRARY_PATH"]
        command = [*self.hosts.wrapper("switch"), self.job.folder / "generated/tiny/cluster.sh", *words]
        return Script(command, self.ssh.folder, env)


@pytest.fixture
def terminal(workspace):
    nodes = [{"name": name, "address": host} for name, host in NAMES.items()]
    keys = {"cluster.nodes": nodes, "cluster.devices_per_node": 1, "train.steps": 6, "checkpoint": {"every": 2}}
    with Hosts() as hosts:
        yield Terminal(workspace(keys | {"secrets": ["A_SECRET"]}), hosts)


def test_a_job_outlives_its_connection_stops_and_resumes(terminal, unbroken):
    job, hosts = terminal.job, terminal.hosts
    hold = job.hold_after(3)
    start = terminal.run("start")
    job.wait_for_step(3, start)
    assert [path.name for path in terminal.ssh.folder.glob("*/.vime/*/*/job.json")] == ["job.json"]
    variables = [Path(f"/proc/{pid}/environ").read_text().split("\0") for pid in job.processes("supervisor start")]
    [token] = {entry.partition("=")[2] for env in variables for entry in env if entry.startswith("RAY_AUTH_TOKEN=")}
    assert len(token) == 64 and [f"A_SECRET={SECRET}" in env for env in variables] == [True, True]
    commands = "".join(command_of(pid) for host in ("a", "b", "switch") for pid in hosts.processes(host))
    assert token not in commands and "never" not in commands

    again = terminal.run("start")
    assert again.wait() == 1 and "nothing was started" in again.text
    wait_for(lambda: "step 3/6" in start.text, "the head's lines")
    kill_all(pid for pid in hosts.processes("switch") if "bash -l -s" in command_of(pid))
    assert start.wait() == 255 and "the job goes on" in start.text
    status = terminal.run("status").assert_succeeds()
    assert "a: running: " in status.text and "b: running: " in status.text

    terminal.run("stop").assert_succeeds()
    wait_for(lambda: not job.processes(), "the nodes to be empty", deadline=10)
    status = terminal.run("status")
    assert status.wait() == 1 and "a: ended: vime: tiny stopped" in status.text
    hold.unlink()
    assert "resuming from step 3" in terminal.run("start").assert_succeeds().text
    assert_same_learning(job.metrics, unbroken.job.metrics)
    assert job.processes() == []


def test_the_flags_are_passed_on_and_the_exit_status_is_the_jobs(terminal):
    job = terminal.job
    hold = job.hold_after(1)
    assert "the job goes on" in terminal.run("start", "--detach").assert_succeeds().text
    job.wait_for_step(1)
    terminal.run("stop").assert_succeeds()
    job.compile({"train.optimizer.lr": 0.5})
    refused = terminal.run("start")
    assert refused.wait() == 1 and "train.optimizer.lr" in refused.text
    assert job.processes() == []

    start = terminal.run("start", "--fresh")
    job.wait_for_step(1, start)
    kill_all(job.trainer_ranks())
    hold.unlink()
    assert start.wait() == 1 and "tiny failed: trainer rank 0 on a" in start.text
    assert job.processes() == []


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda terminal: terminal.hosts.cut("b"), "b: ssh: connect to host 10.77.0.2"),
        (lambda terminal: terminal.ssh.refuse_logins("b"), "Permission denied"),
        (lambda terminal: terminal.job.compile({"cluster.nodes": WRONG_INTERFACE}), "eth7"),
    ],
    ids=["unreachable", "refused login", "failed check"],
)
def test_a_node_that_is_not_ready_is_named_and_nothing_starts(terminal, fault, cause):
    fault(terminal)
    start = terminal.run("start")
    assert start.wait() == 1
    assert cause in start.text and start.text.endswith("these are not ready: b\n"), start.text
    assert terminal.job.processes() == [] and terminal.job.status == {}
