"""Turns prompts into scored samples. Each sample is one task, made by a hook; the default one calls once."""

import asyncio
import copy
import hashlib
import inspect
from collections import Counter
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from vime.runtime.data.dataset import Prompt
from vime.runtime.engines.pool import EnginePool
from vime.runtime.heartbeat import report_progress
from vime.runtime.hooks import Hook
from vime.runtime.sample import Episode, Group, Sample
from vime.runtime.tokenizer import stop_tokens
from vime.spec.models import Job
from vime.spec.models.inputs import Eval
from vime.spec.models.training import Rollout as RolloutSettings

SAMPLES_IN_FLIGHT_PER_ENGINE = 512


@dataclass(frozen=True)
class Task:
    """A pass over some prompts: a step's, or an evaluation set's."""

    name: str  # decides the seeds, with the job's
    settings: RolloutSettings | Eval
    reward: Hook


@dataclass
class _Context:
    """The sample that the current asyncio task is making."""

    task: Task
    origin: str
    seed: tuple[Any, ...]
    max_tokens: int
    activity: str
    calls: Counter[int] = field(default_factory=Counter)

    def next_seed(self, tokens: list[int]) -> int:
        """Calls are told apart by their prompts, so it does not matter in which order concurrent ones start."""
        self.calls[call := hash(tuple(tokens))] += 1
        digest = hashlib.sha256(repr((self.seed, tokens, self.calls[call])).encode()).digest()
        return int.from_bytes(digest[:8]) >> 1


_context: ContextVar[_Context] = ContextVar("sample")


class HookArgs:
    """The `args` that hooks are given."""

    def __init__(self, job: Job, tokenizer: Any, engines: EnginePool) -> None:
        self.job, self.tokenizer = job, tokenizer
        self._engines, self._stop_tokens = engines, stop_tokens(job.model.path, tokenizer)
        vars(self).update(job.rollout.generate_args)

    async def generate(self, sample: Sample, sampling_params: dict[str, Any]) -> Sample:
        """Answers the sample's prompt, as far as the context has room."""
        context = _context.get()
        sampling = {
            "seed": context.next_seed(sample.tokens),
            "stop_token_ids": self._stop_tokens,
        } | sampling_params
        sampling["max_tokens"] = min(sampling.pop("max_new_tokens"), context.max_tokens - len(sample.tokens))
        completion = await self._engines.generate(sample.tokens, sampling)
        sample.tokens = sample.tokens + completion.tokens
        sample.response_length = len(completion.tokens)
        sample.rollout_log_probs = completion.log_probs
        sample.response = self.tokenizer.decode(completion.tokens, skip_special_tokens=True)
        sample.status = Sample.Status.TRUNCATED if completion.is_truncated else Sample.Status.COMPLETED
        return sample

    async def score(self, sample: Sample) -> float:
        """By the job's reward, or by the evaluation set's."""
        context = _context.get()
        reward, before = context.task.reward, context.activity
        context.activity = f"{reward.name}, on {context.origin}"
        report_progress(context.activity)
        value = reward.checked_reward(context.origin, await reward(context.origin, self, sample))
        context.activity = before
        return value


async def generate_once(args: HookArgs, sample: Sample, sampling_params: dict[str, Any]) -> Sample:
    return await args.generate(sample, sampling_params)


class Rollout:
    def __init__(self, job: Job, tokenizer: Any, engines: EnginePool, generate: Hook) -> None:
        self.job, self.generate = job, generate
        self.args = HookArgs(job, tokenizer, engines)
        self.max_in_flight = SAMPLES_IN_FLIGHT_PER_ENGINE * len(engines.endpoints)
        self.in_flight: dict[int, _Context] = {}
        self.tells_evaluation = "evaluation" in inspect.signature(generate.function).parameters

    async def sample(self, task: Task, prompts: Sequence[Prompt]) -> list[Group]:
        size = task.settings.samples_per_prompt
        episodes: list[Episode] = [[] for _ in range(len(prompts) * size)]
        to_do = iter(range(len(episodes)))

        async def work() -> None:
            for index in to_do:
                episodes[index] = await self._episode(task, prompts[index // size], index)

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(self.max_in_flight, len(episodes))):
                    workers.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [episodes[start : start + size] for start in range(0, len(episodes), size)]

    async def _episode(self, task: Task, prompt: Prompt, index: int) -> Episode:
        settings, origin, hook = task.settings, prompt.origin, self.generate
        max_tokens = max(
            self.job.rollout.max_context_tokens, len(prompt.tokens) + settings.max_response_tokens
        )
        context = _Context(
            task, origin, (self.job.seed, task.name, index), max_tokens, f"{hook.name}, on {origin}"
        )
        _context.set(context)
        self.in_flight[index] = context
        report_progress(context.activity)

        group_index = index // settings.samples_per_prompt
        label, metadata = copy.deepcopy((prompt.label, prompt.metadata))
        blank = Sample(index, group_index, index, prompt.text, label, list(prompt.tokens), metadata=metadata)
        sampling = {
            "max_new_tokens": settings.max_response_tokens,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
        }
        extra = {"evaluation": isinstance(settings, Eval)} if self.tells_evaluation else {}
        episode = hook.checked_episode(
            origin, await hook(origin, self.args, blank, sampling, **extra), max_tokens
        )
        for sample in episode:
            is_scored = sample.reward is not None
            sample.reward = (
                hook.checked_reward(origin, sample.reward) if is_scored else await self.args.score(sample)
            )

        del self.in_flight[index]
        # If nothing more happens, the sample that has been under way longest is the one to blame.
        report_progress(next((other.activity for other in self.in_flight.values()), "the driver"))
        return episode


def generate_hook(job: Job) -> Hook:
    if job.rollout.generate is None:
        return Hook("the engines' generation", generate_once)
    return Hook.load("generate function", job.rollout.generate)
