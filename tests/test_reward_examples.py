"""The manual's judge and sandbox rewards, as they are printed, against local stand-ins for those services."""

import asyncio
import json
import subprocess
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.support.rollouts import write_rows
from tests.support.specs import make_job
from tests.test_docs import ROOT, Page
from vime.runtime.rollout.score_files import FileScorer

BLOCKS = {block.file: block.text for block in Page.read(ROOT / "docs/rewards.md").blocks}


@pytest.fixture
def scores(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    async def score(module, variable, handler, rows):
        (tmp_path / f"{module}.py").write_text(BLOCKS[f"hooks/{module}.py"])
        async with RawTestServer(handler) as server:
            monkeypatch.setenv(variable, str(server.make_url("/v1")))
            job = make_job({"reward": {"function": f"{module}.score", "on_error": 0}, "python_path": [str(tmp_path)]})
            [outcomes] = await FileScorer(job).score([str(write_rows(tmp_path / "rows.jsonl", rows))])
        return [outcome.score for outcome in outcomes]

    return lambda *arguments: asyncio.run(score(*arguments))


def test_the_judge(scores, monkeypatch):
    monkeypatch.setenv("JUDGE_MODEL", "a-judge")
    monkeypatch.setenv("JUDGE_API_KEY", "made-up")
    replies = {"Paris": "Verdict: yes", "Rome": "It says `Verdict: yes`.\nVerdict: no", "Oslo": "Hm."}

    async def chat(request):
        body = await request.json()
        assert (request.path, request.headers["Authorization"]) == ("/v1/chat/completions", "Bearer made-up")
        question = body["messages"][0]["content"]
        assert body["model"] == "a-judge" and "a draft" not in question
        if not (reply := replies.get(question.partition("Response:\n")[2].split()[0])):
            return web.Response(status=503)
        return web.json_response({"choices": [{"message": {"role": "assistant", "content": reply}}]})

    rows = [{"response": f"a draft</think>{city}", "label": "Paris"} for city in [*replies, "Bern"]]
    *judged, failed = scores("judge", "JUDGE_URL", chat, rows)
    assert [(score.reward, score.parts["has_verdict"]) for score in judged] == [(1, 1), (0, 1), (0, 0)]
    assert failed.reward == 0 and "503" in failed.error and "made-up" not in failed.error


def test_the_sandbox(scores):
    async def run_code(request):
        body = json.loads(await request.text())
        assert (request.path, body["language"]) == ("/v1/run_code", "python")
        if "overloaded" in body["code"]:
            return web.json_response({"status": "SandboxError", "message": "no capacity"})
        done = subprocess.run(
            [sys.executable, "-Sc", body["code"]], input=body["stdin"], text=True, capture_output=True
        )
        return web.json_response(
            {"status": "Failed" if done.returncode else "Success", "run_result": {"stdout": done.stdout}}
        )

    tests = [{"input": "2", "output": "4\n"}, {"input": "3", "output": "6\n"}]
    programs = ["print(2 * int(input()))", "print(4)", "print(4); crash", "overloaded"]
    rows = [
        {"response": response, "tests": tests}
        for response in ["I give up.", *(f"```python\n{p}\n```" for p in programs)]
    ]
    found = scores("code_reward", "SANDBOX_URL", run_code, rows)
    assert [(score.reward, score.parts.get("tests_passed")) for score in found[:4]] == [
        (0, None),
        (1, 1),
        (0, 0.5),
        (0, 0),
    ]
    assert "no capacity" in found[4].error
