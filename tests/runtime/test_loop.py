"""The training loop in one process: its order, overlap, stops, crashes and checkpoints."""

import asyncio
import json
import random
import threading
import time
from contextlib import suppress

import pytest

from tests.support.loop import LoopJob, faulty, learnt, rows_by_step, slow_trainer, staleness_by_step, stopping_at
from tests.support.models import make_model
from tests.support.rollouts import write_rows
from vime.runtime.output.checkpoints.lookahead import load_lookahead
from vime.runtime.rollout import scheduler
from vime.runtime.system.environment import PROGRESS_FILE, SCRATCH_VARIABLE
from vime.runtime.system.errors import CrashError, JobError

ALL_ROWS = [[2 * step] * 2 + [2 * step + 1] * 2 for step in range(20)]  # two samples of each
EVAL_ROWS = [{"prompt": f"{n}+1=", "label": n} for n in (100, 101)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def job(model, tmp_path):
    def make(changes=None, name="job"):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        return LoopJob(model, folder, changes)

    return make


@pytest.fixture
def eval_keys(tmp_path):
    return {"eval": {"data": {"held": str(write_rows(tmp_path / "eval.jsonl", EVAL_ROWS))}, "every": 2}}


@pytest.fixture
def progress(tmp_path, monkeypatch):
    """The file from which the supervisor learns what a job hangs in."""
    monkeypatch.setenv(SCRATCH_VARIABLE, str(tmp_path))
    return tmp_path / PROGRESS_FILE


@pytest.mark.parametrize(
    ("overlap", "staleness"), [(False, [0] * 6), (True, [0] + [1] * 5), (3, [0, 1, 2, 3, 3, 3]), (9, [*range(6)])]
)
def test_generation_runs_as_far_ahead_as_overlap_allows_and_never_past_the_last_step(job, overlap, staleness):
    run = job({"train.overlap": overlap})
    assert run.start(slow_trainer).state == "succeeded"
    assert rows_by_step(run.model) == ALL_ROWS[:6]
    assert staleness_by_step(run.model) == [line["staleness"] for line in run.metrics] == staleness
    assert len(run.cluster.named("score")) == 6 * 4
    assert ["lookahead_seconds" in line for line in run.metrics] == [overlap is True] * 5 + [False]


@pytest.mark.parametrize(("overlap", "versions"), [(1, [1, 1, 1]), (2, [0, 2, 2])])
def test_weights_change_during_a_slow_request_only_above_one_step_of_overlap(job, overlap, versions):
    async def on(cluster, name, *details):
        is_slow = (name, *details) == ("token", 4) and cluster.events.count(("token", 4)) in (3, 4)  # second tokens
        await asyncio.sleep(1000 if is_slow else {"train": 100, "token": 1}.get(name, 0))

    run = job({"train.overlap": overlap})
    run.start(on)
    assert run.model[2][:2] == [[4, versions]] * 2


def test_a_large_steps_text_comes_through_a_checkpoint(job):
    run = job({"rollout.prompts_per_step": 40, "train.steps": 2, "train.overlap": True, "checkpoint.every": 1})
    run.start(stopping_at("train", 1))
    groups = load_lookahead(run.output.checkpoint(1), version=0)
    assert [group[0][0].sample.response for group in groups] == ["777"] * 40
    run.start()
    saved = [json.loads(line) for line in (run.output.samples / "step-2.jsonl").read_text().splitlines()]
    assert [(row["prompt"], row["response"]) for row in saved] == [(f"u:{n}+1=\na:", "777") for n in (0, 0, 1, 1)]
    assert rows_by_step(run.model) == [sorted([*range(40)] * 2)] * 2


def test_later_steps_are_generated_while_a_slow_sample_holds_its_step_and_it_is_not_dropped(job):
    async def on(cluster, name, *details):
        await asyncio.sleep(1000 if name == "score" and details[0] == 0 else 0)

    run = job({"train.overlap": 2})
    run.start(on)
    before_training = run.cluster.events[: run.cluster.events.index(("train", 1))]
    assert {event[1] for event in before_training if event[0] == "score"} == set(range(6))
    assert rows_by_step(run.model) == ALL_ROWS[:6]


def test_an_evaluation_sees_one_version_of_the_weights_while_training_samples_are_in_flight(job, eval_keys):
    async def on(cluster, name, *_):
        await asyncio.sleep({"train": 1, "token": 10}.get(name, 0))

    run = job({"train.overlap": 4, "eval": eval_keys["eval"] | {"max_response_tokens": 3, "samples_per_prompt": 1}})
    run.start(on)
    seen = [versions for _, row, versions in run.cluster.named("score") if row >= 100]
    assert seen == [[step] * 3 for step in (0, 2, 4, 6) for _ in EVAL_ROWS]
    assert [line["step"] for line in run.metrics if "eval/held" in line] == [0, 2, 4, 6]


def test_an_evaluation_does_not_wait_for_the_queue_of_the_steps_ahead(job, eval_keys):
    async def on(cluster, name, *_):
        await asyncio.sleep(10 if name == "token" else 0)

    settings = eval_keys["eval"] | {"at_start": False, "every": 1, "samples_per_prompt": 1}
    run = job({"train.overlap": 4, "eval": settings, "checkpoint": False})
    run.start(on, capacity=1)
    rows = [row for _, row, _ in run.cluster.named("score")]
    assert max(rows.index(100), rows.index(101)) < rows.index(5)  # rows up to 9 were queued before them


def test_the_stream_and_the_evaluation_share_one_limit_on_running_episodes(job, eval_keys, monkeypatch):
    monkeypatch.setattr(scheduler, "EPISODES_PER_ENGINE", 3)
    running = [0]

    async def on(cluster, name, *_):
        if name == "score":
            running.append(running[-1] + 1)
            await asyncio.sleep(10)
            running.append(running[-1] - 1)

    job({"train.overlap": 4, **eval_keys}).start(on)
    assert max(running) == 6


def test_colocated_roles_never_use_the_devices_at_once(job, eval_keys):
    run = job({"placement": "colocated", **eval_keys})
    run.start()
    trainer, engines = "everything", set()  # what each has on the devices
    for name, detail, *_ in run.cluster.events:
        if name == "keep":
            trainer = detail
        elif name == "post" and detail.startswith(("/sleep", "/wake_up")):
            engines = engines | {detail.partition("=")[2]} if "wake" in detail else set()
        assert not (trainer == "everything" and engines) and not (trainer != "nothing" and "kv_cache" in engines)
        if name in ("train", "model"):
            assert trainer == "everything"
        elif name == "send":
            assert (trainer, engines) == ("weights", {"weights"})
        elif name in ("token", "probe"):
            assert engines == {"weights", "kv_cache"}
    assert staleness_by_step(run.model) == [0] * 6


def test_a_checkpoint_is_written_while_the_next_step_generates_and_appears_only_when_whole(job):
    run, has_generated, seen = job(), threading.Event(), []

    async def on(cluster, name, detail, *_):
        if (name, detail) == ("save", 2):
            assert has_generated.wait(60)
            seen.append(run.checkpoints)
        elif (name, detail) == ("score", 5):
            has_generated.set()
        elif (name, detail) == ("train", 3):
            seen.append(run.checkpoints)

    run.start(on)
    assert seen == [[], [2]]
    assert [line["step"] for line in run.metrics if "save_seconds" in line] == [3, 5, 6]
    assert run.checkpoints[-1] == 6


def test_a_hook_that_blocks_the_driver_does_not_hold_a_checkpoint_up_and_is_blamed(job, progress):
    run, is_blocked = job(), threading.Event()

    async def on(cluster, name, detail, *_):
        if name == "save":
            assert is_blocked.wait(60)
        elif (name, detail) == ("score", 4):
            is_blocked.set()
            for _ in range(6000):
                if run.checkpoints and "reward" in progress.read_text():
                    break
                time.sleep(0.01)
            raise JobError(f"blocked until there was {run.checkpoints}, in {progress.read_text()}")

    with pytest.raises(JobError, match=r"until there was \[2\], in the reward, on .*row 5"):
        run.start(on)


def test_a_job_that_fails_completes_the_checkpoint_that_it_is_writing(job):
    run, has_failed = job(), threading.Event()

    async def on(cluster, name, detail, *_):
        if name == "save":
            assert has_failed.wait(60)
            await asyncio.sleep(0.2)
        elif (name, detail) == ("score", 4):
            has_failed.set()
            raise JobError("the judge is down")

    with pytest.raises(JobError, match="the judge is down"):
        run.start(on)
    assert run.checkpoints == [2]


def test_a_stop_completes_its_checkpoint_even_if_an_engine_dies_meanwhile(job):
    async def on(cluster, *event):
        if event == ("save", 3):
            cluster.task.get_loop().call_soon_threadsafe(cluster.task.cancel)
            await asyncio.sleep(0.2)
        await stopping_at("train", 3)(cluster, *event)

    run = job()
    with pytest.raises(asyncio.CancelledError):
        run.start(on)
    assert run.checkpoints == [2, 3]


@pytest.mark.parametrize(
    ("overlap", "hanging", "blamed"),
    [(4, ("train", 1), "the training of step 1"), (0, ("save", 2), "saving a checkpoint")],
)
def test_a_hang_of_the_trainer_is_named_although_episodes_report_later(job, progress, overlap, hanging, blamed):
    run, seen = job({"train.overlap": overlap}), []

    async def on(cluster, *event):
        if event == hanging:
            while len(cluster.named("score")) < 4 * (3 + overlap // 2):
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.5)
            seen.append(progress.read_text())
        elif event[0] == "token":
            await asyncio.sleep(event[1])

    run.start(on)
    assert seen == [blamed]


def test_a_checkpoint_that_fails_fails_the_job_and_leaves_the_earlier_one(job):
    async def on(cluster, *event):
        if event == ("save", 4):
            raise JobError("No space left on device")

    run = job()
    with pytest.raises(JobError, match="No space"):
        run.start(on)
    assert (run.checkpoints, run.cluster.named("train")[-1]) == ([2], ("train", 4))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("event", "saved"), [(("train", 3), 3), (("send", 2), 2), (("score", 100, [4] * 3), 4)])
