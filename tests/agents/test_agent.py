"""Functions and commands as agents: their rewards, their failures, and what they leave behind."""

import asyncio
import json
import os
import re
import sys

import psutil
import pytest

from tests.support.chat import FUNCTIONS, call, converse
from vime.runtime.rollout import generate_hook
from vime.runtime.rollout.agents import conversation
from vime.runtime.sample import Sample
from vime.runtime.system.errors import JobError
from vime.runtime.system.processes import is_alive

pytestmark = pytest.mark.heavy

FUNCTION = {"function": "plain_agent.run"}
COMMAND = {"command": [sys.executable, str(FUNCTIONS / "plain_agent.py")]}
BOTH = pytest.mark.parametrize("agent", [FUNCTION, COMMAND], ids=["function", "command"])


@pytest.fixture(autouse=True)
def _no_process_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize("agent", [FUNCTION, COMMAND, {"function": "plain_agent.run_blocking_in_async"}])
@pytest.mark.parametrize(
    ("returns", "reward", "parts"), [(None, 1, {}), (0.25, 0.25, {}), ({"reward": -1, "steps": 2}, -1, {"steps": 2})]
)
def test_it_gives_a_reward_or_has_its_last_reply_scored(job_with, agent, returns, reward, parts):
    [[sample]], _ = converse(job_with({"rollout.agent": agent}, returns=returns), ["3", "no, 2"])
    assert (sample.reward, sample.reward_parts, sample.response) == (reward, parts, "no, 2")
    assert sample.counts["turns"] == 2
    assert sample.metadata == ({"model": "tiny"} if "function" in agent else {})


@pytest.mark.parametrize(("prints", "reward"), [('{"answer": 5}', 1), (json.dumps({"reward": 0.5}, indent=2), 0.5)])
def test_what_a_command_prints_last(job_with, prints, reward):
    [[sample]], _ = converse(job_with({"rollout.agent": COMMAND}, prints=prints), ["2"])
    assert sample.reward == reward


def test_a_task_that_an_episode_leaves_does_not_call_in_the_next(job_with):
    episodes, _ = converse(
        job_with({"rollout.agent": {"function": "plain_agent.leave_a_task", "processes": 1}}), ["2"], count=2
    )
    assert [sample.counts["turns"] for episode in episodes for sample in episode] == [2, 2]


@BOTH
def test_each_call_is_booked_to_its_own_episode(job_with, agent):
    episodes, _ = converse(job_with({"rollout.agent": agent | {"processes": 3}}), list("abcdefghijkl"), count=6)
    assert [sample.index for [sample] in episodes] == list(range(6))
    replies = [message["content"] for [sample] in episodes for message in sample.conversation[1::2]]
    assert sorted(replies) == list("abcdefghijkl")


FAILURES = {
    "hang": "was killed on .*row 1, at its timeout of 3 s",
    "raise": "KeyError: 'oops'",
    "segfault": "signal 11",
    "never call": "without a reply from the model; make it call",
}


@BOTH
@pytest.mark.parametrize("action", FAILURES)
def test_a_failure_scores_on_error_and_ends_its_processes(job_with, tmp_path, agent, action):
    settings = agent | {"timeout": 3 if action == "hang" else 60, "on_error": -2}
    [[sample]], _ = converse(job_with({"rollout.agent": settings}, act=action, folder=str(tmp_path)), ["2"])
    assert (sample.reward, sample.status) == (-2, Sample.Status.FAILED)
    assert re.search(FAILURES[action], sample.reward_error)
    assert bool(sample.response_length) == (action != "never call")
    assert ("| a line on stderr" in sample.reward_error) == (agent is COMMAND and action != "never call")
    assert not any(map(is_alive, json.loads((tmp_path / "record.json").read_text())["pids"]))


@pytest.mark.parametrize(
    ("changes", "row", "error"),
    [
        ({"rollout.agent": FUNCTION}, {"act": "raise"}, r"plain_agent\.py:\d+\)\nTo score such .*on_error"),
        ({"rollout.agent": FUNCTION}, {"act": "mishandle overflow"}, "KeyError: 'oops'"),
        ({"rollout.agent": COMMAND}, {"act": "mishandle overflow"}, "KeyError: 'oops'"),
        ({"rollout.agent": FUNCTION}, {"returns": "42"}, "gave the reward '42' .*it must be a finite number"),
        ({"rollout.agent": COMMAND}, {"prints": "{'reward': 1}"}, "which is not valid JSON"),
        ({"rollout.agent": FUNCTION, "reward": "agent"}, {"label": None}, "the agent has given no reward"),
        ({"rollout.agent": FUNCTION, "reward": "agent"}, {"act": "overflow"}, "refused: This model's maximum context"),
    ],
)
def test_by_default_a_failure_ends_the_job(job_with, changes, row, error):
    with pytest.raises(JobError, match=error):
        converse(job_with(changes, **row), ["2"])


