"""The `reward` section, which a data source or an evaluation set can have too."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from vime.spec.models.base import Section, expected, key, matching
from vime.spec.models.values import (
    ANY_CASE,
    AS_MAP,
    AS_SCALAR,
    MAP_OR_SCALAR,
    FunctionPath,
    Name,
    NonEmptyText,
    Text,
    VariableName,
)

DEFAULT_PROCESSES = 8
# A reward's map has exactly one of these keys. Each comes with the keys that may stand beside it.
KINDS = {
    "function": ("processes", "timeout", "on_error"),
    "url": ("token", "timeout", "on_error"),
    "sum": ("weights",),
    "by": ("cases", "otherwise"),
}


def _fail_or_number(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(value)
    except ValidationError:
        raise expected("fail, or the number that a failed sample scores") from None


OnError = Annotated[Literal["fail"] | float, WrapValidator(_fail_or_number)]
FROM_AGENT = "agent"  # in place of a reward, for an agent that always returns its own
RewardName = Literal["math", "deepscaler", "dapo", "gsm8k", "last_number", "exact", "agent"]
_BuiltIn = Annotated[RewardName, ANY_CASE, AS_SCALAR]
_Inner = Annotated[_BuiltIn | Annotated["CustomReward", AS_MAP], MAP_OR_SCALAR]


class CustomReward(Section):
    function: FunctionPath | None = key(
        None, "`def score(args, sample)` or verl's `compute_score`, plain or async, by its dotted path."
    )
    processes: int | None = key(
        None,
        f"Worker processes for `function`; 0 runs it in the driver. Default: {DEFAULT_PROCESSES} with a timeout or "
        "verl's signature, otherwise 0.",
        ge=0,
        le=1024,
    )
    url: Annotated[str, matching(r"https?://[^\s/]\S*", "an http:// or https:// URL")] | None = key(
        None, "A service that is sent each sample and answers with a number."
    )
    token: VariableName | None = key(None, "With `url`: the name of a secret, which is sent as a bearer token.")
    timeout: float | None = key(None, "Seconds for one call. Default: no limit for a function, 60 for a URL.", gt=0)
    on_error: OnError | None = key(
        None, "The reward of a sample on which `function` or `url` fails. Default: fail, which ends the job."
    )
    sum: dict[Name, _Inner] | None = key(None, "Rewards to add up, by name. Each is also a metric.", min_length=1)
    weights: dict[Name, float] | None = key(None, "With `sum`: a factor for each name. Default: 1.")
    by: NonEmptyText | None = key(None, "A column of the row, whose value chooses one of `cases`.")
    cases: dict[Text, _Inner] | None = key(None, "With `by`: a reward for each value of that column.", min_length=1)
    otherwise: _Inner | None = key(None, "With `by`: the reward for any other value. Default: such a row is refused.")


Reward = Annotated[_BuiltIn | Annotated[CustomReward, AS_MAP], MAP_OR_SCALAR]


def nested_rewards(key: str, reward: Reward) -> Iterator[tuple[str, Reward]]:
    """Yields a reward and all that it is made of, each with its dotted key."""
    yield key, reward
    if isinstance(reward, CustomReward):
        for name, inner in (reward.sum or {}).items():
            yield from nested_rewards(f"{key}.sum.{name}", inner)
        for value, inner in (reward.cases or {}).items():
            yield from nested_rewards(f"{key}.cases.{value}", inner)
        if reward.otherwise:
            yield from nested_rewards(f"{key}.otherwise", reward.otherwise)
