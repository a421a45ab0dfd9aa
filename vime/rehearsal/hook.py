"""The rehearsal's generate function. It runs the job's own, and keeps the evidence for the proofs."""

import inspect
import os
import zlib
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from vime.rehearsal.shrink import RESPONSE_TOKENS
from vime.runtime.hook_args import HookArgs
from vime.runtime.rollout import generate_hook
from vime.runtime.sample import Sample
from vime.spec.defaults import with_values

WRAPPER = f"{__name__}.generate"
STAND_IN_REWARD = f"{__name__}.score"
SETTINGS_VARIABLE = "VIME_REHEARSAL"
EVAL_PROMPTS = 4

# In the formats of the built-in rewards, and of multi_agent's selector.
_ENDING = "\n</think>\nJudgment: 1\n\\boxed{{{0}}}\n#### {0}\nAnswer: {0}"
_WRONG_ANSWER = "987654"
_PROBE = {"max_new_tokens": RESPONSE_TOKENS, "temperature": 1.0, "top_p": 1.0}


class Settings(BaseModel):
    generate: str | None  # the job's own function
    has_eval: bool
    records: Path


class Record(BaseModel):
    """One call of the job's function, and a plain response to the same prompt, which no hook has touched."""

    is_evaluation: bool
    rewards: list[float]
    roles: list[str] = []  # of a team's samples, as multi_agent marks them
    tokens: list[int]
    log_probs: list[float]


@cache
def _settings() -> Settings:
    return Settings.model_validate_json(os.environ[SETTINGS_VARIABLE])


async def _answer(args: HookArgs, sample: Sample, sampling: dict[str, Any] | None, train: bool) -> Sample:
    """Stands in for `args.generate`. Only the text changes: the tokens stay those that the model wrote."""
    lengths = {name: (sampling or {}).get(name) for name in ("max_new_tokens", "max_tokens")}
    capped = {name: min(length, RESPONSE_TOKENS) for name, length in lengths.items() if length}
    sample = await HookArgs.generate(args, sample, (sampling or {}) | capped, train=train)
    if sample.response_length and (luck := _chance(sample)) < 0.8:
        sample.response += _ENDING.format(str(sample.label)[-64:] if luck < 0.4 else _WRONG_ANSWER)
        sample.status = Sample.Status.COMPLETED
    return sample


def score(args: HookArgs, sample: Sample) -> float:
    """Stands in for a reward that cannot be called here. Like a user's own, it takes any label."""
    return float(sample.response.endswith(str(sample.label)[-64:]))


def _chance(sample: Sample) -> float:
    return zlib.crc32(repr(sample.tokens).encode()) / 2**32


async def generate(args: HookArgs, sample: Sample, sampling_params: dict[str, Any], evaluation: bool) -> Any:
    if evaluation and sample.group_index >= EVAL_PROMPTS:
        sample.reward = 0.0
        return sample
    vars(args)["generate"] = lambda sample, sampling_params=None, *, train=True: _answer(
        args, sample, sampling_params, train
    )
    prompt = args.branch(sample)
    result = await _call_the_jobs_function(args, sample, sampling_params, evaluation)
    episode = result if isinstance(result, list | tuple) else [result]
    if not all(isinstance(each, Sample) for each in episode):
        return result  # the runtime says what is wrong with it
    rewards = []
    for each in episode:
        reward = await args.score(each) if each.reward is None else each.reward
        if isinstance(reward, Real):
            rewards.append(float(reward))
            each.reward = rewards[-1] + (0 if evaluation else _chance(each) / 100)
    roles = [str(each.metadata["role"]) for each in episode if "role" in (each.metadata or ())]
    probe = await HookArgs.generate(args, prompt, _PROBE, train=False)
    record = Record(
        is_evaluation=evaluation,
        rewards=rewards,
        roles=roles,
        tokens=probe.tokens,
        log_probs=probe.rollout_log_probs or [],
    )
    with open(_settings().records, "a", encoding="utf-8") as file:
        file.write(record.model_dump_json() + "\n")
    return result


async def _call_the_jobs_function(
    args: HookArgs, sample: Sample, sampling: dict[str, Any], evaluation: bool
) -> Any:
    # An evaluation that the job does not have is none of its function's business.
    name = _settings().generate if _settings().has_eval or not evaluation else None
    function = generate_hook(with_values(args.job, {"rollout.generate": name})).function
    extra = {"evaluation": evaluation} if "evaluation" in inspect.signature(function).parameters else {}
    result = function(args, sample, sampling, **extra)
    return await result if inspect.isawaitable(result) else result
