"""The rehearsal's generate function. It runs the job's own, and records the results for the checks."""

import os
import zlib
from functools import cache, partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from vime.rehearsal.conversation import WRONG_ANSWER, ScriptedConversation, read_replies, right_answer
from vime.rehearsal.shrink import RESPONSE_TOKENS
from vime.runtime.algorithm.functions import FILTER
from vime.runtime.rollout import generate_hook
from vime.runtime.rollout.agents.hook import conversation_hook, runner_of
from vime.runtime.rollout.group_filter import GroupFilter
from vime.runtime.rollout.hook_args import HookArgs
from vime.runtime.sample import Episode, Sample
from vime.runtime.system.hooks import Hook
from vime.spec.models.defaults import with_values

WRAPPER = f"{__name__}.generate"
FILTER_WRAPPER = f"{__name__}.keep"
STAND_IN_REWARD = f"{__name__}.score"
SETTINGS_VARIABLE = "VIME_REHEARSAL"
EVAL_PROMPTS = 4

# In the formats of the built-in rewards, and of multi_agent's selector.
_ENDING = "\n</think>\nJudgment: 1\n\\boxed{{{0}}}\n#### {0}\nAnswer: {0}"
_RIGHT_SHARE, _ANSWERED_SHARE = 0.4, 0.8
_PROBE = {"max_new_tokens": RESPONSE_TOKENS, "temperature": 1.0, "top_p": 1.0}


class Settings(BaseModel):
    generate: str | None  # the job's own function
    group_filter: str | None = None  # likewise
    has_eval: bool
    records: Path
    replies: Path | None = None  # the user's, for tools or an agent

    @property
    def picture(self) -> Path:
        return self.records.with_name("episode.txt")

    def scripted_replies(self) -> list[str]:
        return read_replies(self.replies) if self.replies else []


class Record(BaseModel):
    """One call of the job's function, and a plain response to the same prompt, which no hook has touched."""

    is_evaluation: bool
    rewards: list[float]
    reward_errors: list[str] = []
    roles: list[str] = []  # of a team's samples, as multi_agent marks them
    counts: dict[str, int] = {}
    tokens: list[int]
    log_probs: list[float]


@cache
def read_settings() -> Settings:
    return Settings.model_validate_json(os.environ[SETTINGS_VARIABLE])


class _AnsweringArgs(HookArgs):
    async def generate(
        self, sample: Sample, sampling_params: dict[str, Any] | None = None, *, train: bool = True
    ) -> Sample:
        """Adds an answer to most responses. Only the text changes: the tokens stay those that the model wrote."""
        given = sampling_params or {}
        capped = {
            name: min(given[name], RESPONSE_TOKENS) for name in ("max_new_tokens", "max_tokens") if given.get(name)
        }
        sample = await super().generate(sample, given | capped, train=train)
        if sample.response_length and (luck := _chance(sample)) < _ANSWERED_SHARE:
            sample.response += _ENDING.format(right_answer(sample) if luck < _RIGHT_SHARE else WRONG_ANSWER)
            sample.status = Sample.Status.COMPLETED
        return sample


@cache
def _answering(args: HookArgs) -> HookArgs:
    return _AnsweringArgs(args.job, args._codec, args._sessions)


def score(args: HookArgs, sample: Sample) -> float:
    """Replaces a reward that cannot be called here. Like a user's own, it takes any label."""
    return float(sample.response.endswith(right_answer(sample)))


async def keep(args: HookArgs, samples: list[Sample], rewards: Any) -> bool:
    """Calls the job's group filter, and keeps every second group anyway: its thresholds are for the real groups."""
    job = with_values(args.job, {FILTER: read_settings().group_filter})
    is_kept = await GroupFilter(job).keeps(f"the prompt {samples[0].prompt!r:.80}", args, rewards.tolist(), samples)
    return is_kept or samples[0].group_index % 2 == 0


def _chance(sample: Sample) -> float:
    return zlib.crc32(repr(sample.tokens).encode()) / 2**32


@cache
def _hook(args: HookArgs, is_plain: bool) -> Hook:
    job = with_values(args.job, {"rollout.generate": read_settings().generate})
    if is_plain:
        return generate_hook(with_values(job, {"rollout.generate": None, "rollout.tools": (), "rollout.agent": None}))
    if job.rollout.has_conversations:
        return conversation_hook(runner_of(job), partial(ScriptedConversation, read_settings().scripted_replies()))
    return generate_hook(job)


async def generate(args: HookArgs, sample: Sample, sampling_params: dict[str, Any], evaluation: bool) -> Episode:
    if evaluation and sample.group_index >= EVAL_PROMPTS:
        sample.reward = 0.0
        return [sample]
    prompt, session = args.branch(sample), args._session_of(sample)
    # The job's function is not called for an evaluation that the job does not have.
    hook = _hook(args, is_plain=evaluation and not read_settings().has_eval)
    # Under its own name, so that a failure reads as it would in the real job.
    episode = await session.run(hook, _answering(args), sample)
    compared = [each for each in episode if each.branch_cause is None]
    rewards = [each.reward or 0.0 for each in compared]
    # A little noise, or a group that scored alike would give no gradient. Dynamic sampling gets some to filter.
    is_exact = evaluation or (args.job.algorithm.dynamic_sampling and sample.group_index % 2)
    for each in episode:
        noise = 0 if is_exact else _chance(compared[0] if each.branch_cause else each) / 100
        each.reward = (each.reward or 0.0) + noise
    probe = await args.generate(prompt, _PROBE, train=False)
    record = Record(
        is_evaluation=evaluation,
        rewards=rewards,
        reward_errors=[each.reward_error for each in compared if each.reward_error],
        roles=[str(each.metadata["role"]) for each in episode if "role" in (each.metadata or ())],
        counts=episode[0].counts,
        tokens=probe.tokens,
        log_probs=probe.rollout_log_probs or [],
    )
    with open(read_settings().records, "a", encoding="utf-8") as file:
        file.write(record.model_dump_json() + "\n")
    return episode
