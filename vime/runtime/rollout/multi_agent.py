"""The multi_agent generate function: solvers answer, rewriters improve on them, and a selector picks one."""

import asyncio
import re
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from vime.runtime.rollout.hook_args import HookArgs
from vime.runtime.sample import Sample
from vime.runtime.system.errors import JobError
from vime.spec.models import Job

REWRITE = (
    "{question}\n\nHere are some attempts at this problem. Any of them may be wrong.\n\n{solutions}\n\n"
    "Check them, then write your own full solution, with its answer in the form that the problem asks for."
)
SELECT = (
    "{question}\n\nHere are some solutions to this problem.\n\n{solutions}\n\n"
    "Do not write another. Decide which is most likely right, and end with its number, as in: Judgment: 1"
)
_JUDGMENT = re.compile(r"Judge?ment[ *]*:[\s*#]*(?:Solution )?(\d{1,9})", re.IGNORECASE)


class Settings(BaseModel, from_attributes=True, allow_inf_nan=False):
    """The keys of rollout.generate_args that it reads."""

    num_parallel: int = Field(5, ge=1, strict=True)
    correct_reward_weight: float = 1.2
    incorrect_reward_weight: float = 0.8


def check_settings(job: Job) -> None:
    given = job.rollout.generate_args
    unread = [name for name in given if name not in Settings.model_fields]
    if unread and not job.reward_functions:
        known = ", ".join(Settings.model_fields)
        raise JobError(f"rollout.generate_args has {unread[0]}, but multi_agent reads only {known}")
    try:
        Settings.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise JobError(f"rollout.generate_args.{first['loc'][0]} is wrong: {first['msg']}") from None


async def generate(
    args: HookArgs, sample: Sample, sampling_params: dict[str, Any], evaluation: bool = False
) -> list[Sample]:
    settings = Settings.model_validate(args)

    async def ask(role: str, start: Sample, count: int) -> list[Sample]:
        start.metadata["role"] = role
        calls = (args.generate(args.branch(start), sampling_params) for _ in range(count))
        # A prompt that fills the context gets no response.
        return [reply for reply in await asyncio.gather(*calls) if reply.response_length]

    solvers = await ask("solver", sample, settings.num_parallel)
    rewriters, selectors = [], []
    if solutions := _valid(solvers):
        rewriters = await ask("rewriter", _about(args, sample, REWRITE, solutions), settings.num_parallel)
    if rewrites := _valid(rewriters):
        selectors = await ask("selector", _about(args, sample, SELECT, rewrites), 1)
    chosen = _chosen(selectors[0], rewrites) if selectors else None

    if evaluation:  # the score is that of the team's one answer
        answer = chosen or (selectors or rewriters or solvers)[0]
        answer.reward = await args.score(chosen) if chosen else 0.0
        return [answer]
    team = solvers + rewriters
    rewards = await args.score(team)
    outcome = next((reward for member, reward in zip(team, rewards, strict=True) if member is chosen), 0.0)
    weight = settings.correct_reward_weight if outcome >= 1 else settings.incorrect_reward_weight
    for member, reward in zip(team + selectors, rewards + [outcome] * len(selectors), strict=True):
        member.reward = reward * weight
    return team + selectors


def _conclusion(sample: Sample) -> str:
    """What follows the thinking, or all of a finished response that had none. Empty if it is not valid."""
    parts = sample.response.split("</think>")
    if len(parts) > 1:
        return parts[1].strip() if len(parts) == 2 else ""
    is_thinking = "<think>" in sample.response or sample.prompt.rstrip().endswith("<think>")
    return "" if is_thinking or sample.status is Sample.Status.TRUNCATED else sample.response.strip()


def _valid(samples: list[Sample]) -> list[Sample]:
    return [sample for sample in samples if _conclusion(sample)]


def _about(args: HookArgs, sample: Sample, template: str, solutions: list[Sample]) -> Sample:
    """The row's conversation, with its last question put into the template."""
    at = max(at for at, message in enumerate(sample.messages) if message["role"] == "user")
    listed = "\n\n".join(f"Solution {n}:\n{_conclusion(each)}" for n, each in enumerate(solutions, 1))
    text = template.format(question=sample.messages[at]["content"], solutions=listed)
    messages = [*sample.messages[:at], {"role": "user", "content": text}, *sample.messages[at + 1 :]]
    return args.branch(sample, messages if args.apply_chat_template else text)


def _chosen(selector: Sample, rewrites: list[Sample]) -> Sample | None:
    numbers = _JUDGMENT.findall(_conclusion(selector))
    return rewrites[int(numbers[-1]) - 1] if numbers and 1 <= int(numbers[-1]) <= len(rewrites) else None
