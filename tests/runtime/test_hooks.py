"""What hooks may do, and how their faults are reported."""

import asyncio
import contextvars
import dataclasses
import functools
import itertools

import numpy as np
import pytest

from tests.support.models import VOCABULARY, make_tokenizer
from tests.support.parity import scored
from tests.support.rollouts import ROWS, ScriptedEngines, job_on, roll_out, sample_groups, samples_of
from vime.runtime.driver.guards import FlatGroupsWatch
from vime.runtime.engines.pool import Completion, EnginePool
from vime.runtime.rollout import session
from vime.runtime.rollout.metrics import rollout_metrics
from vime.runtime.sample import Sample
from vime.runtime.system.errors import JobError
from vime.runtime.system.hooks import Hook
from vime.runtime.transports.endpoint import Endpoint


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    make_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def sampled(model, tmp_path):
    def run(generate=None, changes=None, reply="is 2", **options):
        return samples_of(roll_out(job_on(model, tmp_path, changes), lambda _: reply, generate, **options))

    return run


def test_the_jobs_reward_scores_what_a_hook_left_unscored(sampled):
    async def hook(args, sample, sampling_params):
        return [await args.generate(args.branch(sample)), dataclasses.replace(sample, reward=7)]

    assert [s.reward for s in sampled(hook)] == [0, 7] * 4 + [1, 7] * 4 + [0, 7] * 8


@pytest.mark.parametrize("value", [True, 2, np.float32(0.5), np.array(0.25)])
def test_a_reward_function_may_be_plain_or_async_and_return_any_number(sampled, value):
    async def later(args, sample):
        return value

    for score in (lambda args, sample: value, later):
        assert {s.reward for s in sampled(reward=score)} == {float(value)}


@pytest.mark.parametrize("value", [None, "1", float("nan"), float("inf"), {"score": "1"}, [1]])
def test_a_reward_that_is_no_number_fails_with_the_function_and_the_row(sampled, value):
    with pytest.raises(JobError, match=r"reward function score gave .*rows\.jsonl, row 3; it must be a finite"):
        sampled(reward=lambda args, sample: value if sample.label == 3 else 0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tokens": [3] * 9 + [len(VOCABULARY)]}, "outside the model's vocabulary"),
        ({"tokens": [3] * 9 + [-100]}, "the token -100"),
        ({"tokens": [3.0] * 10}, "not a list of whole numbers"),
        ({"tokens": [[3] * 10]}, "not a list of whole numbers"),
        ({"tokens": [3] * 5}, "must hold the prompt too"),
        ({"tokens": [3] * 77}, "more than rollout.max_context_tokens"),
        ({"loss_mask": [1]}, "loss_mask of 1 entries for 5"),
        ({"loss_mask": [2] * 5}, "other than 0 and 1"),
        ({"rollout_log_probs": [float("nan")] * 5}, "not a list of finite numbers"),
        ({"rollout_log_probs": [-1.0] * 4 + [-9999.0]}, "with -9999, which vLLM writes"),
        ({"rollout_log_probs": [None] * 5}, "not a list of finite numbers"),
        ({"response": None}, "the response None"),
        ({"status": "done"}, "which is no Sample.Status"),
        ({"reward": float("nan")}, "the reward nan"),
    ],
)
def test_an_invalid_sample_fails_with_the_function_and_the_row(sampled, fields, message):
    async def hook(args, sample, sampling_params):
        return dataclasses.replace(await args.generate(sample), **(fields if sample.label == 2 else {}))

    with pytest.raises(JobError, match=f"generate function hook .*{message}.*rows.jsonl, row 2"):
        sampled(hook)


async def cancelled():
    raise asyncio.CancelledError


