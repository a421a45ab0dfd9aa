"""A node's checks, and the head with a stand-in for Ray, over real sockets on loopback."""

import json
import signal
import socket
import subprocess
import sys
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.ranks import free_port
from tests.support.specs import make_job_file
from tests.support.storage import Stall
from vime.runtime.supervisor import command, head, protocol
from vime.runtime.supervisor.config import NodeConfig
from vime.runtime.supervisor.control import StopRequest
from vime.runtime.supervisor.roster import Roster
from vime.runtime.supervisor.runner import NodeRunner
from vime.runtime.system import records, storage
from vime.runtime.system.environment import proxy_exemptions
from vime.runtime.system.errors import JobError
from vime.runtime.system.network import free_port_block
from vime.runtime.system.verdict import Verdict, leave_verdict

NODES = [{"name": "a", "address": "192.0.2.1"}, {"name": "b", "address": "192.0.2.2"}]


def config_of(changes):
    return NodeConfig({"job.json": make_job_file(changes).to_json().encode()})


@pytest.fixture
def roster():
    config = config_of({"cluster.nodes": NODES})
    config.ports["supervisor"] = free_port()
    roster = Roster(config, "token", "attempt")
    roster.announce(round="first")
    yield roster
    roster.publish(Verdict("failed", "the test is over"), patience=0)


def call(roster, token="token", **changes):
    state = protocol.WorkerState("b", roster.config.digest, process="1", round="first", has_joined=True)
    address = ("127.0.0.1", roster.config.ports["supervisor"])
    return protocol.exchange("127.0.0.1", address, token, replace(state, **changes))


def test_a_stranger_cannot_end_the_job(roster):
    assert roster.missing() == ["b"]
    assert call(roster).verdict is None
    assert "another compilation" in call(roster, node="of-another-job", digest="other").verdict.reason
    with pytest.raises(protocol.WrongToken):
        call(roster, token="other", verdict=Verdict("failed", "forged"))
    roster.require_health()
    assert roster.missing() == []


def test_a_worker_that_is_started_again_ends_the_round(roster):
    call(roster)
    call(roster, process="2", has_joined=False)
    with pytest.raises(JobError, match="b was started again"):
        roster.require_health()


def test_an_output_root_that_is_a_file_is_refused_and_not_owned():
    output = Path(__file__, "job")
    with pytest.raises(JobError, match="check output_root"):
        records.lock_output(output)
    assert not records.owns(output, "attempt")


@pytest.fixture
def runner(monkeypatch):
    """It leaves pytest's signals and other children alone."""
    monkeypatch.setattr("vime.runtime.supervisor.runner.StopRequest", lambda name: None)
    monkeypatch.setattr("vime.runtime.supervisor.runner.end_descendants", lambda: None)
    monkeypatch.setattr("vime.runtime.supervisor.runner.reap_orphans", lambda: None)
    config = config_of({"secrets": ["A_KEY"], "cluster.ports.base": free_port_block()})
    with closing(NodeRunner(config, [], None)) as runner:
        yield runner


def test_without_doctor_a_node_checks_its_secrets_and_ports(runner, monkeypatch):
    with pytest.raises(JobError, match="secrets name A_KEY"):
        runner.check(None, lambda: None)
    monkeypatch.setenv("A_KEY", "set")
    runner.check(None, lambda: None)
    with (
        socket.create_server(("127.0.0.1", runner.config.ports["ray"])),
        pytest.raises(JobError, match=r"ray\) is taken"),
    ):
        runner.check(None, lambda: None)


def test_what_doctor_lets_pass_is_not_refused_again(runner):
    """Or VIME_DOCTOR_IGNORE could not get a job past those checks."""
    with socket.create_server(("127.0.0.1", runner.config.ports["ray"])):
        runner.check([sys.executable, "-c", ""], lambda: None)


