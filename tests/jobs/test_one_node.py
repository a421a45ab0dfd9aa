"""A tiny job from its spec to its model, through the generated scripts, on real Ray."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import termios
import threading
from pathlib import Path

import pytest
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.jobs import assert_same_learning, wait_for
from tests.support.parity import largest_difference

pytestmark = pytest.mark.heavy

METRICS = {
    *(
        "step",
        "reward",
        "loss",
        "grad_norm",
        "lr",
        "entropy",
        "kl",
        "clip_fraction",
        "logprob_gap",
        "flat_groups",
    ),
    *(
        "response_tokens",
        "truncated",
        "peak_memory_bytes",
        "step_seconds",
        "rollout_seconds",
        "train_seconds",
    ),
    "sync_seconds",
    "tokens_per_second",
}


def test_every_step_has_its_metrics_and_a_log_line(unbroken):
    metrics = unbroken.job.metrics
    assert [line["step"] for line in metrics] == [1, 2, 3, 4, 5, 6]
    assert all(line.keys() >= METRICS and line["grad_norm"] > 0 for line in metrics)
    for log in (unbroken.script.text, (unbroken.job.output / "logs/job.log").read_text()):
        assert re.findall(r"step (\d)/6  reward", log) == list("123456")


def test_the_engine_keeps_up_with_the_trainer(unbroken):
    assert max(line["logprob_gap"] for line in unbroken.job.metrics) < 1e-5


@pytest.mark.slow
def test_the_gap_grows_when_sync_is_broken(workspace):
    job = workspace({"reward": {"function": "hooks.score_and_break_sync"}, "checkpoint": False})
    job.start().assert_succeeds()
    first, second, third = (line["logprob_gap"] for line in job.metrics)
    assert first < 1e-5
    assert 0.01 < second < third
    assert not (job.output / "checkpoints").exists()


def test_the_output_holds_what_the_readme_says(unbroken):
    output = unbroken.job.output
    assert (unbroken.job.status["state"], unbroken.job.status["step"]) == ("succeeded", 6)
    assert sorted(path.name for path in (output / "checkpoints").iterdir()) == ["step-4", "step-6"]
    assert sorted(path.name for path in (output / "logs").iterdir()) == [
        "engine-0.log",
        "job.log",
        "local.log",
    ]
    sample = json.loads((output / "samples/step-1.jsonl").read_text().splitlines()[0])
    assert re.fullmatch(r"u:\d\+\d=\?\na:", sample["prompt"])
    assert sample.keys() >= {"response", "reward", "label"}


def test_the_model_loads_in_plain_transformers_and_has_changed(unbroken):
    job = unbroken.job
    model, info = AutoModelForCausalLM.from_pretrained(job.output / "model", output_loading_info=True)
    assert not info["missing_keys"]
    assert AutoTokenizer.from_pretrained(job.output / "model").chat_template
    trained = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    assert largest_difference(trained, load_file(job.inputs / "model/model.safetensors")) > 1e-3


def test_it_connects_to_nothing_but_loopback(unbroken):
    addresses = set(re.findall(r'connect\(.*(?:inet_addr\(|AF_INET6, )"([^"]+)"', unbroken.trace))
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_it_leaves_no_process_and_no_scratch_folder(unbroken):
    assert unbroken.left == []
    assert not Path(re.search(r"/tmp/vime-\w+", unbroken.trace)[0]).exists()


def test_awkward_text_arrives_unchanged_and_nothing_in_it_runs(unbroken):
    seen = json.loads((unbroken.job.folder / "environment.json").read_text())
    assert seen == {
        "AWKWARD": unbroken.awkward,
        "AS_TYPED": "010",
        "OMP_NUM_THREADS": "1",
        "A_SECRET": unbroken.secret,
        "HOME": os.path.expanduser("~"),
    }
    assert not list(unbroken.job.folder.rglob("ran"))
    assert '/touch"' not in unbroken.trace


def test_a_secret_is_in_no_file_and_on_no_command_line(unbroken):
    files = [path for path in unbroken.job.folder.rglob("*") if path.is_file()]
    assert [path.name for path in files if unbroken.secret.encode() in path.read_bytes()] == ["environment.json"]


def test_a_finished_job_says_so_and_touches_nothing(unbroken):
    before = unbroken.job.snapshot()
    assert "already finished" in unbroken.job.start().assert_succeeds().text
    assert unbroken.job.vime("run", "job.yaml").returncode == 0
    assert unbroken.job.snapshot() == before


def test_a_change_to_what_is_learnt_is_refused_and_touches_nothing(unbroken):
    before = unbroken.job.snapshot()
    result = unbroken.job.vime("run", "job.yaml", "--set", "train.steps=9", "--set", "train.optimizer.lr=0.5")
    assert result.returncode == 1
    assert "train.optimizer.lr: 0.002 -> 0.5" in result.stderr
    assert unbroken.job.snapshot() == before


def test_a_reward_that_raises_fails_the_job_with_the_function_and_the_row(workspace):
    job = workspace({"data.shuffle": False, "train.steps": 9})
    (job.folder / "raise").touch()
    script = job.start()
    assert script.wait() == 1
    assert re.search(r"hooks\.score failed on .*rows\.jsonl, \w+ 18: ValueError: no sevens", script.last_lines)
    assert "Traceback" not in script.text
    assert (job.status["state"], job.status["step"]) == ("failed", 4)
    assert job.processes() == []


def test_a_terminal_shows_a_bar_and_ctrl_c_leaves_nothing(workspace):
    job = workspace({"train.steps": 1000})
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    script, screen = job.start(stream=theirs), bytearray()
    os.close(theirs)

    def read_screen():
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while data := terminal.read(4096):
                screen.extend(data)

    reader = threading.Thread(target=read_screen, daemon=True)
    reader.start()
    wait_for(lambda: re.search(rb"\rstep \d+/1000 .* \d+:\d\d left, reward 0\.\d\d", screen), "the bar")
    script.process.send_signal(signal.SIGINT)
    assert script.wait() == 1
    reader.join(30)
    assert b"grad_norm" not in screen
    ending = rb"tiny stopped: local was interrupted \(Ctrl-C or SIGINT\); steps? [-\d]+ \w+ lost, and [^\n]*\r\n\Z"
    assert re.search(ending, screen)
    assert job.status["state"] == "stopped"
    assert job.processes() == []


def test_stop_saves_and_the_next_start_repeats_the_unbroken_run(workspace, unbroken):
    """Detached and decoupled at first; then colocated on two ranks, since where a job runs may change."""
    job = workspace({"train.steps": 6})
    hold = job.hold_after(3)
    job.start("--detach").assert_succeeds()
    job.wait_for_step(3)
    second = job.start()
    assert second.wait() == 1
    assert "already running" in second.text
    assert "running" in job.vime("status", job.output).stdout

    job.start(script="stop.sh").assert_succeeds()
    assert job.processes() == []
    assert job.status["state"] == "stopped"
    assert [path.name for path in (job.output / "checkpoints").iterdir()] == ["step-3"]
    assert "not running" in job.start(script="stop.sh").assert_succeeds().text

    hold.unlink()
    job.compile({"placement": "colocated", "rollout.devices": 2})
    assert "resuming from step 3" in job.start().assert_succeeds().text
    assert "resuming from step 3" in (job.output / "logs/job.log").read_text()
    assert_same_learning(job.metrics, unbroken.job.metrics)


@pytest.mark.slow
def test_a_failed_evaluation_loses_neither_the_checkpoint_before_it_nor_its_line(workspace, unbroken):
    job = workspace({"train.steps": 6, "checkpoint.every": 2})
    judged = {
        "path": str(job.inputs / "rows.jsonl"),
        "reward": {"function": "hooks.fail_once_a_checkpoint_exists"},
    }
    job.compile({"eval.data.sums": judged, "eval.every": 2})
    (job.folder / "raise-in-eval").touch()
    assert job.start().wait() == 1
    assert [line["step"] for line in job.metrics] == [0, 1]
    (job.folder / "raise-in-eval").unlink()
    script = job.start(stream=subprocess.PIPE)
    wait_for(lambda: b"resuming from step 2" in script.process.stderr.readline(), "the resume")
    script.process.stderr.close()  # as when an ssh connection drops
    assert script.wait() == 0
    assert [line["step"] for line in job.metrics if line.get("eval/sums")] == [0, 2, 4, 6]
    trained = [{key: value for key, value in line.items() if not key.startswith("eval/")} for line in job.metrics]
    assert_same_learning(trained[1:], unbroken.job.metrics)


@pytest.mark.slow
def test_overlap_is_one_step_stale_and_resumes_as_it_would_have_gone_on(workspace, unbroken):
    whole, stopped = (workspace({"train.steps": 6, "train.overlap": True}) for _ in range(2))
    whole.start().assert_succeeds()
    first, *later = (line["logprob_gap"] for line in whole.metrics)
    assert first < 1e-5 < 0.01 < min(later)
    assert ["lookahead_seconds" in line for line in whole.metrics] == [True] * 5 + [False]
    uncorrected = {"correction_weight": 1, "correction_clip_fraction": 0}
    assert_same_learning(whole.metrics[:1], [unbroken.job.metrics[0] | uncorrected])

    hold, script = stopped.hold_after(2), stopped.start()
    stopped.wait_for_step(2, script)
    script.process.terminate()
    wait_for(lambda: "saving and stopping" in script.text, "the stop")
    hold.unlink()
    assert script.wait() == 1
    assert re.search("resuming from step [2-5]", stopped.start().assert_succeeds().text)
    assert_same_learning(stopped.metrics, whole.metrics)


@pytest.mark.slow
def test_a_stop_keeps_the_update_even_if_the_overlapping_rollout_never_ends(workspace):
    job = workspace({"train.steps": 6, "train.overlap": True})
    hold, script = job.hold_after(2), job.start()
    job.wait_for_step(2, script)
    wait_for((job.folder / "held").exists, "the rollout of step 4")
    script.process.terminate()
    assert script.wait() == 1
    assert re.search("step 3 is saved.*drawn anew", script.last_lines)
    hold.unlink()
    job.start().assert_succeeds()
    assert [line["step"] for line in job.metrics] == [1, 2, 3, 4, 5, 6]
    assert [line["logprob_gap"] < 1e-5 for line in job.metrics] == [True, False, False, True, False, False]
    assert all(line["peak_memory_bytes"] and line["step_seconds"] for line in job.metrics)