def test_a_stopped_job_resumes_to_exactly_what_an_unbroken_one_gives(job, eval_keys, overlap, event, saved):
    keys = {"train.overlap": overlap, "eval": eval_keys["eval"] | {"max_response_tokens": 3}}
    whole, broken = job(keys, "whole"), job(keys, "broken")
    whole.start(slow_trainer)
    verdict = broken.start(stopping_at(*event))
    assert verdict.reason == f"step {saved} is saved, and starting the job again resumes there"
    assert broken.start(slow_trainer).state == "succeeded"
    assert learnt(broken) == learnt(whole)


def test_a_stop_gives_up_on_a_lookahead_that_hangs_and_says_so(job):
    async def on(cluster, *event):
        if event == ("token", 6):
            await asyncio.Event().wait()
        await stopping_at("train", 3)(cluster, *event)

    run = job({"train.overlap": True})
    assert run.start(on).reason.endswith("resumes there, with the next step's samples drawn anew")
    run.start()
    assert (rows_by_step(run.model), staleness_by_step(run.model)) == (ALL_ROWS[:6], [0, 1, 1, 0, 1, 1])
    assert [line["step"] for line in run.metrics] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(("changes", "event"), [({}, ("token", 0)), ({"checkpoint": False}, ("train", 3))])
