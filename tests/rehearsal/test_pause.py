"""The check of a pause with requests in flight, on a real vLLM."""

import contextlib

import pytest

from tests.support.specs import make_job
from tests.support.vllm import PROMPT, serving, weights_of
from vime.rehearsal.on_device.hook import Drawn
from vime.rehearsal.on_device.pause import generate_across_a_pause
from vime.rehearsal.on_device.plain_update import load_plain
from vime.rehearsal.on_device.trials import compare_paused
from vime.runtime.engines.pool import EnginePool
from vime.runtime.system.errors import JobError

pytestmark = [pytest.mark.heavy, pytest.mark.slow]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    changes = {"rollout.max_response_tokens": 128, "env.OMP_NUM_THREADS": "1"}
    with serving(tmp_path_factory.mktemp("pause"), changes=changes) as servers:
        yield servers


def check(servers):
    replies = servers.run(lambda pool: generate_across_a_pause(pool, PROMPT, {"max_tokens": 128, "temperature": 1.0}))
    fields = {"is_evaluation": True, "group": 0, "reward": 0}
    drawn = [Drawn(**fields, tokens=PROMPT + reply.tokens, log_probs=reply.log_probs) for reply in replies]
    return compare_paused(make_job(), drawn, load_plain(servers.first_model))


def test_held_responses_go_on_as_if_nothing_had_happened(servers):
    assert check(servers).difference < 1e-4


def test_a_pause_that_holds_nothing_fails(servers, monkeypatch):
    monkeypatch.setattr(EnginePool, "paused", lambda pool: contextlib.nullcontext())
    with pytest.raises(JobError, match="engine 0 on local went on generating while it was paused"):
        check(servers)


def test_a_pause_that_spoils_the_rest_of_the_responses_fails(servers, monkeypatch):
    paused, other = EnginePool.paused, weights_of(servers.new_model())

    @contextlib.asynccontextmanager
    async def pause_and_spoil(pool):
        monkeypatch.setattr(EnginePool, "paused", paused)
        async with pool.updating(1):
            servers.send(other)
            yield

    monkeypatch.setattr(EnginePool, "paused", pause_and_spoil)
    try:
        assert not check(servers).passes
    finally:
        servers.update(weights_of(servers.first_model))
