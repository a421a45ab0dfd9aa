"""What doctor, a resume, `vime score` and the report make of tools and agents."""

import html
import json
import re

import pytest

from tests.support.chat import ask, converse, user
from tests.support.specs import make_job
from vime.cli.main import main
from vime.runtime.algorithm.columns import sequence_of
from vime.runtime.doctor.base import Site
from vime.runtime.doctor.inputs import check_data, check_hooks
from vime.runtime.output.checkpoints.settings import changed_settings, learning_settings
from vime.runtime.output.metrics import append_metrics
from vime.runtime.output.paths import Output
from vime.runtime.output.report.page import read_runs, render
from vime.runtime.output.rollouts import write_rollouts
from vime.runtime.system.nested import to_json_text
from vime.spec.job_file import JobFile

SCRIPT = "<script>alert(1)</script>"


@pytest.fixture
def saved(job_with):
    """A step with an episode of nine branches and one of a single call."""
    job = job_with(
        {"rollout.agent": {"function": "plain_agent.run"}, "reward": {"function": "toolbox.read_conversation"}}
    )

    async def talk(conversation):
        for number in range(1 if conversation.sample.index else 9):
            await ask(conversation, [user(f"{SCRIPT} {number}")])

    episodes, _ = converse(job, [*["early"] * 9, "last"], talk, count=2)
    context = dict.fromkeys(("row", "metadata"), "{}") | {"origin": "row 1", "messages": "[]"}
    group = [[sequence_of(s, 0, context | {"conversation": to_json_text(s.conversation)}) for s in e] for e in episodes]
    (output := Output.of(job)).rollouts.mkdir(parents=True)
    write_rollouts(output.rollouts_of(1, None), 1, [group])
    append_metrics(output.metrics, {"step": 1, "reward": 1.125})
    (output.root / "job.json").write_text(JobFile.of(job).to_json())
    return job, output


def test_score_gives_each_episode_its_reward_once(saved, tmp_path, capsys):
    job, output = saved
    (spec := tmp_path / "job.yaml").write_text(job.model_dump_json(exclude_none=True))
    capsys.readouterr()
    assert main(["score", str(spec), str(output.rollouts_of(1, None))]) == 0
    assert capsys.readouterr().out.endswith("mean reward 1.125 over 2 rows; saved mean 1.125, 0 changed\n")
    main(["score", str(spec), str(output.rollouts_of(1, None)), "--format", "json"])
    assert [row["reward"] for row in json.loads(capsys.readouterr().out)] == [2.125] * 9 + [0.125]


def test_the_report_shows_every_episode_turn_by_turn_as_text(saved):
    page = render(read_runs([saved[1].root]))
    turns = re.findall(r'data-role="(\w+)"><span>\w+</span><pre dir="auto">\n(.*?)</pre>', page)
    numbers = (0, 1, 2, 0)
    expected = [each for n in numbers for each in (("user", f"{SCRIPT} {n}"), ("assistant", "early"))]
    assert [(role, html.unescape(text)) for role, text in turns] == expected
    assert "Branch 2 of 9, since message 1 (user) differs from that of call 1" in page
    assert "Mean reward 1.1" in page and "<script" not in page


def problems(job):
    site = Site(JobFile.of(job), JobFile.of(job).layout.nodes[0])
    return [(each.severity, each.text) for check in (check_hooks, check_data) for each in check(site)]


@pytest.mark.parametrize(
    ("changes", "template", "found"),
    [
        ({}, "qwen3", None),
        ({}, "smollm2", ("error", "does not describe tools")),
        ({"rollout.tools": ["toolbox.undocumented"]}, "qwen3", ("error", "has no docstring")),
        ({"rollout.max_context_tokens": 100}, "qwen3", ("error", "with the tools' descriptions, the prompt takes")),
        ({"rollout.tools": [], "rollout.agent": {"command": ["absent"]}}, "qwen3", ("error", "absent is not on PATH")),
    ],
)
def test_doctor(job_with, monkeypatch, changes, template, found):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    listed = problems(job_with({"rollout.tools": ["toolbox.add"], "rollout.prompts_per_step": 1} | changes, template))
    assert [(severity, found[1] in text) for severity, text in listed] == ([(found[0], True)] if found else [])


@pytest.mark.parametrize(
    ("agent", "changed"),
    [({"function": "a.run", "timeout": 5, "on_error": 0, "processes": 1}, []), ({"function": "b.run"}, ["a.run"])],
)
def test_a_resume_compares_the_agent_but_not_its_limits(agent, changed):
    before, now = (make_job({"rollout.agent": each}) for each in ({"function": "a.run"}, agent))
    lines = changed_settings(learning_settings(before), learning_settings(now), now)
    assert re.findall(r"a\.run", "".join(lines)) == changed and len(lines) == len(changed)
