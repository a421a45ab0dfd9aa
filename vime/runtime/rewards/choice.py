"""Finds the rewards that apply to a row, where `by` chooses among several."""

from collections.abc import Iterator
from typing import Any

from vime.runtime.system.errors import JobError
from vime.runtime.system.nested import column_value, from_json_text, to_json_text
from vime.spec.models.rewards import FROM_AGENT, CustomReward, Reward


def case_for(reward: CustomReward, row: dict[str, Any], origin: str) -> Reward:
    """The reward that a row's `by` column selects. A number or a boolean is compared as JSON writes it."""
    assert reward.by and reward.cases
    value = column_value(row, reward.by)
    if chosen := reward.cases.get(value if isinstance(value, str) else to_json_text(value)):
        return chosen
    # In a misspelt column, `otherwise` would silently score every row.
    outer, _, name = reward.by.rpartition(".")
    beside = inner if isinstance(inner := from_json_text(column_value(row, outer)), dict) else row
    if value is None and reward.by not in row and name not in beside:
        raise JobError(
            f"{origin} has no column {reward.by!r} to choose its reward by, only {', '.join(beside):.400}; "
            "correct `by`, or give the row that column, which may be null"
        )
    if not reward.otherwise:
        raise JobError(
            f"{origin} has the {reward.by} {value!r:.80}, and the reward has cases only for "
            f"{', '.join(reward.cases):.400}; add one, or add `otherwise`"
        )
    return reward.otherwise


def leaves_for(reward: Reward, row: dict[str, Any], origin: str) -> Iterator[Reward]:
    """Yields the built-in rewards, functions and URLs that score a row."""
    if isinstance(reward, CustomReward) and reward.sum:
        for part in reward.sum.values():
            yield from leaves_for(part, row, origin)
    elif isinstance(reward, CustomReward) and reward.by:
        yield from leaves_for(case_for(reward, row, origin), row, origin)
    elif reward != FROM_AGENT:
        yield reward
