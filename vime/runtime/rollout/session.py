"""One episode: its seeds, its engine, its turns, and the version of the weights that generated them."""

import asyncio
import copy
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vime.runtime.data.dataset import Prompt
from vime.runtime.engines.pool import Completion, EnginePool
from vime.runtime.engines.router import Affinity
from vime.runtime.rewards.base import Score, Scorer
from vime.runtime.rollout.codec import Codec
from vime.runtime.rollout.sampling import SamplingParams
from vime.runtime.rollout.validation import checked_episode
from vime.runtime.sample import Episode, Sample
from vime.runtime.system.errors import JobError
from vime.runtime.system.heartbeat import report_progress
from vime.runtime.system.hooks import Hook
from vime.spec.models import Job
from vime.spec.models.inputs import EvalSet
from vime.spec.models.rollout import Rollout

REPORT_SECONDS = 0.2
MAX_REWARD_DEPTH = 8  # a reward may call args.score, but not recurse endlessly


@dataclass(frozen=True)
class Task:
    """What episodes are generated for: a step, or an evaluation set."""

    name: str  # decides the seeds, with the job's seed
    settings: Rollout | EvalSet

    @property
    def is_evaluation(self) -> bool:
        return isinstance(self.settings, EvalSet)


class Progress:
    """Reports the episodes' progress to the supervisor. A report writes a file, so a burst of events makes only one."""

    def __init__(self, activity: Callable[[], str]) -> None:
        self._activity = activity
        self._report: asyncio.TimerHandle | None = None

    def note(self) -> None:
        if self._report is None:
            self._report = asyncio.get_running_loop().call_later(REPORT_SECONDS, self.report)

    def report(self) -> None:
        if self._report:
            self._report.cancel()
        self._report = None
        report_progress(self._activity())


class _Activity(NamedTuple):
    name: str
    may_block: bool  # whether it may block the event loop


