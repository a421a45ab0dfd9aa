"""Sums, choices by a column, named parts, verl's signature and `on_error`, as a rollout applies them."""

import itertools
import os
import sys
from pathlib import Path

import pytest

from tests.support.loop import LoopJob
from tests.support.models import make_model
from tests.support.rollouts import job_on, roll_out, samples_of
from vime.runtime.rewards import functions
from vime.runtime.sample import Sample
from vime.runtime.system.errors import JobError

FUNCTIONS = {"python_path": [str(Path(__file__).with_name("functions"))]}
VERL_ROWS = [
    {
        "data_source": source,
        "prompt": [{"role": "user", "content": "1+1="}],
        "reward_model": {"ground_truth": truth},
        "extra_info": {"index": index},
    }
    for index, (source, truth) in enumerate([("sums", "is 2"), ("words", "2")])
]


def function(name, **settings):
    return {"function": f"several_rewards.{name}", **settings}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def scored(model, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def score(reward, rows=({"prompt": "1+1=", "label": 2},), changes=None, generate=None):
        keys = FUNCTIONS | {"reward": reward, "rollout.samples_per_prompt": 1} | (changes or {})
        return samples_of(roll_out(job_on(model, tmp_path, keys, rows), lambda prompt: "is 2", generate))

    return score


def test_a_sum_weighs_its_parts_and_reports_each_without_its_weight(scored):
    [sample] = scored({"sum": {"right": "last_number", "form": function("parts")}, "weights": {"form": -0.1}})
    assert (sample.reward, sample.reward_parts) == (0.95, {"right": 1, "form": 0.5, "form/is_long": 1})


def test_a_column_chooses_the_reward_also_inside_a_sum(scored):
    rows = [{"prompt": "a", "label": "2", "info": {"kind": kind}} for kind in ("text", 7, True, None)]
    choice = {"by": "info.kind", "cases": {"text": "exact", "7": "last_number", "true": function("parts")}}
    samples = scored({"sum": {"own": choice | {"otherwise": {"sum": {"a": "last_number"}, "weights": {"a": 3}}}}}, rows)
    assert [sample.reward for sample in samples] == [0, 1, 0.5, 3]
    assert [sample.row for sample in samples] == rows


@pytest.mark.parametrize(
    ("reward", "problem"),
    [
        ({"by": "kind", "cases": {"a": "exact"}}, "row 2 has the kind 'b', and the reward has cases only for a; add"),
        ({"by": "knid", "cases": {"a": "exact"}, "otherwise": "exact"}, "row 1 has no column 'knid'"),
        ({"by": "info.tsak", "cases": {"a": "exact"}, "otherwise": "exact"}, "no column 'info.tsak' .* only task;"),
        ({"by": "kind", "cases": {"a": "exact", "b": "gsm8k"}}, "row 2 cannot be scored by gsm8k"),
        (function("no_key"), r"gave {'accuracy': 1} on .*row 1; a map must have the key reward or score"),
        (function("recursive"), r'calls args\.score\(sample\), which calls it again; .*args\.score\(sample, "math"\)'),
        (function("recursive", processes=1), "it needs the engines, which only a job's driver has"),
        (function("needs_more"), "missing a required argument: 'sandbox_url'.*give the rest defaults"),
    ],
)
def test_a_mistake_is_named(scored, reward, problem):
    with pytest.raises(JobError, match=problem):
        scored(reward, [{"prompt": "a", "label": "word", "kind": kind, "info": {"task": "a"}} for kind in "ab"])


@pytest.mark.parametrize("processes", [0, 1])
def test_a_function_can_call_a_built_in_reward(scored, processes):
    async def generate(args, sample, sampling_params):
        sample = await args.generate(sample)
        sample.response = "\\boxed{2}"
        return sample

    assert [sample.reward for sample in scored(function("halved_math", processes=processes), generate=generate)] == [
        0.5
    ]


@pytest.mark.parametrize("settings", [{}, {"processes": 0}])
def test_verls_function_gets_verls_columns_and_runs_in_a_worker_by_default(scored, settings):
    first, second = scored(function("compute_score", **settings), VERL_ROWS)
    assert (first.reward_parts.pop("pid") == os.getpid()) == bool(settings)
    assert (first.reward, first.reward_parts, second.reward) == (2, {"acc": 1, "sums": 1}, 1)
    assert [sample.reward for sample in scored(function("like_verls_gsm8k", **settings), VERL_ROWS)] == [1, 0]


def test_a_worker_has_args_and_its_changes_to_the_sample_come_back(scored):
    [sample] = scored(function("uses_args", processes=1), changes={"rollout.generate_args": {"factor": 10}})
    assert (sample.reward, sample.remove_sample, sample.metadata) == (40, True, {"seen": True})


def test_a_generate_functions_samples_have_the_row_and_may_be_given_a_map(scored):
    async def generate(args, sample, sampling_params):
        own, branch = Sample(prompt="a", label=2), args.branch(sample, "b")
        assert (branch.row, branch.source) == (sample.row, "data")
        samples = [await args.generate(each) for each in (own, branch, sample)]
        branch.reward, sample.reward = 2 * await args.score(branch), {"reward": 3, "turns": 1}
        return samples

    samples = scored({"by": "label", "cases": {"2": function("parts")}}, generate=generate)
    assert [(s.reward, s.reward_parts) for s in samples] == [
        (0.5, {"is_long": 1}),
        (1, {"is_long": 1}),
        (3, {"turns": 1}),
    ]


@pytest.mark.parametrize(("seconds", "num_warnings"), [(0.5, 1), (0.01, 0)])
def test_a_plain_function_that_holds_up_the_driver_gets_one_warning(scored, monkeypatch, caplog, seconds, num_warnings):
    clock = itertools.count(step=seconds)
    monkeypatch.setattr(functions, "time", type("Clock", (), {"monotonic": staticmethod(lambda: next(clock))}))
    scored(function("parts"), changes={"rollout.samples_per_prompt": 400})
    assert (
        caplog.text.count("takes 0.5 s a call, during which every other sample waits; add `processes") == num_warnings
    )
    assert caplog.text.count("every other sample waits") == num_warnings


@pytest.fixture
def job(model, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda reward, changes=None: LoopJob(model, tmp_path, FUNCTIONS | {"reward": reward} | (changes or {}), None)


def test_parts_and_failures_are_metrics(job, caplog):
    reward = {"sum": {"even": function("fails_on_odd_labels", on_error=-1), "form": function("parts")}}
    (run := job(reward)).start()
    expected = {"reward": 0.5, "reward/even": 0, "reward/form": 0.5, "reward/form/is_long": 1, "reward_failures": 2}
    assert all({name: line[name] for name in expected} == expected for line in run.metrics)
    assert "ZeroDivisionError" in caplog.text and caplog.text.count("it scores -1 (failures so far") == 4  # of 12


def test_a_job_whose_reward_always_fails_stops_despite_on_error(job):
    with pytest.raises(JobError, match=r"has failed on 4 samples in a row.*The last time, .*a map must have"):
        job({"sum": {"right": "last_number", "broken": function("no_key", on_error=0)}}).start()


def test_a_resume_notices_a_new_weight_but_not_how_a_function_is_run(job):
    def reward(weight, **settings):
        return {"sum": {"form": function("parts", **settings)}, "weights": {"form": weight}}

    job(reward(1), {"train.steps": 2}).start()
    assert job(reward(1, processes=0, on_error=0), {"train.steps": 3}).start().state == "succeeded"
    with pytest.raises(JobError, match=r"reward\.weights\.form: 1\.0 -> 2\.0"):
        job(reward(2)).start()
