"""Chooses the samples that the report shows, and shortens their text, so that the page's size is bounded."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from vime.runtime.output.json_lines import JsonLines, JsonObject
from vime.runtime.output.metrics import is_number
from vime.runtime.output.paths import Output
from vime.runtime.system.errors import JobError
from vime.runtime.system.nested import from_json_text

T = TypeVar("T")

MAX_STEPS = 8
MAX_GROUPS, MAX_SAMPLES, MAX_CHARACTERS = 6, 8, 2500
# A step that is asked for shows more, within a number of characters for all its responses.
ASKED_GROUPS, ASKED_SAMPLES, ASKED_CHARACTERS = 64, 16, 1_500_000
MAX_PARTS, MAX_MESSAGES, MAX_BRANCHES = 12, 40, 3
SHOWN_COLUMNS = [
    *("group_index", "source", "origin", "prompt", "label", "response", "response_length", "status"),
    *("reward", "reward_parts", "reward_error", "advantage", "trained", "conversation", "branch_cause"),
]


class ShownGroup(NamedTuple):
    samples: list[JsonObject]  # each with the prompt's columns too
    num_shown: int
    num_samples: int  # an episode's branches count as one
    mean_reward: float | None


class ShownStep(NamedTuple):
    groups: list[ShownGroup]
    num_groups: int | None  # None for samples/, which has only the first few
    is_asked_for: bool


@dataclass
class Rollouts:
    """An output's Parquet files, as far as they can be read."""

    files: dict[tuple[str | None, int], Path]
    problems: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, output: Output) -> "Rollouts":
        if (files := output.saved_rollouts()) and not find_spec("pyarrow"):
            return cls({}, [f"{output.rollouts} was not read, since that needs pyarrow; run: pip install pyarrow"])
        return cls(files)

    def steps_of(self, eval_set: str | None, last_step: int) -> list[int]:
        """The steps that have a file, up to `last_step`. A resume can leave files of later ones."""
        return sorted(step for name, step in self.files if name == eval_set and step <= last_step)

    def read(self, eval_set: str | None, step: int, columns: list[str]) -> Any:
        """Returns a pyarrow table, or None for a file that is damaged or gone."""
        import pyarrow.parquet

        if not (path := self.files.get((eval_set, step))):
            return None
        try:
            with open(path, "rb") as file:
                return pyarrow.parquet.ParquetFile(file).read(columns, use_threads=False).select(columns)
        except (OSError, KeyError, pyarrow.ArrowException) as error:
            del self.files[eval_set, step]
            self.problems.append(f"{path} could not be read ({error})")
            return None


def shown_steps(
    output: Output, rollouts: Rollouts, last_step: int, asked: Collection[int], notable: Collection[int]
) -> dict[int, ShownStep]:
    """The steps that are asked for, those near `notable` ones, and a few evenly spaced ones. The newest is first."""
    names = (re.fullmatch(r"step-(\d+)\.jsonl", path.name) for path in output.samples.glob("*"))
    few = {int(name[1]) for name in names if name}
    whole = rollouts.steps_of(None, last_step)
    steps = sorted({*whole, *(step for step in few if step <= last_step and (not whole or step > whole[-1]))})
    near = {min(steps, key=lambda step: abs(step - each)) for each in list(notable)[:3] if steps}
    chosen = {*evenly(steps or [0], MAX_STEPS - len(near)), *near, *asked}
    shown = {}
    for step in sorted(chosen, reverse=True):
        if (table := rollouts.read(None, step, SHOWN_COLUMNS)) is not None:
            shown[step] = _from_rollouts(table, step in asked)
        elif step in few and (groups := _from_samples(output.samples / f"step-{step}.jsonl", rollouts.problems)):
            shown[step] = ShownStep(groups, None, step in asked)
        elif step == 0 and (evaluation := _from_evaluation(rollouts, step in asked)).groups:
            shown[step] = evaluation
    return shown


def require_steps(runs: Sequence[dict[int, ShownStep]], asked: Collection[int]) -> None:
    if absent := [step for step in asked if not any(step in shown for shown in runs)]:
        raise JobError(f"there are no saved samples of step {absent[0]}; rollouts/ and samples/ show which steps have")


def evenly(items: Sequence[T], count: int) -> list[T]:
    """At most `count` items, with the first and the last among them."""
    if len(items) <= count:
        return list(items)
    return [items[round(at * (len(items) - 1) / (count - 1))] for at in range(count)]


