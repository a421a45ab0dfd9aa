"""A user's advantage, group filter and policy loss. Each names the values that it wants as its parameters."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from vime.runtime.system.errors import JobError
from vime.runtime.system.hooks import Hook
from vime.spec.models import Job

ADVANTAGE, FILTER, POLICY_LOSS = (
    f"algorithm.{key}.function" for key in ("advantage", "dynamic_sampling", "policy_loss")
)
# By the function's key: what messages call it, and the parameters that it may have.
_KINDS = {
    ADVANTAGE: ("advantage function", ("rewards", "lengths")),
    FILTER: ("group filter", ("args", "samples", "rewards")),
    POLICY_LOSS: (
        "policy loss",
        ("log_probs", "old_log_probs", "rollout_log_probs", "advantages", "loss_mask", "entropy"),
    ),
}


@dataclass(frozen=True)
class AlgorithmFunction:
    hook: Hook
    parameters: tuple[str, ...]

    @classmethod
    def load(cls, key: str, path: str) -> Self:
        kind, offered = _KINDS[key]
        hook = Hook.load(kind, path)
        if key != FILTER and inspect.iscoroutinefunction(hook.function):
            raise JobError(f"{hook.name} is async; write it with a plain `def`")
        choose = f"name its parameters from: {', '.join(offered)}"
        try:
            parameters = tuple(name for name in offered if name in hook.parameters)
            inspect.signature(hook.function).bind(**dict.fromkeys(parameters))
        except (TypeError, ValueError) as error:
            raise JobError(f"{hook.name} cannot be called ({error}); {choose}") from None
        if not parameters:
            raise JobError(f"{hook.name} would be given nothing; {choose}")
        return cls(hook, parameters)

    def arguments(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        return {name: offered[name] for name in self.parameters}


def load_functions(job: Job) -> dict[str, AlgorithmFunction]:
    """Imports the job's functions, by their keys. `python_path` must be on the import path already."""
    return {key: AlgorithmFunction.load(key, path) for key, path in job.algorithm.functions.items()}