async def out_of_time():
    raise BaseException("as func_timeout does")


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda args, s, p: None, "returned None instead of a Sample"),
        (lambda args, s, p: [], "returned an empty list"),
        (lambda args, s, p: [s, s], "the same sample twice"),
        (lambda args, s: s, "takes 2 positional arguments but 3 were given$"),
        (lambda args, s, p: 1 / 0, r"row 1: ZeroDivisionError: .*test_hooks.py:\d+"),
        (lambda args, s, p: cancelled(), "CancelledError"),
        (lambda args, s, p: out_of_time(), "BaseException: as func_timeout does"),
        (lambda args, s, p: args.sglang_router_ip, "args has no sglang_router_ip.*await args.generate.*docs/hooks.md"),
        (lambda args, s, p: args.vllm_router_port, "args has no vllm_router_port.*await args.generate"),
        (lambda args, s, p: args.max_turns, "args has no max_turns; .*rollout.generate_args"),
        (lambda args, s, p: args.generate(s, {"min_p": 0.1}), "min_p=0.1: vime takes only max_new_tokens"),
        (lambda args, s, p: args.generate(s, {"top_p": 2}), "top_p=2: Input should be less"),
        (lambda args, s, p: args.generate(s, {"temperature": 0.5}), "temperature 0.5 cannot be trained on"),
        (lambda args, s, p: asyncio.gather(args.generate(s), args.generate(s)), "one sample at once"),
        (lambda args, s, p: args.generate(dataclasses.replace(s, tokens=[999])), "the token 999"),
    ],
)
def test_a_hooks_mistake_is_named(sampled, hook, message):
    with pytest.raises(JobError, match=f"^the generate function hook .*{message}"):
        sampled(hook)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "is its folder in python_path"),
        ("from slime.utils.types import Sample", "docs/hooks.md shows how"),
        ("other = 1", "has no attribute 'score'"),
        ("score = 1", "not a function"),
        ("raise SystemExit(3)", "SystemExit"),
    ],
)
def test_a_function_that_cannot_be_loaded_is_named(tmp_path, monkeypatch, source, message):
    if source:
        (tmp_path / f"{tmp_path.name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(JobError, match=message):
        Hook.load("reward function", f"{tmp_path.name}.score")


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("vime.rollout.rm_hub.score", "copy the function to a module of your own"),
        ("json.score", r"json was found at .*; if you meant another, .* a name that no library has"),
        ("time.rewards.score", "time was found in Python itself"),
    ],
)
def test_a_name_that_python_path_cannot_take_over_is_explained(path, hint):
    with pytest.raises(JobError, match=hint):
        Hook.load("reward function", path)


@pytest.mark.parametrize("name", ["generate", "score", "job", "tokenizer", "rollout_temperature"])
def test_generate_args_cannot_hide_what_args_has(sampled, name):
    with pytest.raises(JobError, match=f"would hide args.{name}"):
        sampled(changes={"rollout.generate_args": {name: 1}})


def test_all_episodes_share_the_attributes_of_args_and_it_is_one_key_of_a_cache(sampled):
    @functools.cache
    def state_of(args):
        return []

    def hook(args, sample, sampling_params):
        args.count = getattr(args, "count", 0) + 1
        state_of(args).append(sample.index)
        sample.reward = args.count + len(state_of(args))
        return sample

    assert sorted(sample.reward for sample in sampled(hook)) == list(range(2, 34, 2))


@pytest.mark.parametrize("way", ["kept args", "a sample of its own", "another thread", "another episode's task"])
def test_a_call_belongs_to_its_own_episode_however_the_hook_makes_it(model, tmp_path, way):
    class SeedEngines(ScriptedEngines):
        async def generate_on(self, engine, prompt, sampling):
            return Completion([10 + digit for digit in map(int, str(sampling["seed"])[:8])], [-1.0] * 8, False)

    async def hook(args, sample, sampling_params):
        if way == "kept args":  # as slime's GenerateState does
            return await vars(args).setdefault("first", args).generate(sample)
        if way == "another thread":
            sample = await asyncio.get_running_loop().run_in_executor(None, args.insert, sample, "")
            return await args.generate(sample)
        if way == "another episode's task":  # as a queue that batches calls does
            context = vars(args).setdefault("context", contextvars.copy_context())
            return await asyncio.create_task(args.generate(sample), context=context.copy())
        return await vars(args).setdefault("first", args).generate(Sample(prompt=sample.prompt, label=sample.label))

    def tokens(generate):
        return [s.tokens for s in samples_of(roll_out(job_on(model, tmp_path), SeedEngines(None, None), generate))]

    assert tokens(hook) == tokens(None)
    assert len(set(map(tuple, tokens(None)))) == 16


def test_an_episodes_later_turns_reach_the_engine_of_its_first(model, tmp_path):
    class NamedEngines(EnginePool):
        async def generate_on(self, engine, prompt, sampling):
            await asyncio.sleep(sampling["seed"] % 5 / 1000)
            return Completion([10 + int(engine.name)], [-1.0], False)

    async def hook(args, sample, sampling_params):
        for _ in range(5):
            await args.generate(args.insert(sample, str(sample.index)))
        return sample

    engines = NamedEngines([Endpoint(str(index), "", 0, "") for index in range(8)])
    samples = samples_of(roll_out(job_on(model, tmp_path), engines, hook))
    used = [set(itertools.compress(sample.tokens[sample.prompt_length :], sample.loss_mask)) for sample in samples]
    assert list(map(len, used)) == [1] * 16 and len(set.union(*used)) == 8


