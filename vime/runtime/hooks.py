"""A user's functions: finding them, calling them, and checking what they return."""

import importlib
import inspect
import logging
import math
import numbers
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from vime.runtime.errors import JobError
from vime.runtime.sample import Episode, Sample

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hook:
    name: str  # for messages: "the reward function my.score"
    function: Callable[..., Any]

    @classmethod
    def load(cls, kind: str, path: str) -> Self:
        module, _, attribute = path.rpartition(".")
        try:
            function = getattr(importlib.import_module(module), attribute)
        except (Exception, SystemExit) as error:
            raise JobError(
                f"cannot import the {kind} {path}: {type(error).__name__}: {error}; is its folder in python_path?"
            ) from None
        if not callable(function):
            raise JobError(f"the {kind} {path} is a {type(function).__name__}, not a function")
        return cls(f"the {kind} {path}", function)

    async def __call__(self, origin: str, *args: Any, **kwargs: Any) -> Any:
        try:
            result = self.function(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result
        except JobError:
            raise
        except (Exception, SystemExit) as error:
            log.debug(f"{self.name} raised", exc_info=True)
            frame = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__}: {error} ({frame.filename}:{frame.lineno})"
            raise JobError(f"{self.name} failed on {origin}: {cause}") from None

    def checked_reward(self, origin: str, value: Any) -> float:
        if getattr(value, "ndim", None) == 0:
            value = value.item()
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise JobError(
                f"{self.name} gave the reward {value!r:.200} on {origin}; it must be a finite number"
            )
        return float(value)

    def checked_episode(self, origin: str, result: Any, max_tokens: int) -> Episode:
        episode = result if isinstance(result, list) else [result]
        problems = (_problem(sample, max_tokens) for sample in episode)
        if problem := next(filter(None, problems), None if episode else "an empty list"):
            raise JobError(f"{self.name} returned {problem}, on {origin}")
        return episode


def _problem(sample: Any, max_tokens: int) -> str | None:
    if not isinstance(sample, Sample):
        return f"a {type(sample).__name__} instead of a Sample"
    length = sample.response_length
    if not 0 <= length < len(sample.tokens):
        return (
            f"a response_length of {length} with {len(sample.tokens)} tokens, which must hold the prompt too"
        )
    if len(sample.tokens) > max_tokens:
        return f"{len(sample.tokens)} tokens, more than rollout.max_context_tokens allows ({max_tokens})"
    for name in ("loss_mask", "rollout_log_probs"):
        if (values := getattr(sample, name)) is not None and len(values) != length:
            return f"a {name} of {len(values)} entries for {length} response tokens"
    if sample.loss_mask is not None and not set(sample.loss_mask) <= {0, 1}:
        return "a loss_mask with values other than 0 and 1"
    return None
