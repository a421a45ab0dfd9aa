"""Chooses a rehearsal's data and hooks: the job's own if this machine has them, or else stand-ins."""

import glob
import json
import os
import re
import shutil
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vime.rehearsal.hook import EVAL_PROMPTS, FILTER_WRAPPER, SETTINGS_VARIABLE, STAND_IN_REWARD, WRAPPER, Settings
from vime.rehearsal.miniature import Miniature
from vime.rehearsal.shrink import RESPONSE_TOKENS, STEPS, small_sampling
from vime.runtime.algorithm.functions import ADVANTAGE, FILTER, POLICY_LOSS
from vime.runtime.output.tracking import enabled_trackers, is_tracker_installed
from vime.runtime.system.errors import JobError
from vime.spec.loading.tree import put
from vime.spec.models import Job
from vime.spec.models.algorithm import preset
from vime.spec.models.base import as_tuple
from vime.spec.models.inputs import Rows
from vime.spec.models.rewards import FROM_AGENT, CustomReward, Reward, nested_rewards

_ROWS, _PROMPT_TOKENS, _AGENT_PROCESSES = 16, 256, 2
_GRPO = preset("grpo")
_BUILT_IN_PARTS: dict[str, tuple[str, dict[str, Any]]] = {
    ADVANTAGE: ("advantage", {"algorithm.advantage": _GRPO.advantage}),
    POLICY_LOSS: (
        "policy loss",
        {f"algorithm.{name}": getattr(_GRPO, name) for name in ("policy_loss", "clip_low", "clip_high")},
    ),
    FILTER: ("filter", {FILTER: None}),
}


def use_data(mini: Miniature, calls_urls: bool) -> None:
    job = mini.job
    mini.changes["reward"] = _reward(mini, "reward", job.reward, calls_urls)
    if job.trains and job.data.path:
        mini.changes["data.path"] = _files(mini, "data", job.sources["data"])
    elif job.trains:
        sources = job.data.mixed.items()
        mini.changes["data.sources"] = {name: _rows(mini, f"data {name}", each, calls_urls) for name, each in sources}
    if _has_made_up_rows(job):
        longest_suffix = max(len(rows.prompt_suffix.encode()) for rows in job.all_rows.values())
        mini.make_room_for_prompts(_PROMPT_TOKENS + longest_suffix)
    if job.eval:
        mini.changes["eval.data"] = {
            name: _rows(mini, f"eval {name}", entry, calls_urls) | small_sampling(entry)
            for name, entry in job.eval.sets.items()
        }
        mini.table.shrunk["evaluation"] = f"every row is read, and {EVAL_PROMPTS} of each set are answered"
    else:
        rows = Rows(
            path="sums.jsonl", prompt_key=job.data.prompt_key, label_key=job.data.label_key, reward="last_number"
        )
        sums = rows.model_dump(exclude_none=True) | {"path": _write_sums(mini, "eval", rows)}
        response = min(job.rollout.max_response_tokens, RESPONSE_TOKENS)
        settings = {"every": STEPS, "at_start": False, "max_response_tokens": response}
        mini.changes["eval"] = settings | {"data": {"sums": sums}}
        mini.table.replaced["evaluation"] = "a set of made-up sums, since the job has none"


def _rows(mini: Miniature, topic: str, rows: Rows, calls_urls: bool) -> dict[str, Any]:
    reward = _reward(mini, "reward" if rows.reward == mini.job.reward else f"{topic}'s reward", rows.reward, calls_urls)
    return rows.model_dump(exclude_none=True) | {"path": _files(mini, topic, rows), "reward": reward}


def _has_made_up_rows(job: Job) -> bool:
    return not all(any(map(_is_here, as_tuple(rows.path))) for rows in (job.sources or job.all_rows).values())


def _is_here(path: str) -> bool:
    return os.path.exists(path) or any(glob.iglob(path, recursive=True))


def _files(mini: Miniature, topic: str, rows: Rows) -> list[str]:
    paths = as_tuple(rows.path)
    present = list(filter(_is_here, paths))
    keys = f"{rows.prompt_key} and {rows.label_key}"
    if present:
        mini.table.exercised[topic] = f"every row of {', '.join(present)}, by the columns {keys}"
    if absent := ", ".join(path for path in paths if path not in present):
        instead = "nothing" if present else f"made-up sums, in the columns {keys},"
        mini.table.replaced[topic] = f"{instead} for {absent}, which this machine lacks"
        mini.table.unknown[topic] = "whether the real rows have those columns, and labels that can be scored"
    return present or [_write_sums(mini, topic, rows)]


