"""Follows prompts across a run's steps: those that are never or always solved, and one of each evaluation set."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from vime.runtime.output.metrics import SOLVED
from vime.runtime.output.report.samples import (
    MAX_STEPS,
    SHOWN_COLUMNS,
    Rollouts,
    ShownGroup,
    evenly,
    group_in,
    shortened,
    without_further_branches,
)

MAX_LISTED, MAX_FOLLOWED_SAMPLES = 10, 2
_PROMPT_CHARACTERS = 400


@dataclass(slots=True)
class _Tally:
    step: int  # one that has the prompt
    num_samples: int = 0
    is_ever_solved: bool = False
    is_ever_failed: bool = False


class ListedPrompt(NamedTuple):
    origin: str
    prompt: str
    label: str
    num_samples: int


class Extremes(NamedTuple):
    """The prompts that give no learning signal. Each kind has its count, and those with the most samples."""

    num_prompts: int
    kinds: dict[str, tuple[int, list[ListedPrompt]]]


def extremes(rollouts: Rollouts, eval_set: str | None, last_step: int) -> Extremes | None:
    tallies: dict[str, _Tally] = {}
    for step in rollouts.steps_of(eval_set, last_step):
        if (table := rollouts.read(eval_set, step, ["origin", "reward", "branch_cause"])) is None:
            continue
        kinds = [("reward", "count"), ("reward", "min"), ("reward", "max")]
        episodes = without_further_branches(table).drop_columns("branch_cause").drop_null()
        for row in episodes.group_by("origin", use_threads=False).aggregate(kinds).to_pylist():
            tally = tallies.get(row["origin"]) or tallies.setdefault(row["origin"], _Tally(step))
            tally.num_samples += row["reward_count"]
            tally.is_ever_solved |= row["reward_max"] >= SOLVED
            tally.is_ever_failed |= row["reward_min"] < SOLVED
    if not tallies:
        return None
    never = {origin: tally for origin, tally in tallies.items() if not tally.is_ever_solved}
    always = {origin: tally for origin, tally in tallies.items() if not tally.is_ever_failed}
    by_kind = {"Never solved": never, "Always solved": always}
    listed = {kind: (len(own), list(_listed(rollouts, eval_set, own))) for kind, own in by_kind.items()}
    return Extremes(len(tallies), listed)


def _listed(rollouts: Rollouts, eval_set: str | None, tallies: dict[str, _Tally]) -> Iterator[ListedPrompt]:
    for origin, tally in heapq.nlargest(MAX_LISTED, tallies.items(), key=lambda item: item[1].num_samples):
        if (table := rollouts.read(eval_set, tally.step, ["origin", "prompt", "label"])) is not None:
            [row] = table.slice(table["origin"].index(origin).as_py(), 1).to_pylist()
            prompt, label = (shortened(row[name], _PROMPT_CHARACTERS) for name in ("prompt", "label"))
            yield ListedPrompt(origin, prompt, label, tally.num_samples)


class Followed(NamedTuple):
    number: int  # among the set's prompts, from 1
    by_step: dict[int, ShownGroup]


def followed(rollouts: Rollouts, eval_set: str, last_step: int, number: int | None) -> Followed | None:
    """Without a number, it follows the prompt whose reward has changed most from the first evaluation to the last."""
    steps = evenly(rollouts.steps_of(eval_set, last_step), MAX_STEPS)
    tables = {step: table for step in steps if (table := rollouts.read(eval_set, step, SHOWN_COLUMNS)) is not None}
    if not tables:
        return None
    if number is None:
        ends = (tables[end(tables)].group_by("group_index").aggregate([("reward", "mean")]) for end in (min, max))
        first, last = ({row["group_index"]: row["reward_mean"] for row in end.to_pylist()} for end in ends)
        number = 1 + max(sorted(first.keys() & last.keys()), key=lambda at: abs(last[at] - first[at]), default=0)
    groups = {step: group_in(table, number - 1, MAX_FOLLOWED_SAMPLES) for step, table in tables.items()}
    groups = {step: group for step, group in groups.items() if group.samples}
    if not groups:
        rollouts.problems.append(f"the evaluation set {eval_set} has no prompt {number}")
        return None
    # The set's file may have been replaced at a resume.
    rows = {step: (group.samples[0]["origin"], group.samples[0]["label"]) for step, group in groups.items()}
    return Followed(number, {step: group for step, group in groups.items() if rows[step] == rows[max(rows)]})