@pytest.fixture
def leader(runner, tmp_path, monkeypatch):
    """A head without Ray, whose driver is a few lines of bash."""
    runner.config.output = tmp_path / "my runs/tiny"
    runner.log = runner.config.output / "logs/local.log"
    runner.stop_request = SimpleNamespace(reason=None, is_urgent=False)
    for name in ("check", "start_ray"):
        monkeypatch.setattr(runner, name, lambda *_: None)

    def with_driver(script):
        programs = replace(command._bundled_programs(runner), prepare=["true"], driver=["bash", "-c", script])
        return head.Head(runner, programs, [])

    return with_driver


@pytest.mark.parametrize(("saving", "reason"), [(100, "asked; saved"), (200, "asked; nothing was saved, as the job")])
def test_the_time_to_save_counts_from_the_stop(leader, runner, monkeypatch, saving, reason):
    """In simulated time. At the stop, the driver has already been silent for longer than it gets to save."""
    leading, clock, stop_at = leader("true"), SimpleNamespace(now=0), 250

    def poll():
        records.update_status(runner.config.output, state="running")
        clock.now += 50
        if clock.now <= stop_at + saving:
            return None
        leave_verdict(runner.job_file, Verdict("stopped", "saved"))
        return 0

    monkeypatch.setattr(head, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(runner, "spawn_logged", lambda *_: SimpleNamespace(poll=poll, returncode=0))
    monkeypatch.setattr(leading.roster, "stop_reason", lambda: "asked" if clock.now >= stop_at else None)
    ending = leading.run()
    assert ending.reason.startswith(reason)
    assert ("no checkpoint" in ending.reason) == (saving == 200)


@pytest.mark.parametrize(
    ("saved", "done", "told"),
    [
        ([90, 150], 153, "steps 151-153 are lost, and the next start resumes from step 150"),
        ([150], 151, "step 151 is lost, and the next start resumes from step 150"),
        ([150], 150, "the next start resumes from step 150"),
        ([], 3, "steps 1-3 are lost, and there is no checkpoint to resume from"),
    ],
)
def test_a_stop_at_once_says_what_is_lost(leader, runner, saved, done, told):
    leading, output = leader("true"), runner.config.output
    for name in [*(f"step-{step}" for step in saved), ".step-153.partial"]:
        (output / "checkpoints" / name).mkdir(parents=True)
    records.update_status(output, step=done)
    runner.start_ray = lambda watch: vars(runner.stop_request).update(reason="interrupted", is_urgent=True) or watch()
    assert leading.run().reason == f"interrupted; {told}"
    assert storage.read_json(output / records.STATUS)["reason"] == f"interrupted; {told}"


def test_a_detached_start_names_its_output_and_a_command_that_works(leader, runner, capsys):
    runner._release = lambda: None
    leader("true").run()
    said = capsys.readouterr().err
    assert f"results go to {runner.config.output}\n" in said
    assert f"`vime status '{runner.config.output}'`" in said


def test_a_stop_does_not_wait_for_a_job_that_is_still_loading(leader, monkeypatch):
    leading = leader("true")
    monkeypatch.setattr(leading.roster, "stop_reason", lambda: leading.driver and "asked")
    monkeypatch.setattr(leading.runner, "spawn_logged", lambda *_: SimpleNamespace(poll=lambda: None))
    assert leading.run().reason == "asked; there is no checkpoint to resume from"


@pytest.mark.parametrize(
    ("numbers", "is_urgent"),
    [
        ([signal.SIGTERM, signal.SIGTERM], False),
        ([signal.SIGHUP, signal.SIGHUP, signal.SIGTERM], False),
        ([signal.SIGTERM, signal.SIGINT], True),
        ([signal.SIGINT, signal.SIGHUP], True),
    ],
)
def test_only_ctrl_c_stops_without_saving(monkeypatch, numbers, is_urgent):
    monkeypatch.setattr(signal, "signal", (handlers := {}).__setitem__)
    monkeypatch.setattr(signal, "getsignal", lambda _: signal.SIG_DFL)
    request = StopRequest("a")
    for number in numbers:
        handlers[number](number, None)
    assert numbers[0].name in request.reason
    assert request.is_urgent == is_urgent


def test_all_that_a_driver_prints_before_it_dies_is_in_the_log_without_secrets(leader, runner, monkeypatch, capfd):
    monkeypatch.setenv("A_KEY", "a-long-secret")
    leader("printf 'key: a-long'; sleep 0.1; echo -secret; printf 'last words' >&2; exit 3").run()
    log = (runner.config.output / "logs/job.log").read_text()
    assert "key: ***\n" in log and "last words\n" in log
    printed = capfd.readouterr()
    assert (printed.out, printed.err.endswith("last words")) == ("key: a-long-secret\n", True)


def test_a_secret_in_a_hooks_error_is_not_in_the_status(leader, runner, monkeypatch):
    monkeypatch.setenv("A_KEY", "a-long-secret")
    verdict = json.dumps(asdict(Verdict("failed", "401 for url: /judge?key=a-long-secret")))
    leader(f"echo '{verdict}' >{runner.scratch}/verdict.json").run()
    assert storage.read_json(runner.config.output / records.STATUS)["reason"] == "401 for url: /judge?key=***"


def test_a_signal_to_every_process_is_a_stop_and_no_crash(leader, runner, monkeypatch):
    def die_of_it(*_):
        records.update_status(runner.config.output, state="running")
        runner.stop_request.reason = "asked"
        return SimpleNamespace(poll=lambda: True, returncode=-signal.SIGTERM)

    monkeypatch.setattr(runner, "spawn_logged", die_of_it)
    assert leader("true").run().state == "stopped"


def test_the_verdict_outlasts_a_stall(leader, runner, monkeypatch):
    stall, leading = Stall(monkeypatch), leader("exit 3")
    runner.start_ray = lambda _: stall(records.OWNER, 2)
    assert leading.run().reason == "the driver on local exited with code 3"
    assert (stall.times, storage.read_json(runner.config.output / records.STATUS)["state"]) == (0, "failed")


@pytest.mark.parametrize("told", ["a later start has taken over", "has been out of reach"])
def test_a_lost_output_is_named_and_left_alone(leader, runner, monkeypatch, told):
    monkeypatch.setattr(storage, "STORAGE_PATIENCE_SECONDS", 0.05)
    stall, leading, output = Stall(monkeypatch), leader("exit 3"), runner.config.output
    runner.start_ray = lambda _: stall(records.OWNER) if "reach" in told else records.claim(output, "later")
    first, second = leading.run().reason.splitlines()
    assert first == "the driver on local exited with code 3" and told in second
    assert storage.read_json(output / records.STATUS)["state"] == "starting"


def test_a_ray_that_is_slow_to_start_is_not_blamed_on_other_nodes(leader, runner):
    runner.config.join_timeout = -1
    runner.start_ray = lambda watch: watch()
    assert leader("true").run().reason.endswith(f"(-1 s); raise that, or see {runner.log}")


def test_the_traceback_of_a_fault_in_preparing_is_shown(leader, runner, capsys):
    leading, verdict = leader("true"), json.dumps(asdict(Verdict("failed", "see above")))
    prepare = ["bash", "-c", f"echo a traceback; echo '{verdict}' >{runner.scratch}/verdict.json"]
    leading.programs = replace(leading.programs, prepare=prepare)
    assert leading.run().reason == "see above"
    assert "a traceback" in capsys.readouterr().err


def test_orphans_are_reaped_and_a_childs_exit_code_is_kept():
    program = """
import os, time
from vime.runtime.system import processes

processes.adopt_orphans()
child = processes.spawn(["sh", "-c", "sleep 0.1 & exit 3"])
while processes.descendants(os.getpid()):  # zombies count
    processes.reap_orphans()
    time.sleep(0.01)
print(child.wait())
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=60) == b"3\n"


@pytest.mark.parametrize(
    ("env", "exempt"),
    [
        ({}, "127.0.0.1,192.0.2.1"),
        ({"NO_PROXY": "example.com,192.0.2.1"}, "example.com,192.0.2.1,127.0.0.1"),
        ({"no_proxy": "*"}, "*"),  # in a list, Python would take it for a host's name
    ],
)
def test_nodes_are_exempt_from_a_proxy_beside_the_users_hosts(env, exempt):
    assert proxy_exemptions(env, ["127.0.0.1", None, "192.0.2.1"]) == {"no_proxy": exempt, "NO_PROXY": exempt}