@dataclass
class Session:
    """Every generation and every reward of an episode goes through its session."""

    job: Job
    codec: Codec
    engines: EnginePool
    progress: Progress
    task: Task
    prompt: Prompt
    scorer: Scorer
    index: int  # among the task's episodes
    versions: list[int] = field(default_factory=list)  # for each turn, of the weights when it began
    _affinity: Affinity = field(default_factory=Affinity)
    _calls: Counter[int] = field(default_factory=Counter)  # by the hash of their prompt
    _waiting_for: list[_Activity] = field(default_factory=list)

    @property
    def max_tokens(self) -> int:
        """The limit on a sample's length. An evaluation's may be higher, since the trainer never sees its samples."""
        needed = len(self.prompt.tokens) + self.task.settings.max_response_tokens if self.task.is_evaluation else 0
        return max(self.job.rollout.max_context_tokens, needed)

    @property
    def sampling_params(self) -> dict[str, Any]:
        given = self.task.settings
        usual = {"max_new_tokens": given.max_response_tokens, "temperature": given.temperature, "top_p": given.top_p}
        optional = {"top_k": given.top_k, "stop": list(self.job.rollout.stop)}
        return usual | {name: value for name, value in optional.items() if value}

    @property
    def activity(self) -> str:
        return f"{self._waiting_for[-1].name if self._waiting_for else 'the driver'}, on {self.prompt.origin}"

    async def run(self, hook: Hook, args: Any, sample: Sample) -> Episode:
        """Calls a generate function, checks the samples that it returns, and scores those that have no reward."""
        origin, place = self.prompt.origin, (sample.index, sample.group_index, sample.group_id)
        offered = {"evaluation": self.task.is_evaluation, **({"session": self} if hook.is_built_in else {})}
        extra = {name: value for name, value in offered.items() if name in hook.parameters}
        with self.inside(hook.name, not hook.is_built_in):
            result = await hook(origin, args, sample, self.sampling_params, **extra)
        episode = checked_episode(hook, origin, result, self.max_tokens, self.codec.vocabulary_size)
        for each in episode:
            each.index, each.group_index, each.group_id = place
            each.counts = {"turns": len(self.versions)} | each.counts
            self._give_row(each)
            if each.reward is None:
                each.reward = await self.score(args, each)
            else:  # it keeps the parts that args.score has given it
                given = Score.of(hook.name, origin, each.reward)
                parts = Score.of(hook.name, origin, each.reward_parts | {"reward": 0}).parts
                each.reward, each.reward_parts = given.reward, parts | given.parts
        return episode

    async def score(self, args: Any, sample: Sample) -> float:
        if (depth := _REWARD_DEPTH.get()) == MAX_REWARD_DEPTH:
            raise JobError(
                f"{self.scorer.name} calls args.score(sample), which calls it again; "
                'name a built-in reward, as in `await args.score(sample, "math")`'
            )
        self._give_row(sample)
        outer = _REWARD_DEPTH.set(depth + 1)
        try:
            with self.inside(self.scorer.name, self.scorer.may_block):
                return (await self.scorer.score(self.prompt.origin, args, sample)).record_on(sample)
        finally:
            _REWARD_DEPTH.reset(outer)

    def _give_row(self, sample: Sample) -> None:
        """Gives the episode's source and row to a sample, which a hook may have built itself."""
        sample.source = self.prompt.source
        sample.row = sample.row or copy.deepcopy(self.prompt.row)

    async def generate(self, sample: Sample, sampling_params: dict[str, Any], train: bool) -> Sample:
        params, temperature = SamplingParams.of(self.sampling_params, sampling_params), self.task.settings.temperature
        if train and not self.task.is_evaluation and params.temperature != temperature:
            raise ValueError(
                f"tokens drawn at the temperature {params.temperature:g} cannot be trained on, as the "
                f"trainer uses rollout.temperature ({temperature:g}); change that, or pass train=False"
            )
        self.codec.encode_prompt(sample, self.prompt)
        before = sample.tokens
        if min(params.max_new_tokens, self.max_tokens - len(before)) <= 0:
            sample.status = Sample.Status.TRUNCATED
            return sample
        completion, text = await self.complete(before, params)
        if sample.tokens is not before:
            raise ValueError("two calls extended one sample at once; give each its own, with args.branch")
        _extend(sample, completion.tokens, text, completion.log_probs, train)
        sample.status = Sample.Status.TRUNCATED if completion.is_truncated else Sample.Status.COMPLETED
        return sample

    async def complete(self, tokens: list[int], params: SamplingParams) -> tuple[Completion, str]:
        """One call of an engine, and its text. The context must have room for a token."""
        request = self._request(params, tokens, room=min(params.max_new_tokens, self.max_tokens - len(tokens)))
        with self.inside("the engines' generation", may_block=False):
            # An evaluation goes first, since training waits for it.
            completion = await self.engines.generate(tokens, request, self._affinity, is_urgent=self.task.is_evaluation)
        self.versions.append(completion.version)
        completion = self.codec.cut_at_stop(completion, params.stop)
        stop_tokens = self.codec.stop_tokens_after(tokens)
        return completion, self.codec.decode(completion.tokens, stop_tokens, params.skip_special_tokens)

    def insert(self, sample: Sample, text: str) -> Sample:
        self.codec.encode_prompt(sample, self.prompt)
        tokens = self.codec.tokenizer.encode(text, add_special_tokens=False)
        if len(tokens) > (room := max(self.max_tokens - len(sample.tokens), 0)):
            tokens, sample.status = tokens[:room], Sample.Status.TRUNCATED
            text = self.codec.decode(tokens, self.codec.stop_tokens)
        _extend(sample, tokens, text, [0.0] * len(tokens), train=False)
        return sample

    def _request(self, params: SamplingParams, tokens: list[int], room: int) -> dict[str, Any]:
        """The sampling settings under vLLM's names. Only vLLM can stop at a text."""
        return {
            "seed": self._next_seed(tokens) if params.seed is None else params.seed,
            "stop_token_ids": [*self.codec.stop_tokens_after(tokens), *params.stop_token_ids],
            "max_tokens": room,
            "temperature": params.temperature,
            "top_p": params.top_p,
            **({"top_k": params.top_k} if params.top_k > 0 else {}),
            **({"stop": params.stop} if params.stop and self.job.rollout.backend == "vllm" else {}),
        }

    def _next_seed(self, tokens: list[int]) -> int:
        """Derives a call's seed from its episode and its prompt, so that concurrent calls may start in any order."""
        self._calls[call := hash(tuple(tokens))] += 1
        key = ((self.job.seed, self.task.name, self.index), tokens, self._calls[call])
        return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8]) >> 1

    @contextmanager
    def inside(self, name: str, may_block: bool) -> Iterator[None]:
        """Names what the episode is doing, in case it stalls there."""
        self._waiting_for.append(activity := _Activity(name, may_block))
        self._report_activity()
        try:
            yield
        finally:
            self._waiting_for.remove(activity)
        self._report_activity()

    def _report_activity(self) -> None:
        if self._waiting_for and self._waiting_for[-1].may_block:
            report_progress(self.activity)  # at once: if the hook blocks the event loop, no later report is made
        self.progress.note()


# Marks an episode's asyncio tasks, so that a stop can go before them. Samples carry their session by `session_id`.
CALLING_SESSION: ContextVar[Session] = ContextVar("session")
_REWARD_DEPTH = ContextVar("reward depth", default=0)


def _extend(sample: Sample, tokens: list[int], text: str, log_probs: list[float], train: bool) -> None:
    """Appends tokens to a sample's response. It makes new lists, since a shallow copy may share the old ones."""
    if sample.loss_mask is not None or not train:
        mask = [1] * sample.response_length if sample.loss_mask is None else sample.loss_mask
        sample.loss_mask = [*mask, *[int(train)] * len(tokens)]
    if sample.rollout_log_probs is not None or not sample.response_length:
        sample.rollout_log_probs = [*(sample.rollout_log_probs or []), *log_probs]
    sample.tokens = sample.tokens + tokens
    sample.response += text
    sample.response_length += len(tokens)
