"""A node's checks, and the head's side of the line between supervisors, over real sockets on loopback."""

import json
import socket
import sys
from pathlib import Path

import pytest

from tests.support.ranks import free_port
from tests.support.specs import make_job_file
from vime.runtime.supervisor import link, records
from vime.runtime.supervisor.network import free_port_block
from vime.runtime.supervisor.node import Node
from vime.runtime.supervisor.plan import Plan
from vime.runtime.supervisor.roster import Roster
from vime.runtime.supervisor.verdict import Verdict, failure

NODES = [{"name": "a", "address": "192.0.2.1"}, {"name": "b", "address": "192.0.2.2"}]


@pytest.fixture
def roster():
    compiled = json.loads(make_job_file({"cluster.nodes": NODES}).to_json())
    compiled["layout"]["ports"]["supervisor"] = free_port()
    roster = Roster(Plan("a", {"job.json": b"{}"}, compiled["job"], compiled["layout"]), "token", "attempt")
    roster.order(round=1)
    yield roster
    roster.publish(failure("the test is over"), patience=0)


def call(roster, token="token", **changes):
    report = {"node": "b", "digest": roster.digest, "process": "1", "round": 1, "ready": 1, "ending": None}
    head = ("127.0.0.1", roster.plan.ports["supervisor"])
    return link.exchange("127.0.0.1", head, token, report | {"is_leaving": False} | changes)


def test_a_stranger_cannot_end_the_job(roster):
    assert roster.missing() == ["b"]
    assert call(roster)["verdict"] is None
    assert "another compilation" in call(roster, node="of-another-job", digest="other")["verdict"]["reason"]
    with pytest.raises(link.WrongToken):
        call(roster, token="other", ending=failure("forged").as_dict())
    roster.require_health()
    assert roster.missing() == []


def test_a_worker_that_is_started_again_ends_the_job(roster):
    call(roster)
    call(roster, process="2", ready=0)
    with pytest.raises(Verdict, match="b was started again"):
        roster.require_health()


def test_an_output_root_that_is_a_file_is_refused_and_not_owned():
    output = Path(__file__, "job")
    with pytest.raises(Verdict, match="check output_root"):
        records.lock_output(output)
    assert not records.owns(output, "attempt")


@pytest.fixture
def node(monkeypatch):
    """It leaves pytest's signals and other children alone."""
    monkeypatch.setattr("vime.runtime.supervisor.node.StopRequest", lambda name: None)
    monkeypatch.setattr("vime.runtime.supervisor.node.end_descendants", lambda: None)
    compiled = json.loads(make_job_file({"secrets": ["A_KEY"], "cluster.ports.base": free_port_block()}).to_json())
    with Node(Plan("local", {}, compiled["job"], compiled["layout"]), [], None) as node:
        yield node


def test_without_doctor_a_node_checks_its_secrets_and_ports(node, monkeypatch):
    with pytest.raises(Verdict, match="secrets name A_KEY"):
        node.check(None, lambda: None)
    monkeypatch.setenv("A_KEY", "set")
    node.check(None, lambda: None)
    with socket.create_server(("127.0.0.1", node.plan.ports["ray"])), pytest.raises(Verdict, match=r"\(ray\) is taken"):
        node.check(None, lambda: None)


def test_what_doctor_lets_pass_is_not_refused_again(node):
    """Or VIME_DOCTOR_IGNORE could not get a job past those checks."""
    with socket.create_server(("127.0.0.1", node.plan.ports["ray"])):
        node.check([sys.executable, "-c", ""], lambda: None)