def _write_sums(mini: Miniature, name: str, settings: Rows) -> str:
    rows = [_sum_row(number, settings, mini.job.data.chat_template is False) for number in range(_ROWS)]
    is_parquet = as_tuple(settings.path)[0].lower().endswith(".parquet")
    path = mini.folder / f"{name.replace(' ', '-')}.{'parquet' if is_parquet else 'jsonl'}"
    if is_parquet:
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def _sum_row(number: int, settings: Rows, is_plain: bool) -> dict[str, Any]:
    text = f"{number}+7=?"
    row: dict[str, Any] = {}
    for _, reward in nested_rewards("", settings.reward):
        if isinstance(reward, CustomReward) and reward.by and reward.cases:  # the rows take the cases in turn
            put(row, reward.by, list(reward.cases)[number % len(reward.cases)])
    put(row, settings.label_key, str(number + 7))
    put(row, settings.prompt_key, text if is_plain else [{"role": "user", "content": text}])
    return row


def _reward(mini: Miniature, topic: str, reward: Reward, calls_urls: bool) -> Any:
    if reward == FROM_AGENT and _why_no_conversation(mini):
        return {"function": STAND_IN_REWARD}
    if not isinstance(reward, CustomReward):
        return reward
    if reward.url and not calls_urls:
        mini.table.replaced[topic] = "a comparison with the label for the URL, which only --call-reward-url calls"
    elif reward.function and (why := _why_absent(mini, reward.function)):
        mini.table.replaced[topic] = f"a comparison with the label for {why}"
    elif reward.function and _has_made_up_rows(mini.job) and b"solution_str" in _source(mini, reward.function):
        why = "which would read verl's columns, and the made-up rows have none"
        mini.table.replaced[topic] = f"a comparison with the label for {reward.function}, {why}"
    elif reward.token and not os.environ.get(reward.token):
        raise JobError(f"--call-reward-url needs the secret {reward.token}; export it")
    else:
        return reward.model_dump(exclude_none=True) | _members(mini, topic, reward, calls_urls)
    return {"function": STAND_IN_REWARD}


def _members(mini: Miniature, topic: str, reward: CustomReward, calls_urls: bool) -> dict[str, Any]:
    """The parts of a sum, or the cases of a choice, each with a stand-in where it needs one."""
    members: dict[str, Any] = {
        key: {name: _reward(mini, f"{topic} {name}", each, calls_urls) for name, each in named.items()}
        for key, named in {"sum": reward.sum, "cases": reward.cases}.items()
        if named
    }
    if reward.otherwise:
        members["otherwise"] = _reward(mini, f"{topic} otherwise", reward.otherwise, calls_urls)
    return members


def _why_absent(mini: Miniature, function: str) -> str | None:
    """Returns why a function needs a stand-in. If all of python_path is here, a failed import is a real error."""
    folders, package = mini.job.python_path, function.partition(".")[0]
    absent = [folder for folder in folders if not os.path.isdir(folder)]
    if not absent or PathFinder.find_spec(package, list(folders)) or _is_installed(mini, function):
        return None
    return f"{function}, since this machine lacks {', '.join(absent)}"


def _is_installed(mini: Miniature, function: str) -> bool:
    """Whether an installed module defines the function. Another module with the same name does not count."""
    name = function.rpartition(".")[2]
    return bool(re.search(rb"\b%b\b|import \*" % re.escape(name.encode()), _source(mini, function)))


def _source(mini: Miniature, function: str) -> bytes:
    """The text of a function's module, without importing it. Empty if this machine lacks it."""
    package, *modules, _ = function.split(".")
    spec = PathFinder.find_spec(package, list(mini.job.python_path)) or find_spec(package)
    for module in modules:
        spec = PathFinder.find_spec(module, list(spec.submodule_search_locations or ())) if spec else None
    return Path(spec.origin).read_bytes() if spec and spec.origin and spec.has_location else b""


def _why_no_conversation(mini: Miniature) -> str | None:
    """Returns why the tools or the agent cannot run here. A container may have a program that this machine lacks."""
    rollout = mini.job.rollout
    if command := rollout.agent and rollout.agent.command:
        absent = [word for word in command[:2] if os.path.isabs(word) and not os.path.isdir(os.path.dirname(word))]
        absent += [command[0]] if mini.job.container and not shutil.which(command[0]) else []
        absent += [folder for folder in mini.job.python_path if "-m" in command and not os.path.isdir(folder)]
        return f"the agent, since this machine lacks {absent[0]}" if absent else None
    functions = rollout.functions if rollout.has_conversations else ()
    return next(filter(None, (_why_absent(mini, function) for function in functions)), None)


