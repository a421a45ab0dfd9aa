"""Whole rehearsals."""

import re
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.support.chat import FUNCTIONS
from tests.support.jobs import ENVIRONMENT, ROWS, Script, command_of, kill_all, pids_whose, wait_for
from tests.support.models import make_model
from tests.support.specs import write_spec
from vime.cli.main import main

SPECS = sorted((Path(__file__).parents[2] / "specs").glob("*-*.yaml"))
HOOKS = """
def nothing(args, sample):
    return 0

def word(args, sample):
    return "good"

async def broken(args, sample, sampling_params):
    raise KeyError("no such tool")

def stuck(args, sample):
    import os, time
    from vime.runtime.system.environment import PROGRESS_FILE, SCRATCH_VARIABLE

    os.utime(os.path.join(os.environ[SCRATCH_VARIABLE], PROGRESS_FILE), (0, 0))  # as if long ago
    time.sleep(1000)

def nothing_and_no_sync(args, sample):
    async def skip(handover, version): ...

    from vime.runtime.driver.handover import Handover
    Handover.weights_to_engines = skip
    return 0
"""

pytestmark = pytest.mark.heavy


@pytest.fixture
def spec(tmp_path):
    """A job whose model, data and hooks are all on this machine."""
    (tmp_path / "mine.py").write_text(HOOKS)
    (tmp_path / "rows.jsonl").write_text(ROWS)
    keys = {
        "output_root": tmp_path / "runs",
        "model.path": make_model(tmp_path / "model"),
        "data.path": tmp_path / "rows.jsonl",
        "python_path": [str(tmp_path)],
        "reward": {"function": "mine.nothing"},
    }
    return lambda changes=None: str(write_spec(tmp_path / "job.yaml", keys | (changes or {})))


@pytest.fixture
def start(tmp_path):
    yield lambda *words: Script(["vime", "rehearse", *words], tmp_path, ENVIRONMENT)
    kill_all(pids_whose("cwd", tmp_path))


def assert_leaves_nothing(said, folder):
    assert not Path(re.search(r"rehearsing \S+ in (\S+)", said)[1]).exists()
    assert [command_of(pid) for pid in pids_whose("cwd", folder)] == []
    assert "Traceback" not in said


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "path",
    [pytest.param(path, id=path.stem, marks=() if path.stem == "qwen3-4b" else pytest.mark.slow) for path in SPECS],
)
def test_a_reference_job_rehearses_and_leaves_its_output_alone(tmp_path, start, path):
    (output := tmp_path / "runs" / path.stem).mkdir(parents=True)
    (output / "metrics.jsonl").write_text("the real job's")
    script = start(path, "--set", f"output_root={output.parent}")
    assert script.wait(880) == 0, script.text
    for said in ("step 2/2", "resuming from step 2", "step 3/3", "weight sync", "starting vllm and", "Not known"):
        assert said in script.text
    assert "fsdp for megatron" not in script.text
    assert {file.name: file.read_text() for file in output.iterdir()} == {"metrics.jsonl": "the real job's"}
    assert_leaves_nothing(script.text, tmp_path)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (
            {"rollout.generate": "mine.broken"},
            r"function mine.broken failed on .*rows.jsonl.*no such tool.*mine.py:9",
        ),
        ({"data.prompt_key": "question"}, r"rows.jsonl.*question(?s:.*)data.prompt_key"),
        pytest.param(
            {"reward": {"function": "mine.word"}}, r"mine.word gave the reward 'good'", marks=pytest.mark.slow
        ),
        pytest.param(
            {"rollout.backend": "vllm", "rollout.engine_args": {"max_logprobs": "many"}},
            r"vLLM refuses rollout.engine_args.*max-logprobs",
            marks=pytest.mark.slow,
        ),
        pytest.param({"reward": {"function": "mine.stuck"}}, r"hung in .*mine.stuck", marks=pytest.mark.slow),
    ],
    ids=["hook", "prompt_key", "reward", "engine_args", "hang"],
)
def test_a_mistake_is_named_before_anything_is_launched(tmp_path, spec, capsys, changes, said):
    assert main(["rehearse", spec(changes)]) == 1
    printed = capsys.readouterr().err
    assert re.search(said, printed), printed
    assert "launching" not in printed
    assert_leaves_nothing(printed, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "said"), [(3, "resuming from step 2"), (0, "without a trainer")])
