"""Whole jobs with tools, and with the `openai` client and OpenAI's Agents SDK as they come from PyPI."""

import json
import shutil
import sys
from collections import defaultdict

import pyarrow.parquet
import pytest

from tests.support.chat import FUNCTIONS, make_chat_model
from tests.support.jobs import assert_same_learning, wait_for

pytestmark = pytest.mark.heavy

KINDS = {"blocking", "blocking_stream", "async", "sdk", "sdk_stream"}
AGENT = {"rollout.agent": {"function": "real_agents.run", "processes": 2}}
VLLM = {"rollout.backend": "vllm"}


@pytest.fixture
def chat_workspace(workspace):
    def make(changes):
        job = workspace()
        shutil.rmtree(job.inputs / "model")
        make_chat_model(job.inputs / "model", "qwen3", calls_tools=True)
        keys = {
            "python_path": [str(FUNCTIONS), str(job.inputs)],
            "reward": {"function": "real_agents.score"},
            "rollout.prompts_per_step": 2,
            "rollout.samples_per_prompt": 5,
            "rollout.max_response_tokens": 64,
            "rollout.max_context_tokens": 1536,
        }
        (job.inputs / "eval.jsonl").write_text('{"prompt": "9+9=?"}\n{"prompt": "8+9=?"}\n')
        evaluation = {"data": {"held": str(job.inputs / "eval.jsonl")}, "samples_per_prompt": 5, "every": 3}
        job.compile(keys | {"eval": evaluation | {"at_start": False}} | changes)
        return job

    return make


def saved(job, pattern):
    files = sorted((job.output / "rollouts").glob(pattern))
    return [row for file in files for row in pyarrow.parquet.read_table(file).to_pylist()]


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({}, id="transformers"),
        pytest.param(VLLM, id="vllm", marks=pytest.mark.slow),
        pytest.param({"train.overlap": 2}, id="transformers, overlap", marks=pytest.mark.slow),
        pytest.param(VLLM | {"train.overlap": 2}, id="vllm, overlap", marks=pytest.mark.slow),
    ],
)
def test_real_agents_train_and_are_evaluated(chat_workspace, changes):
    job = chat_workspace(AGENT | changes)
    job.start().assert_succeeds()
    assert [line["step"] for line in job.metrics] == [1, 2, 3]
    assert max(line["logprob_gap"] for line in job.metrics[: 1 if "train.overlap" in changes else 3]) < 1e-3
    assert all(line["grad_norm"] > 0 and line["turns"] > 2 and line["tool_calls"] > 1 for line in job.metrics)
    assert job.metrics[-1]["eval/held/turns"] > 2

    trained, roles = saved(job, "step-*"), defaultdict(set)
    for row in trained:
        roles[json.loads(row["metadata"])["kind"]] |= {message["role"] for message in json.loads(row["conversation"])}
    assert {kind for kind in roles if "tool" in roles[kind]} == KINDS
    assert {json.loads(row["metadata"])["kind"] for row in trained if row["branch_cause"]} == {"async"}
    assert {json.loads(row["metadata"])["kind"] for row in saved(job, "eval-*")} == KINDS
    assert job.processes() == []

    assert job.vime("report", job.output, "-o", "report.html").returncode == 0
    page = (job.folder / "report.html").read_text()
    assert 'data-role="tool"' in page and "→ add(" in page and "it has the same messages as call 2" in page


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, VLLM], ids=["transformers", "vllm"])
def test_tools_train_and_a_resume_repeats_the_run(chat_workspace, changes):
    tools = {"rollout.tools": ["toolbox.add"], "rollout.max_turns": 4, "checkpoint": {"every": 1, "keep": 3}}
    job = chat_workspace(tools | changes)
    job.start().assert_succeeds()
    unbroken = job.metrics
    assert all(line["logprob_gap"] < 1e-3 and line["branches"] == 1 for line in unbroken)
    assert all(line["tool_calls"] > 0 and line["turns"] > 1 and line["tool_errors"] == 0 for line in unbroken)
    job.start("--from-step", "1").assert_succeeds()
    assert_same_learning(job.metrics, unbroken)

    job.compile({"rollout.max_turns": 2, "train.steps": 4})
    refused = job.start()
    assert refused.wait() and "rollout.max_turns: 4 -> 2" in refused.text


@pytest.mark.slow
def test_a_stop_ends_command_agents_that_hang(chat_workspace):
    job = chat_workspace({"rollout.agent": {"command": [sys.executable, str(FUNCTIONS / "plain_agent.py")]}})
    row = {"prompt": "1+1=", "act": "hang", "folder": str(job.folder)}
    (job.inputs / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    script = job.start()
    wait_for(lambda: len(job.processes("sleep 1000")) == 10, "the agents")
    variables = json.loads((job.folder / "record.json").read_text())["env"]
    assert not [name for name in variables if name.startswith(("RAY_", "VIME_"))]
    job.start(script="stop.sh").assert_succeeds()
    script.wait()
    assert (job.status["state"], job.processes()) == ("stopped", [])