def test_a_stop_with_no_trained_step_or_no_checkpoints_saves_nothing(job, changes, event):
    run = job(changes)
    verdict = run.start(stopping_at(*event))
    assert (verdict.state, verdict.reason, run.checkpoints) == ("stopped", "nothing was saved", [])


@pytest.mark.parametrize(("before", "after"), [(True, 4), (4, True), (True, False)])
def test_a_resume_with_another_overlap_keeps_each_row_once(job, before, after):
    job({"train.overlap": before}).start(stopping_at("train", 3))
    run = job({"train.overlap": after})
    run.start(slow_trainer, flags=["--accept-changes"])
    assert rows_by_step(run.model) == ALL_ROWS[:6]
    assert max(staleness_by_step(run.model)[3:]) <= after


def test_a_failure_in_a_step_far_ahead_ends_the_job_without_waiting_for_the_steps_before_it(job):
    async def on(cluster, name, detail, *_):
        if name == "score" and detail == 9:
            raise ValueError("no nines")
        await asyncio.sleep(1000 if name == "score" else 0)

    run = job({"train.overlap": 4})
    with pytest.raises(JobError, match="row 10: ValueError: no nines"):
        run.start(on)
    assert run.cluster.named("train") == []


@pytest.mark.parametrize("seed", range(36))
def test_with_any_delays_stops_and_crashes_each_row_is_trained_once_and_no_sample_is_too_old(job, seed):
    rng, overlap = random.Random(seed), seed % 6

    run = job({"train.overlap": overlap, "train.steps": 12, "checkpoint.every": rng.randint(1, 4)})
    for _ in range(rng.randint(1, 5)):
        with suppress(CrashError):
            run.start(faulty(rng, rng.randrange(200), is_stop=rng.random() < 0.5))
    assert run.start(faulty(rng, 1e9, is_stop=False)).state == "succeeded"
    assert rows_by_step(run.model) == ALL_ROWS[:12]
    assert [line["step"] for line in run.metrics] == list(range(1, 13))
    for actual, line in zip(staleness_by_step(run.model), run.metrics, strict=True):
        assert actual <= line["staleness"] <= overlap