def test_on_error_does_not_hide_an_agent_that_always_fails(job_with):
    job = job_with({"rollout.agent": COMMAND | {"on_error": 0}, "rollout.prompts_per_step": 1}, act="raise")
    with pytest.raises(JobError, match="has failed on 4 samples in a row"):
        converse(job, ["2"], count=4)


@BOTH
@pytest.mark.parametrize("action", ["overflow", "overflow before another call"])
def test_an_agent_that_dies_of_a_full_context_is_truncated_and_scored(job_with, agent, action):
    [[sample]], _ = converse(job_with({"rollout.agent": agent}, act=action), ["2"])
    assert sample.metadata == ({"model": "tiny"} if agent is FUNCTION else {})
    assert (sample.reward, sample.status, sample.reward_error) == (1, Sample.Status.TRUNCATED, None)


def test_an_agent_that_calls_without_an_end_is_stopped(job_with, monkeypatch):
    monkeypatch.setattr(conversation, "MAX_CALLS", 5)
    [episode], _ = converse(job_with({"rollout.agent": FUNCTION | {"on_error": 0}}, act="loop"), ["2"])
    assert episode[0].counts["turns"] == 5 and "may call the model 5 times" in episode[0].reward_error


def test_waiting_for_the_model_does_not_count_towards_the_timeout(job_with):
    async def slow(prompt):
        await asyncio.sleep(4)
        return "2"

    [[sample]], _ = converse(job_with({"rollout.agent": FUNCTION | {"timeout": 3}}), [slow, "2"])
    assert sample.reward == 1


def test_a_failure_of_the_engines_is_not_the_agents(job_with):
    async def broken(prompt):
        raise JobError("the engine is broken")

    with pytest.raises(JobError, match=r"^the engine is broken$"):
        converse(job_with({"rollout.agent": FUNCTION | {"on_error": 0}}), [broken])


def test_a_command_gets_only_the_secrets_that_the_spec_names(job_with, tmp_path, monkeypatch):
    shell = ["RAY_AUTH_TOKEN", "VIME_ENGINE_SECRET", "HF_TOKEN", "ANY_NAME", "http_proxy", "OPENAI_API_KEY"]
    for name in [*shell, "SEARCH_KEY", "MODE"]:
        monkeypatch.setenv(name, f"value of {name}")
    changes = {"rollout.agent": COMMAND, "secrets": ["SEARCH_KEY", "RAY_AUTH_TOKEN"], "env.MODE": "value of MODE"}
    converse(job_with(changes, folder=str(tmp_path)), ["2"])
    record = json.loads((tmp_path / "record.json").read_text())
    assert {name for name, value in record["env"].items() if "value of" in value} == {"SEARCH_KEY", "MODE"}
    assert (record["env"]["OPENAI_MODEL"], record["env"]["PATH"]) == ("tiny", os.environ["PATH"])
    assert not any(map(is_alive, record["pids"]))


@pytest.mark.parametrize(
    ("agent", "error"),
    [
        ({"function": "plain_agent.takes_one"}, r"make it take \(sample, endpoint\)"),
        ({"function": "absent.run"}, "cannot import the agent absent.run"),
        ({"command": ["no-such-program"]}, "no-such-program is not on PATH"),
        ({"command": ["sh", "absent.sh"]}, "there is no absent.sh"),
    ],
)
def test_an_agent_that_cannot_start_is_refused_before_any_episode(job_with, monkeypatch, agent, error):
    monkeypatch.syspath_prepend(FUNCTIONS)
    with pytest.raises(JobError, match=error):
        generate_hook(job_with({"rollout.agent": agent}))


@pytest.mark.parametrize("kind", ["blocking", "blocking_stream", "sdk", "sdk_stream"])
def test_a_tool_loop_of_a_real_client_is_one_sequence(job_with, kind):
    job = job_with({"rollout.agent": {"function": "real_agents.run"}}, "qwen3", kind=kind)
    texts = call("add", b=1, a=2), f"Again.\n{call('add', a=3, b=4)}", "2"
    [[sample]], _ = converse(job, [f"<think>\nhm\n</think>\n\n{text}" for text in texts])
    assert [each["content"] for each in sample.conversation if each["role"] == "tool"] == ["3", "7"]
    assert sample.reward == 1
