"""The `args` that hooks are given. docs/hooks.md describes this public interface."""

import asyncio
import copy
import re
from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any, Self

from vime.runtime.models.tokenizer import load_tokenizer, read_chat_template
from vime.runtime.rewards.scorers import SCORERS
from vime.runtime.rollout.codec import Codec
from vime.runtime.rollout.session import CALLING_SESSION, Session
from vime.runtime.sample import Messages, Sample
from vime.runtime.system.errors import JobError
from vime.runtime.system.workers.server import UNTIMED
from vime.spec.models import Job
from vime.spec.models.rewards import CustomReward

# Where slime's and upstream's hooks find the engines.
_ROUTER_NAMES = re.compile(r"(\w+_)?router_(ip|port)|use_\w+_router")
_load_once = cache(load_tokenizer)


class HookArgs:
    """A hook's `args`. A hook may set attributes of its own: all samples share them, and vime reads none back."""

    def __init__(self, job: Job, codec: Codec, sessions: Mapping[str | None, Session]) -> None:
        self.job, self.tokenizer, self._codec, self._sessions = job, codec.tokenizer, codec, sessions
        vars(self).update(_settings(job))

    def _session_of(self, sample: Sample) -> Session:
        """Finds a sample's session. A sample that a hook built itself belongs to the calling episode."""
        return self._sessions.get(sample.session_id) or CALLING_SESSION.get()

    async def generate(
        self, sample: Sample, sampling_params: dict[str, Any] | None = None, *, train: bool = True
    ) -> Sample:
        """Continues the sample, as far as the context has room. `train=False` keeps that out of the loss."""
        return await self._session_of(sample).generate(sample, sampling_params or {}, train)

    def insert(self, sample: Sample, text: str) -> Sample:
        """Continues the sample with text that is kept out of the loss, such as a tool's reply."""
        return self._session_of(sample).insert(sample, text)

    def branch(self, sample: Sample, prompt: str | Messages | None = None) -> Sample:
        """A copy of the sample or, given a prompt, a new sample with the same row, label and metadata."""
        if prompt is None:
            return copy.deepcopy(sample)
        chat = self._codec.chat
        try:
            (text,) = chat.render([messages := chat.messages(prompt)])
        except ValueError as error:
            raise ValueError(f"the prompt given to args.branch {error}") from None
        label, metadata, row = copy.deepcopy((sample.label, sample.metadata, sample.row))
        place, tokens = (sample.index, sample.group_index, sample.group_id), chat.encode(text)
        new = Sample(*place, text, label, tokens, metadata=metadata, messages=messages, row=row)
        new.source, new.session_id = sample.source, sample.session_id
        return new

    async def score(self, sample: Sample | list[Sample], reward: str | None = None) -> Any:
        """Applies the reward of the sample's data, or the built-in one that is named. A list gives a list."""
        if isinstance(sample, list):
            return list(await asyncio.gather(*(self.score(each, reward) for each in sample)))
        if reward is None:
            return await self._session_of(sample).score(self, sample)
        if reward not in SCORERS:
            raise ValueError(f"args.score has no reward {reward!r}; use one of {', '.join(SCORERS)}")
        if problem := SCORERS[reward].label_problem(sample.label):
            raise ValueError(f"{reward} cannot score it: {problem}; check data.label_key")
        with UNTIMED.get()():  # it has a limit of its own
            return await SCORERS[reward].score(self, sample)

    def __getattr__(self, name: str) -> Any:
        if _ROUTER_NAMES.fullmatch(name):
            raise AttributeError(
                f"args has no {name}, since there is no router to post to; "
                "call `await args.generate(sample, sampling_params)`, as docs/hooks.md shows"
            )
        raise AttributeError(f"args has no {name}; read it from args.job, or set it in rollout.generate_args")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies a hook's own attributes. The engines and the tokenizer stay shared."""
        twin, shared = object.__new__(type(self)), ("job", "tokenizer", "_codec", "_sessions")
        own = {name: value for name, value in vars(self).items() if name not in shared}
        vars(twin).update(vars(self) | copy.deepcopy(own, memo))
        return twin


class NeedsEngines(RuntimeError):
    pass


class ArgsWithoutEngines(HookArgs):
    """The `args` of a reward that is called in a worker process, or outside a run.

    The tokenizer is loaded when it is first used.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        vars(self).update(_settings(job))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.job,)

    @cached_property
    def tokenizer(self) -> Any:
        with UNTIMED.get()():
            model = self.job.model
            return _load_once(model.path, read_chat_template(model), model.trust_remote_code)

    def __getattr__(self, name: str) -> Any:
        if name in ("_codec", "_sessions"):
            raise NeedsEngines(
                "it needs the engines, which only a job's driver has; set `processes: 0`, and try `vime rehearse`"
            )
        return super().__getattr__(name)


def require_free_names(job: Job) -> None:
    taken = {"job", "tokenizer", *dir(HookArgs), *_upstream_names(job)}
    for name in job.rollout.generate_args:
        if name in taken or name.startswith("_"):
            raise JobError(f"rollout.generate_args has {name}, which would hide args.{name}; rename it")


def _settings(job: Job) -> dict[str, Any]:
    return copy.deepcopy(_upstream_names(job) | job.rollout.generate_args)


def _upstream_names(job: Job) -> dict[str, Any]:
    rollout, evaluation, template = job.rollout, job.eval or job.rollout, job.data.chat_template
    custom = job.reward if isinstance(job.reward, CustomReward) else None
    return {
        "hf_checkpoint": job.model.path,
        "seed": job.seed,
        "rollout_seed": job.seed,
        "input_key": job.data.prompt_key,
        "label_key": job.data.label_key,
        "apply_chat_template": template is not False,
        "apply_chat_template_kwargs": template if isinstance(template, dict) else {},
        "rollout_batch_size": rollout.prompts_per_step,
        "n_samples_per_prompt": rollout.samples_per_prompt,
        "global_batch_size": job.train.samples_per_update,
        "rollout_max_prompt_len": job.data.max_prompt_tokens,
        "rollout_max_response_len": rollout.max_response_tokens,
        "rollout_max_context_len": rollout.max_context_tokens,
        "rollout_temperature": rollout.temperature,
        "rollout_top_p": rollout.top_p,
        "rollout_top_k": rollout.top_k or -1,
        "rollout_stop": list(rollout.stop) or None,
        "rollout_stop_token_ids": None,
        "rollout_skip_special_tokens": False,
        "n_samples_per_eval_prompt": evaluation.samples_per_prompt,
        "eval_max_response_len": evaluation.max_response_tokens,
        "eval_max_context_len": job.longest_context,
        "eval_temperature": evaluation.temperature,
        "eval_top_p": evaluation.top_p,
        "max_tokens_per_gpu": job.train.max_tokens_per_device,
        "context_parallel_size": job.train.parallel.context,
        "rm_type": None if custom else job.reward,
        "rm_url": custom and custom.url,
        "custom_rm_path": custom and custom.function,
        "reward_key": None,
        "group_rm": False,
        "partial_rollout": False,
    }
