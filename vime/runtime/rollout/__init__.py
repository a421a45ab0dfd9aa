"""Turns prompts into scored groups: the scheduler runs episodes, each in a session, into a buffer."""

from typing import Any

from vime.runtime.rollout import multi_agent
from vime.runtime.rollout.agents.hook import conversation_hook, runner_of
from vime.runtime.rollout.hook_args import HookArgs, require_free_names
from vime.runtime.sample import Sample
from vime.runtime.system.hooks import Hook
from vime.spec.models import Job


async def generate_once(args: HookArgs, sample: Sample, sampling_params: dict[str, Any]) -> Sample:
    return await args.generate(sample, sampling_params)


def generate_hook(job: Job) -> Hook:
    """The job's generate function: the user's, or a built-in one."""
    require_free_names(job)
    if job.rollout.generate is None and job.rollout.has_conversations:
        return conversation_hook(runner_of(job))
    if job.rollout.generate is None:
        return Hook("the default generation", generate_once, is_built_in=True)
    if job.rollout.generate == "multi_agent":
        multi_agent.check_settings(job)
        return Hook("the multi_agent generation", multi_agent.generate, is_built_in=True)
    return Hook.load("generate function", job.rollout.generate)
