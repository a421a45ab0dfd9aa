"""Generation and evaluation on a real `transformers` server."""

import asyncio
import copy
from contextlib import aclosing
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.engines import running_engines
from tests.support.models import make_model, make_tokenizer
from tests.support.rollouts import ROWS, job_on, roll_out, samples_of, write_rows
from vime.runtime.driver.archive import Archive
from vime.runtime.driver.evaluator import Evaluator
from vime.runtime.driver.inputs import Inputs
from vime.runtime.driver.step import Step
from vime.runtime.engines.pool import EnginePool
from vime.runtime.output.metrics import evaluated_sets
from vime.runtime.rollout.buffer import Buffer
from vime.runtime.rollout.scheduler import Scheduler
from vime.spec.job_file import JobFile

pytestmark = pytest.mark.heavy
TOKENIZER = make_tokenizer()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def engines(model, tmp_path_factory):
    with running_engines(JobFile.of(job_on(model, tmp_path_factory.mktemp("engine")))) as hosts:
        yield [host.endpoint for host in hosts]


@pytest.fixture
def sampled(model, engines, tmp_path):
    def run(changes=None, **options):
        job = job_on(model, tmp_path, {"rollout.prompts_per_step": 2} | (changes or {}), ROWS[:2])
        return samples_of(roll_out(job, engines, **options))

    return run


def test_the_seed_and_the_step_decide_every_sample(sampled):
    def tokens(*args, **options):
        return [tuple(sample.tokens) for sample in sampled(*args, **options)]

    assert len(set(first := tokens())) == 8
    assert tokens() == first
    assert not set(first) & {*tokens(name="step 2"), *tokens({"seed": 1})}


def test_a_response_ends_at_the_end_token_or_the_limit(sampled):
    samples = sampled({"rollout.samples_per_prompt": 16, "rollout.max_response_tokens": 24})
    assert {s.status.value for s in samples} == {"completed", "truncated"}
    for s in samples:
        assert (s.tokens[-1] == TOKENIZER.eos_token_id) == (s.status.value == "completed")
        assert s.status.value == "completed" or s.response_length == 24
        assert s.tokens[: s.prompt_length] == TOKENIZER.encode(f"u:{s.group_index}+1=\na:")
        assert "<end>" not in s.response and s.loss_mask is None


@pytest.mark.parametrize("is_evaluation", [False, True])
def test_top_k_limits_each_token_to_the_likeliest(sampled, model, tmp_path, is_evaluation):
    policy = AutoModelForCausalLM.from_pretrained(model).requires_grad_(False)

    def ranks(changes):
        for sample in sampled(changes | {"eval.data.held": tmp_path / "rows.jsonl"}, is_evaluation=is_evaluation):
            tokens = torch.tensor(sample.tokens)
            logits = policy(tokens[None]).logits[0, :-1]
            yield from (logits > logits.gather(1, tokens[1:, None])).sum(1)[-sample.response_length :].tolist()

    assert set(ranks({"rollout.top_k": 3})) == {0, 1, 2}
    assert max(ranks({"rollout.top_k": -1})) > 3


def test_a_conversation_keeps_log_probabilities_and_masks_in_step(sampled, model):
    async def hook(args, sample, sampling_params):
        await args.generate(sample, sampling_params | {"max_new_tokens": 3})
        args.insert(sample, " ok ")
        await args.generate(sample, {"max_tokens": 2, "temperature": 0}, train=False)
        return await args.generate(sample, sampling_params | {"max_new_tokens": 3})

    samples = sampled({"rollout.temperature": 0.7}, generate=hook)
    assert [1] * 3 + [0] * 6 + [1] * 3 in [sample.loss_mask for sample in samples]
    policy = AutoModelForCausalLM.from_pretrained(model).requires_grad_(False)
    for sample in samples:
        tokens, mask = torch.tensor(sample.tokens), torch.tensor(sample.loss_mask).bool()
        log_probs = (policy(tokens[None]).logits[0, :-1] / 0.7).log_softmax(-1).gather(1, tokens[1:, None])
        expected = log_probs[-sample.response_length :, 0][mask]
        torch.testing.assert_close(torch.tensor(sample.rollout_log_probs)[mask], expected, atol=1e-4, rtol=0)
        assert " ok " in sample.response


def test_a_hook_written_for_slime_keeps_its_habits(sampled):
    async def hook(args, sample, sampling_params, evaluation=False):
        args = copy.deepcopy(args)
        args.sampling_params = dict(sampling_params, top_k=1, stop=None, no_stop_trim=True, sampling_seed=3)
        sample.prompt = args.greeting + str(args.rollout_max_response_len)
        sample = await args.generate(sample, args.sampling_params)
        sample.reward = float(evaluation) + 0.5
        return [sample]

    samples = sampled({"rollout.generate_args": {"greeting": "hi "}}, generate=hook)
    assert {tuple(s.tokens[: s.prompt_length]) for s in samples} == {tuple(TOKENIZER.encode("hi 12"))}
    assert len({(s.response, s.reward) for s in samples}) == 1 and samples[0].reward == 0.5


def test_each_evaluation_set_has_its_own_columns_and_reward(model, engines, tmp_path, monkeypatch):
    (tmp_path / "eval_hooks.py").write_text("def score(args, sample): return sample.response_length * sample.label")
    monkeypatch.syspath_prepend(tmp_path)
    own = write_rows(tmp_path / "own.jsonl", [{"q": "a", "weight": 1}, {"q": "b", "weight": 2}])
    sets = {
        "plain": str(write_rows(tmp_path / "plain.jsonl", [{"prompt": "a", "label": 123}])),
        "own": {
            "path": str(own),
            "prompt_key": "q",
            "label_key": "weight",
            "reward": {"function": "eval_hooks.score"},
        },
    }
    evaluation = {"data": sets, "max_response_tokens": 1, "samples_per_prompt": 2}
    job = job_on(model, tmp_path, {"eval": evaluation, "save_rollouts": False})

    async def evaluate():
        async with EnginePool(engines) as pool, aclosing(Inputs.load(job)) as inputs:
            scheduler = Scheduler(inputs.episodes_on(pool), inputs.source, Buffer(job, 0), 0)
            archive = Archive(job, SimpleNamespace(output=None))
            await Evaluator(inputs, scheduler, archive).evaluate(step := Step(0, 1))
            return {name: step.metrics[f"eval/{name}"] for name in evaluated_sets(step.metrics)}

    assert asyncio.run(evaluate()) == {"plain": 0, "own": 1.5}