def test_mixed_sources_and_a_reward_in_processes_rehearse_also_to_only_evaluate(tmp_path, spec, start, steps, said):
    rows = str(tmp_path / "rows.jsonl")
    changes = {
        "train.steps": steps,
        "data": {"sources": {"here": rows, "away": "/away/*.parquet"}},
        "reward": {"sum": {"right": "last_number", "own": {"function": "mine.nothing", "processes": 2}}},
        "eval.data.held": {"path": rows, "samples_per_prompt": 8},
        "checkpoint.best": "eval/held/pass@8",
    }
    script = start(spec(changes)).assert_succeeds()
    assert said in script.text and "last_number, mine.nothing: " in script.text
    assert_leaves_nothing(script.text, tmp_path)


@pytest.mark.slow
def test_an_agent_is_rehearsed_on_given_replies_and_its_branch_is_explained(tmp_path, spec, start):
    (tmp_path / "edits.jsonl").write_text('{"prompt": "1+1=", "label": 2, "act": "edit"}\n' * 4)
    (tmp_path / "replies.yaml").write_text("- 007\n")
    changes = {
        "data.path": tmp_path / "edits.jsonl",
        "reward": "last_number",
        "rollout.max_context_tokens": 256,
        "rollout.agent": {"command": [sys.executable, str(FUNCTIONS / "plain_agent.py")]},
    }
    script = start(spec(changes), "--replies", "replies.yaml").assert_succeeds()
    assert "| a:«007<end>»" in script.text
    assert "Branch 2, since the reply to call 1 was edited or left out, at message 2" in script.text
    assert "8 episodes had 16 turns in 16 branches" in script.text
    assert_leaves_nothing(script.text, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "said"), [("tools", "8 tool calls, of which 0 failed"), ("agent", "8 episodes had 16")]
)
def test_the_examples_with_tools_and_an_agent_rehearse(start, name, said):
    folder = SPECS[0].parent
    paths = f"data.path={folder}/data/addition.jsonl", f"python_path=[{folder}/code]"
    script = start(folder / f"{name}.yaml", *(f"--set={each}" for each in paths)).assert_succeeds()
    assert said in " ".join(script.text.split()) and "doctor found no problem" in script.text


def test_an_upstream_job_is_refused_before_anything_is_made(capsys):
    assert main(["rehearse", str(SPECS[0].with_name("qwen3-4b.yaml")), "--set", "runtime=upstream"]) == 1
    printed = capsys.readouterr().err
    assert "--set runtime=bundled" in printed
    assert "rehearsing" not in printed


def test_ctrl_c_leaves_no_process_and_no_file(tmp_path, spec, start):
    def raylets():
        assert script.process.poll() is None, script.text
        return [command for pid in pids_whose("cwd", tmp_path) if "raylet/raylet" in (command := command_of(pid))]

    # A shell's background jobs inherit an ignored SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    script = start(spec())
    signal.signal(signal.SIGINT, before)
    rays_folder = Path(re.search(r"/tmp/vime-[^/]+(?=/ray)", wait_for(raylets, "Ray")[0])[0])
    script.process.send_signal(signal.SIGINT)
    time.sleep(0.01)  # an impatient second one must not cut the clearing short
    script.process.send_signal(signal.SIGINT)
    assert script.wait() == 130
    assert not rays_folder.exists()
    assert_leaves_nothing(script.text, tmp_path)


@pytest.mark.slow
def test_weight_sync_is_proved_although_no_reward_is_earned(tmp_path, spec, start):
    script = start(spec(), "--keep", "kept").assert_succeeds()
    assert "mine.nothing: 16 samples, rewarded from 0 to 0" in script.text
    assert float(re.search(r"would\s+be\s+(\S+)\s+away", script.text)[1]) > 0.05
    assert (tmp_path / "kept/runs/tiny/logs/job.log").exists()


@pytest.mark.slow
def test_engines_that_get_no_weights_fail_the_rehearsal(spec, start):
    script = start(spec({"reward": {"function": "mine.nothing_and_no_sync"}}))
    assert script.wait() == 1
    assert "weight sync does not work" in script.text