def _script_conversations(mini: Miniature, replies: Path | None) -> None:
    if why := _why_no_conversation(mini):
        mini.changes |= {"rollout.tools": None, "rollout.max_turns": None, "rollout.agent": None}
        mini.table.replaced["generation"] = f"one call to an engine for {why}"
        return
    if agent := mini.job.rollout.agent:
        mini.changes["rollout.agent.processes"] = min(agent.processes, _AGENT_PROCESSES)
        mini.changes["rollout.agent.timeout"] = min(agent.timeout, mini.value("stall_timeout") / 2)
    first = f"those of {replies}, then " if replies else ""
    mini.table.replaced["answers"] = (
        f"a random model writes noise, so the text of its replies is scripted: {first}a call of each tool with "
        "made-up arguments, then a right or a wrong answer; a little noise on each reward keeps groups from being flat"
    )


def wrap_generation(mini: Miniature, replies: Path | None = None) -> None:
    job, function = mini.job, mini.job.rollout.generate
    if function and function != "multi_agent" and (why := _why_absent(mini, function)):
        mini.table.replaced["generation"], function = f"one call to an engine for {why}", None
    absent = {key: why for key, path in job.algorithm.functions.items() if (why := _why_absent(mini, path))}
    use_built_in_algorithm(mini, absent)
    if group_filter := None if FILTER in absent else job.algorithm.functions.get(FILTER):
        mini.changes[FILTER] = FILTER_WRAPPER
        mini.table.replaced["filter"] = f"{group_filter} is called, but every second group is kept whatever it says"
    records = mini.folder / "records.jsonl"
    settings = Settings(
        generate=function, group_filter=group_filter, has_eval=bool(job.eval), records=records, replies=replies
    )
    mini.changes["rollout.generate"] = WRAPPER
    mini.changes["env"][SETTINGS_VARIABLE] = settings.model_dump_json()
    mini.changes["python_path"] = [folder for folder in job.python_path if os.path.isdir(folder)]
    mini.table.replaced["answers"] = (
        "a random model writes noise, so most responses' text gets an ending with </think> and a right or a "
        "wrong answer; a little noise on each reward keeps groups from being flat"
    )
    if job.rollout.has_conversations:
        _script_conversations(mini, replies)


def use_built_in_algorithm(mini: Miniature, functions: dict[str, str]) -> None:
    """Replaces these of the algorithm's functions. `functions` has what to say about each key."""
    for key, why in functions.items():
        topic, built_in = _BUILT_IN_PARTS[key]
        mini.changes |= built_in
        mini.table.replaced[topic] = f"GRPO's for {why}"
    if functions and mini.value("rollout.samples_per_prompt") == 1:  # GRPO's parts compare samples
        mini.changes["rollout.samples_per_prompt"] = 2


def keep_to_this_machine(mini: Miniature) -> None:
    job = mini.job
    trackers = enabled_trackers(job)
    offline = {
        name: settings.model_dump(exclude={"path"}) | ({} if name == "tensorboard" else {"mode": "offline"})
        for name, settings in trackers.items()
        if is_tracker_installed(name)
    }
    env = {name: value for name, value in job.env.items() if not _is_elsewhere(name, value)}
    secrets = [name for name in job.secrets if os.environ.get(name)]
    mini.changes |= {"output_root": str(mini.folder / "runs"), "tracking": offline, "env": env, "secrets": secrets}
    if offline:
        mini.table.exercised["tracking"] = f"{', '.join(offline)}, offline"
    left_out = [
        *(f"tracking.{name} (not installed)" for name in trackers if name not in offline),
        *(f"env.{name}" for name in job.env if name not in env),
        *(f"the secret {name} (not set)" for name in job.secrets if name not in secrets),
    ]
    if left_out:
        mini.table.unknown["site settings"] = f"{', '.join(left_out)}, which the rehearsal went without"


def _is_elsewhere(name: str, value: str) -> bool:
    is_absent_path = value.startswith("/") and not os.path.exists(value.partition(":")[0])
    return is_absent_path or name.startswith(("WANDB_", "SWANLAB_")) or name == "TMPDIR"