def _from_rollouts(table: Any, is_asked_for: bool) -> ShownStep:
    """Shows groups from the lowest mean reward to the highest."""
    means = without_further_branches(table).group_by("group_index", use_threads=False).aggregate([("reward", "mean")])
    ranked = means.sort_by("reward_mean")["group_index"].to_pylist()
    chosen = evenly(ranked, ASKED_GROUPS if is_asked_for else MAX_GROUPS)
    size = ASKED_SAMPLES if is_asked_for else MAX_SAMPLES
    num_shown = len(chosen) * min(size, -(-len(table) // max(len(ranked), 1)))
    limit = ASKED_CHARACTERS // max(num_shown, 1) if is_asked_for else MAX_CHARACTERS
    return ShownStep([group_in(table, index, size, limit) for index in chosen], len(ranked), is_asked_for)


def without_further_branches(table: Any) -> Any:
    """Keeps each episode's first branch, so that statistics count it once."""
    return table.filter(table["branch_cause"].is_null())


def _from_evaluation(rollouts: Rollouts, is_asked_for: bool) -> ShownStep:
    """Step 0 has only an evaluation. Of several sets, each shows its few groups."""
    names = sorted(name for name, step in rollouts.files if name and step == 0)[:MAX_STEPS]
    tables = [table for name in names if (table := rollouts.read(name, 0, SHOWN_COLUMNS)) is not None]
    sets = [_from_rollouts(table, is_asked_for and len(tables) == 1) for table in tables]
    groups = sorted((group for each in sets for group in each.groups), key=lambda group: group.mean_reward or 0)
    return ShownStep(groups, sum(each.num_groups or 0 for each in sets), is_asked_for)


def group_in(table: Any, group_index: int, size: int, limit: int = MAX_CHARACTERS) -> ShownGroup:
    from pyarrow.compute import field as column

    return _shown_group(table.filter(column("group_index") == group_index).to_pylist(), size, limit)


def _from_samples(path: Path, problems: list[str]) -> list[ShownGroup]:
    try:
        rows, problem = JsonLines.read(path)
    except OSError as error:
        rows, problem = [], f"{path} could not be read ({error.strerror})"
    problems += [problem] if problem else []
    by_prompt = [list(group) for _, group in groupby(rows, lambda row: row.get("prompt"))]
    return [_shown_group(group, MAX_SAMPLES, MAX_CHARACTERS) for group in by_prompt[:MAX_GROUPS]]


def _shown_group(rows: list[JsonObject], size: int, limit: int) -> ShownGroup:
    """Chooses a group's samples to show: the best, the worst and some between, each with its first few branches."""
    trajectories: list[list[JsonObject]] = []
    for row in rows:
        if not (row.get("branch_cause") and trajectories):
            trajectories.append([])
        trajectories[-1].append(row)
    rewards = [first["reward"] for first, *_ in trajectories if is_number(first.get("reward"))]
    are_all_scored = len(rewards) == len(trajectories)
    ranked = sorted(trajectories, key=lambda each: -each[0]["reward"]) if are_all_scored else trajectories
    prompts = [str(row.get("prompt")) for row in rows]
    # An episode of several agents has several prompts, and each is shown.
    prompt_limit = limit if len(set(prompts)) == 1 else limit // 3
    limits = {"prompt": prompt_limit, "response": limit, "label": 200, "reward_error": 400}
    chosen = sorted(evenly(ranked, size), key=lambda each: prompts.index(str(each[0].get("prompt"))))
    samples = [
        row
        | {name: shortened(row.get(name), most) for name, most in limits.items() if row.get(name) is not None}
        | {"reward_parts": _parts(row), "conversation": _messages(row, limit // min(len(branches), MAX_BRANCHES))}
        | {"branch": (number, len(branches))}
        for branches in chosen
        for number, row in enumerate(branches[:MAX_BRANCHES], 1)
    ]
    return ShownGroup(samples, len(chosen), len(trajectories), fmean(rewards) if rewards else None)


def _parts(row: JsonObject) -> list[tuple[str, Any]]:
    parts = from_json_text(row.get("reward_parts"))
    return [(name[:60], value) for name, value in parts.items()][:MAX_PARTS] if isinstance(parts, dict) else []


def _messages(row: JsonObject, limit: int) -> list[tuple[str, str]]:
    """A conversation's roles and texts, in about `limit` characters. A long one loses its middle."""
    if not isinstance(messages := from_json_text(row.get("conversation")), list):
        return []
    shown = [_role_and_text(message) for message in messages]
    if (num_left_out := len(shown) - (most := max(min(MAX_MESSAGES, limit // 100), 4))) > 1:
        shown[most // 2 : most // 2 + num_left_out] = [("", f"[… {num_left_out:,} messages left out …]")]
    # Short messages leave their room to the long ones.
    lengths = sorted(len(text) for _, text in shown)
    room = max((limit - sum(lengths[:at])) // (len(lengths) - at) for at in range(len(lengths))) if lengths else 0
    return [(role[:20], shortened(text, max(room, 60))) for role, text in shown]


def _role_and_text(message: JsonObject) -> tuple[str, str]:
    thinking = [f"<think>{text}</think>" for text in [message.get("reasoning_content")] if text]
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = [f"→ {each['name']}({json.dumps(each['arguments'], ensure_ascii=False)})" for each in functions]
    return message["role"], "\n".join(filter(None, [*thinking, message["content"], *calls]))


def shortened(value: Any, limit: int) -> str:
    """Cuts the middle out of a long text. It keeps twice as much of the end, where the answer is."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) <= limit:
        return text
    return f"{text[: limit // 3]}\n[… {len(text) - limit:,} characters left out …]\n{text[limit // 3 - limit :]}"
