"""The generate function of a job with tools or an agent."""

from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

from vime.runtime.rewards.base import Score
from vime.runtime.rollout.agents.agent import AgentRunner
from vime.runtime.rollout.agents.conversation import Conversation
from vime.runtime.rollout.agents.template import Template
from vime.runtime.rollout.agents.tools import ToolLoop
from vime.runtime.rollout.hook_args import HookArgs
from vime.runtime.rollout.session import Session
from vime.runtime.sample import Episode, Sample
from vime.runtime.system.hooks import Hook
from vime.spec.models import Job

Begin = Callable[[Session, Template, Sample], Conversation]


class Runner(Protocol):
    name: str  # for messages

    async def run(self, conversation: Conversation) -> Score | None:
        """Makes an episode's calls. Returns its reward, or None to have its last reply scored."""

    async def close(self) -> None: ...


def runner_of(job: Job) -> Runner:
    return AgentRunner(job) if job.rollout.agent else ToolLoop(job)


def conversation_hook(runner: Runner, begin: Begin = Conversation) -> Hook:
    template_of = cache(Template)

    async def generate(args: HookArgs, sample: Sample, sampling_params: dict[str, Any], session: Session) -> Episode:
        conversation = begin(session, template_of(session.codec.chat), sample)
        return await conversation.scored(args, await runner.run(conversation))

    return Hook(runner.name, generate, is_built_in=True, close=runner.close)