def test_a_stop_text_ends_the_turn_and_stays_in_it(sampled):
    sample = sampled(lambda args, s, p: args.generate(s, p | {"stop": ["?.", "zz"]}), reply="ab?.cdzz" * 2)[0]
    assert (sample.response, len(sample.rollout_log_probs), sample.status.value) == ("ab?.", 4, "completed")


@pytest.mark.parametrize("is_evaluation", [False, True])
def test_the_jobs_stop_texts_end_every_response(model, tmp_path, is_evaluation):
    job = job_on(model, tmp_path, {"rollout.stop": "?.", "eval.data.held": tmp_path / "rows.jsonl"})
    groups = roll_out(job, lambda _: "ab?.cd", is_evaluation=is_evaluation)
    assert {(sample.response, sample.status.value) for sample in samples_of(groups)} == {("ab?.", "completed")}


@pytest.mark.parametrize("inserted", ["", "=" * 30])
def test_turns_end_where_the_context_does(sampled, inserted):
    async def hook(args, sample, sampling_params):
        for _ in range(20):
            await args.generate(args.insert(sample, inserted))
        return sample

    sample = sampled(hook)[0]
    assert (len(sample.tokens), sample.status.value) == (64 + 12, "truncated")


@pytest.fixture
def reports(monkeypatch):
    monkeypatch.setattr(session, "report_progress", (reports := []).append)
    return reports


def test_a_stall_is_blamed_on_the_hook_and_row_that_wait(model, tmp_path, reports, monkeypatch):
    monkeypatch.setattr(session, "REPORT_SECONDS", 0.01)
    scored = []

    async def score(args, sample):
        assert reports[-1].startswith("the reward function score, on ")  # in case it blocks
        assert reports[-1].endswith(f"row {sample.label}")
        scored.append(sample)
        return await asyncio.sleep(600 if sample.index == 5 else 0, 1)

    async def stall():
        sampling = asyncio.create_task(sample_groups(job_on(model, tmp_path), lambda _: "1", reward=score))
        while len(scored) < 16 and not sampling.done():
            await asyncio.sleep(0)
        for _ in range(3):
            await asyncio.sleep(0.02)
        said = list(reports)
        await asyncio.sleep(0.1)
        assert reports == said and not sampling.done()
        return said[-1]

    assert asyncio.run(stall()) == f"the reward function score, on {tmp_path}/rows.jsonl, row 2"


def test_built_in_hooks_do_not_write_a_report_for_each_sample(sampled, reports):
    assert len(sampled(changes={"rollout.samples_per_prompt": 512})) == 2048
    assert 0 < len(reports) < 100


@pytest.mark.parametrize(
    ("changes", "reply", "cause"),
    [
        ({"rollout.samples_per_prompt": 1}, "7", "only one sample"),
        ({}, "a" * 20, "most responses are cut off"),
        ({"reward": "math"}, "2", "do not ask for an answer in \\boxed{}"),
        ({"reward": "math", "data.prompt_suffix": " box it"}, "2", "lack what math reads"),
        ({}, "7", "responses are all the same"),
    ],
)
def test_flat_steps_in_a_row_warn_with_a_cause_and_a_sample(model, tmp_path, caplog, changes, reply, cause):
    job = job_on(model, tmp_path, changes, ROWS)
    groups, watch = roll_out(job, lambda _: reply), FlatGroupsWatch(job)
    flat = rollout_metrics(job, scored(groups), 0)
    for metrics in (flat, flat, {"flat_groups": 0.75}, flat, flat):
        watch.record(metrics, groups)
    assert not caplog.text
    for _ in range(5):
        watch.record(flat, groups)
    (warning,) = caplog.messages
    assert cause in warning and warning.endswith(f"for the label 1 ends with {reply[:12]!r}")


def test_a_job_at_its_best_reward_is_told_so_and_not_at_each_new_streak(model, tmp_path, caplog):
    job, flat, varied = job_on(model, tmp_path, {}, ROWS), {"flat_groups": 1}, {"flat_groups": 0}
    watch = FlatGroupsWatch(job_on(model, tmp_path, {"reward": {"function": "mine.score"}}, ROWS))
    early, best = (roll_out(job, lambda _: "7", reward=lambda args, sample, value=value: value) for value in (0, 2))
    for length in (3, 5, 11, 12, 12):
        watch.record(varied, early)
        for _ in range(length):
            watch.record(flat, best)
    assert [message.partition(",")[0] for message in caplog.messages] == ["for 3 steps", "for 12 steps"]
    assert all("highest reward so far" in message for message in caplog.messages)
