"""The head's side of the line between supervisors, over real sockets on loopback."""

import json
from pathlib import Path

import pytest

from tests.support.ranks import free_port
from tests.support.specs import make_job_file
from vime.runtime.supervisor import link, records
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
