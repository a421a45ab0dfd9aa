"""Finds the training command among a script's commands, with the variables that it gets."""

import json
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from vime.importers.masking import credentials_among, without_credentials
from vime.importers.nearby import Nearby, below
from vime.importers.shell.commands import Call, Trace
from vime.importers.shell.values import ScriptError, from_shell, hole, is_known
from vime.spec.loading.placeholders import placeholder

ENTRY_POINT = re.compile(
    r"(?:^|/)train(?:_async)?\.py$|^(?:verl|recipe|dapo)[\w.]*\.(?:main_(?:da|p)po(?:_sync|_v0)?|\w*async_main)$"
)
_OTHER_RECIPE = re.compile(r"recipe\.[\w.]{0,100}main\w{0,100}", re.ASCII)
# The end of the path of verl's own file for `ray job submit`. It has only variables that vime drops or derives.
_VERLS_RUNTIME_ENV = "verl/trainer/runtime_env.yaml"
_MAX_WORDS, _MAX_WORD = 2000, 8192


@dataclass(frozen=True)
class TrainingCommand:
    entry: str  # train.py's path, or verl's module
    arguments: list[str]
    env: dict[str, str]
    place: str
    ray_start: list[str]  # the head's
    unread: dict[str, str]  # other code that could affect the job, and why it was not read
    notes: list[str]
    nearby: Nearby

    @property
    def is_verl(self) -> bool:
        return not self.entry.endswith(".py")


def _entry_at(call: Call) -> int | None:
    """Finds the training program among the words. It follows a Python, which may be an unknown variable."""
    for at, word in enumerate(call.words[:60]):
        before = reversed(list(pairwise(("", *call.words[:at]))))
        program = next((w for flag, w in before if not w.startswith("-") and flag not in ("-X", "-W")), "")
        is_python = re.search(r"python[\d.]*$", program) or not is_known(program)
        if is_python and ENTRY_POINT.search(word[-200:]):
            return at
    return None


def has_launch(trace: Trace) -> bool:
    return any(_entry_at(call) is not None for call in trace.calls)


def find_launch(trace: Trace, script_folder: Path) -> TrainingCommand:
    """Returns the script's first training command, with its credentials masked."""
    launches = [(call, at) for call in trace.calls if (at := _entry_at(call)) is not None]
    if not launches:
        raise ScriptError(f"found no command that starts train.py or verl's main_ppo{_why_no_launch(trace)}")
    call, at = launches[0]
    if len(call.words) + len(call.env) > _MAX_WORDS or sum(map(len, call.words)) > 8 * _MAX_WORD:
        raise ScriptError(f"{call.place}: this command has more words or variables than any launch needs")
    unread = dict(trace.unread)
    for other, _ in launches[1:]:
        if other.words != call.words:
            unread[other.place] = f"another training run starts here; the first, at {call.place}, is imported"
            break
    if call.words[0] in ("ssh", "docker", "singularity", "apptainer"):
        unread[call.place] = f"`{call.words[0]}` gives the run an environment of its own"
    flags = ((flag, value) for flag, value in pairwise(call.words) if re.fullmatch(r"--[\w-]+", flag))
    secrets = credentials_among([*trace.assignments, *(pair for pair in flags if not pair[1].startswith("--"))])

    def readable(text: str) -> str:
        text = text if len(text) <= _MAX_WORD else hole("a very long value")
        return from_shell(without_credentials(text, secrets), placeholder)

    env = {name: readable(value) for name, value in call.env.items()}
    nearby, notes = Nearby(script_folder, readable(call.folder), readable), list[str]()
    env |= _runtime_env_file(call.words[:at], nearby, unread, notes) | _runtime_env_json(call, at, readable, unread)
    heads = (c.words for c in trace.calls if "--head" in c.words and "ray" in map(posixpath.basename, c.words[:20]))
    words = [readable(word) for word in call.words[at:]]
    ray_start = [readable(word) for word in next(heads, ())[:200]]
    return TrainingCommand(words[0], words[1:], env, call.place, ray_start, unread, notes, nearby)


def _why_no_launch(trace: Trace) -> str:
    modules = (word for call in trace.calls for flag, word in pairwise(call.words[:60]) if flag == "-m")
    if recipe := next(filter(_OTHER_RECIPE.fullmatch, modules), None):
        return f"; it starts {recipe}, a training loop that import does not know. Write the spec with `vime init`"
    return f"; it exits at {trace.last_exit}, perhaps because an --arg or --env is missing" if trace.last_exit else ""


def flag_value(words: list[str] | tuple[str, ...], flag: str) -> str | None:
    """Returns the value of `--flag VALUE` or `--flag=VALUE`, or None without the flag."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word == flag or word.startswith(f"{flag}="):
            return word.partition("=")[2] or following
    return None


def _runtime_env_file(
    words: tuple[str, ...], nearby: Nearby, unread: dict[str, str], notes: list[str]
) -> dict[str, str]:
    """Reads the variables of `ray job submit --runtime-env FILE`."""
    if (written := flag_value(words, "--runtime-env")) is None:
        return {}
    path = nearby.readable(written)
    try:
        if file := nearby.find(path):
            settings = nearby.read(file)
            if others := sorted({key.partition(".")[0] for key in settings} - {"env_vars", "working_dir", "excludes"}):
                notes.append(f"{file.name} also has {', '.join(others)}. The job's image must provide that instead.")
            return below("env_vars.", settings)
        if not path.endswith(_VERLS_RUNTIME_ENV):
            raise ScriptError(f"{posixpath.basename(path)} is not here")
        notes.append(f"{_VERLS_RUNTIME_ENV} is not here. If you have added variables to it, copy them into env.")
    except ScriptError as error:
        unread["--runtime-env"] = f"{error}; copy the variables that matter into env"
    return {}


def _runtime_env_json(call: Call, at: int, readable: Callable[[str], str], unread: dict[str, str]) -> dict[str, str]:
    """Reads the variables that `ray job submit` adds."""
    if (text := flag_value(call.words[:at], "--runtime-env-json")) is None:
        return {}
    try:
        variables = json.loads(text).get("env_vars", {})
        return {readable(name): readable(str(value)) for name, value in list(variables.items())[:_MAX_WORDS]}
    except (ValueError, AttributeError, RecursionError):
        unread["--runtime-env-json"] = "it is not known to be JSON; copy the variables that matter into env"
        return {}
