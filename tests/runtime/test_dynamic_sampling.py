"""Dynamic sampling in the real loop: which rows a step gets, what is wasted, resumes, and a step that cannot fill."""

import asyncio
import json
import random
import sys
from collections import defaultdict
from contextlib import suppress

import pytest

from tests.support.loop import ROWS, LoopJob, faulty, learnt, rows_by_step, slow_trainer, staleness_by_step, stopping_at
from tests.support.models import make_model
from tests.support.rollouts import write_rows
from vime.runtime.system.errors import CrashError, JobError

VARIED = [row for row in range(40) if row % 5 in (1, 4)]  # the other rows are too easy or too hard


def mixed(sample):
    return sample.index % 2 if sample.label in VARIED else sample.label % 5 == 0


def steps_of(rows, num_steps, size=2):
    return [sorted(2 * (rows * 99)[step * size : (step + 1) * size]) for step in range(num_steps)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def job(model, tmp_path):
    def make(changes=None, name="job", reward=mixed):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        return LoopJob(model, folder, {"algorithm.dynamic_sampling": True} | (changes or {}), reward)

    return make


@pytest.fixture
def filtered_by(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def keys(source):
        (tmp_path / "my_filter.py").write_text(source)
        return {"python_path": [str(tmp_path)], "algorithm.dynamic_sampling": {"function": "my_filter.keep"}}

    yield keys
    sys.modules.pop("my_filter", None)


@pytest.mark.parametrize("overlap", [0, 1, 3])
def test_steps_take_the_varied_groups_in_row_order_however_slow_they_are(job, overlap):
    async def earlier_rows_are_slower(cluster, name, detail, *_):
        await asyncio.sleep(1000 - detail if name == "score" else 0)

    run = job({"train.overlap": overlap})
    run.start(earlier_rows_are_slower)
    assert rows_by_step(run.model) == steps_of(VARIED, 6)
    # Of each five rows, one is always right, two are always wrong, and two are right half the time.
    assert {(line["filtered_groups"], line["flat_groups"], line["reward"]) for line in run.metrics} == {(0.6, 0.6, 0.4)}
    assert max(staleness_by_step(run.model)) <= overlap


@pytest.mark.parametrize("overlap", [0, 1])
def test_a_step_does_not_wait_for_its_surplus_and_the_next_draws_those_rows_with_newer_weights(job, overlap):
    cancelled = []

    async def on(cluster, name, detail, *_):
        if (name, detail) == ("score", 10) and len(cancelled) < 2:
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.append(detail)
        await slow_trainer(cluster, name)

    run = job({"train.overlap": overlap, "train.steps": 3})
    run.start(on)
    assert cancelled == [10, 10]
    assert rows_by_step(run.model) == steps_of(VARIED, 3)
    assert staleness_by_step(run.model) == [0, overlap, overlap]


def test_running_ahead_wastes_no_sample(job):
    run = job({"train.overlap": 2})
    run.start(slow_trainer)
    assert sorted(row for _, row, _ in run.cluster.named("score")) == sorted([*range(30)] * 2)


def test_a_synchronous_step_draws_its_expected_need_at_once_and_wastes_little(job):
    rounds = defaultdict(set)

    async def on(cluster, name, *_):
        if name == "score":
            rounds[len(cluster.weights) + 1].add(asyncio.get_running_loop().time() // 100)
            await asyncio.sleep(100)

    run = job({"rollout.prompts_per_step": 40, "train.steps": 5, "rollout.max_response_tokens": 1})
    run.start(on)
    assert [len(rounds[step]) for step in (2, 3, 4, 5)] == [1] * 4  # step 1 does not know the share yet
    assert len(run.cluster.named("score")) <= 1.15 * 5 * 100 * 2


def test_groups_are_judged_before_the_length_penalty(job, filtered_by):
    keys = filtered_by("seen = []\ndef keep(rewards):\n    seen.extend(rewards)\n    return True")
    run = job(keys | {"algorithm.overlong": {"buffer_tokens": 2}}, reward=lambda sample: 1)
    run.start()
    assert set(sys.modules["my_filter"].seen) == {1}
    assert {(line["reward"], line["length_penalty"]) for line in run.metrics} == {(1, 0.5)}


@pytest.mark.parametrize("overlap", [0, 1])
@pytest.mark.parametrize("length", [{}, {"train.steps": None, "train.epochs": 1, "train.optimizer.schedule": "linear"}])
@pytest.mark.parametrize("event", [("train", 3), ("send", 2)])
def test_a_resume_is_exact(job, overlap, length, event):
    whole, broken = (job({"train.overlap": overlap} | length, name) for name in ("whole", "broken"))
    whole.start(slow_trainer)
    assert broken.start(stopping_at(*event)).state == "stopped"
    broken.start(slow_trainer)
    assert learnt(broken) == learnt(whole)


@pytest.mark.parametrize("overlap", [0, 1, 3])
def test_epochs_count_the_rows_drawn_and_the_schedule_ends_with_them(job, overlap):
    keys = {"train.steps": None, "train.epochs": 2, "train.optimizer": {"schedule": "linear", "lr": 1}}
    run = job(keys | {"train.overlap": overlap, "checkpoint.every": 100})
    assert run.start(slow_trainer).reason.startswith("16 steps are done")
    assert rows_by_step(run.model) == steps_of(VARIED, 16)
    assert [line["lr"] for line in run.metrics] == [1 - step / 16 for step in range(16)]
    assert run.checkpoints == [16]
    assert json.loads((run.output.root / "status.json").read_text())["steps"] == 16
    assert "already finished" in run.start().reason


def test_a_job_of_epochs_that_ends_in_the_middle_of_a_step_fills_it_from_the_next_epoch(job):
    run = job({"train.steps": None, "train.epochs": 1, "rollout.prompts_per_step": 3})
    run.start()
    assert rows_by_step(run.model) == steps_of(VARIED, 6, size=3)
    assert "already finished" in run.start().reason


@pytest.mark.parametrize("keys", [{}, {"train.overlap": 1}, {"train.overlap": 3}, {"placement": "colocated"}])
def test_data_that_has_become_too_easy_ends_the_job_with_the_numbers_and_saves(job, keys):
    def easy_in_the_middle(sample):
        return 1 if 7 <= sample.label < 20 else sample.index % 2

    run = job(keys | {"algorithm.dynamic_sampling": {"max_rounds": 3}}, reward=easy_in_the_middle)
    numbers = "fill step 4: it has kept 1 of 6 prompts, and a step needs 2. Every sample scored 1 for 5 prompts"
    with pytest.raises(JobError, match=f"{numbers}.*use harder data.*max_rounds from 3\nstep 3 is saved") as caught:
        run.start(slow_trainer)
    assert not isinstance(caught.value, CrashError)  # a restart would only repeat it
    assert (run.checkpoints, len(run.model), len(run.metrics)) == ([2, 3], 3, 3)

    mended = job(keys | {"algorithm.dynamic_sampling": {"max_rounds": 8}}, reward=easy_in_the_middle)
    assert mended.start(slow_trainer).state == "succeeded"
    assert rows_by_step(mended.model) == steps_of([*range(7), *range(20, 40)], 6)


def test_without_checkpoints_a_step_that_cannot_fill_still_leaves_the_model(job):
    run = job({"checkpoint": False}, reward=lambda sample: sample.index % 2 if sample.label < 4 else 0)
    with pytest.raises(JobError, match=r"scored 0 for 20 prompts.*\nThe model of step 2 is in"):
        run.start()
    assert len(run.model) == 2


def test_a_filter_that_never_passes_draws_no_more_than_its_limit(job, filtered_by):
    run = job(filtered_by("def keep(rewards): return False") | {"train.overlap": 2})
    with pytest.raises(JobError, match=r"kept 0 of 20 .* group filter my_filter\.keep.*\nnothing was saved"):
        run.start(slow_trainer)
    assert len(run.cluster.named("score")) <= 3 * 20 * 2
    assert not run.output.model.exists()


def test_a_users_filter_sees_whole_samples_and_may_be_async(job, filtered_by):
    source = """
async def keep(args, samples, **kwargs):
    assert args.n_samples_per_prompt == len(samples) and all(each.tokens and each.response for each in samples)
    return samples[0].label % 3 == 0
"""
    run = job(filtered_by(source))
    run.start()
    assert rows_by_step(run.model) == steps_of([*range(0, 40, 3)], 6)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def keep(rewards): return rewards > 0", "gave array.* on .*row 1; return True"),
        ("def keep(rewards): pass", "gave None"),
        ("def keep(rewards): return {}[1]", r"failed on .*KeyError: 1 \(.*my_filter.py:1\)"),
        ("def keep(group): return True", "cannot be called .*'group'.*args, samples, rewards"),
    ],
)
def test_a_wrong_filter_is_named(job, filtered_by, source, message):
    with pytest.raises(JobError, match=f"the group filter my_filter.keep {message}"):
        job(filtered_by(source)).start()


def test_saved_samples_have_their_text_when_steps_do_not_start_at_a_first_prompt(job):
    def reward(sample):
        """Step 1 takes 74 prompts, so step 2 starts with the 35th of a block of 40, which keeps no text."""
        return 0 if sample.label < 17 else sample.index % 2

    run = job({"train.overlap": 2, "rollout.prompts_per_step": 40, "train.steps": 3}, reward=reward)
    run.start()
    for step in (1, 2, 3):
        lines = (run.output.samples / f"step-{step}.jsonl").read_text().splitlines()
        assert [bool(json.loads(line)["response"]) for line in lines] == [True] * 4


@pytest.mark.parametrize("seed", range(16))
def test_with_any_delays_stops_and_crashes_each_varied_row_is_trained_once_and_is_not_too_old(job, seed):
    rng, overlap = random.Random(seed), seed % 4
    run = job({"train.overlap": overlap, "train.steps": 10, "checkpoint.every": rng.randint(1, 4)})
    for _ in range(rng.randint(1, 4)):
        with suppress(CrashError):
            run.start(faulty(rng, rng.randrange(400), is_stop=rng.random() < 0.5))
    assert run.start(faulty(rng, 1e9, is_stop=False)).state == "succeeded"
    assert rows_by_step(run.model) == steps_of(VARIED, 10)
    assert [line["filtered_groups"] for line in run.metrics] == [0.6] * 10
    for actual, line in zip(staleness_by_step(run.model), run.metrics, strict=True):
        assert actual <= line["staleness"] <= overlap


def test_smaller_data_that_leaves_no_step_is_refused_and_more_epochs_go_on(job, tmp_path):
    epochs = {"train.steps": None, "train.epochs": 1}
    (run := job(epochs)).start(stopping_at("train", 5))
    smaller = {"data.path": write_rows(tmp_path / "smaller.jsonl", ROWS[:10])}
    with pytest.raises(JobError, match=r"allows 10 of this data, so no step would be trained; raise train\.epochs"):
        job(epochs | smaller).start(flags=["--accept-changes"])
    job(epochs | smaller | {"train.epochs": 4}).start(flags=["--accept-changes"])
    assert len(run.model) > 5


def test_the_cause_of_an_unfilled_step_is_read_from_groups_that_come_late_in_it(job):
    keys = {"rollout.prompts_per_step": 40, "algorithm.dynamic_sampling": {"max_rounds": 1}}
    with pytest.raises(JobError, match=r"scored 1 for 5 prompts\. Likely cause: every answer is right"):
        job(keys, reward=lambda sample: sample.label >= 35 or sample.index % 2).start()


@pytest.mark.parametrize(("turns", "warnings"), [(1, 0), (2, 1)])
def test_turns_that_together_pass_the_length_penaltys_limit_give_one_warning(job, tmp_path, caplog, turns, warnings):
    source = f"async def generate(args, s, _): return [await args.generate(s) for _ in range({turns})][-1]"
    (tmp_path / f"turns_{turns}.py").write_text(source)
    job(
        {"algorithm.overlong": True, "rollout.generate": f"turns_{turns}.generate", "python_path": [str(tmp_path)]}
    ).start()
    assert caplog.text.count("has 6 tokens from the model over all its turns") == warnings
