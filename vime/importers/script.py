"""Imports a launch script, or one inside a page of Markdown or copied text, as a draft of a spec."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from vime.importers.draft import Draft, job_name
from vime.importers.environment import import_variables
from vime.importers.launch import TrainingCommand, find_launch, flag_value, has_launch
from vime.importers.model import use_trainer_of_family
from vime.importers.names import refuse_by_names
from vime.importers.page import script_in
from vime.importers.shell.commands import Trace
from vime.importers.shell.interpreter import follow
from vime.importers.shell.source import read_script
from vime.importers.shell.values import ScriptError
from vime.importers.slime.job import import_slime
from vime.importers.verl.job import import_verl
from vime.spec.models.hardware import HARDWARE

# In a word that ran as a command of its own, because a backslash is missing or a comment stands before it.
_CUT_OFF = re.compile(r"--[a-z][\w-]*|\+*[a-z_]+(?:\.\w+)+(?==)", re.ASCII)
_MODEL_OPTIONS = ("--hf-checkpoint", "actor_rollout_ref.model.path=")
_MAX_NAMED = 12


def import_script(
    path: Path,
    hardware: str | None = None,
    runtime: str | None = None,
    env: Mapping[str, str] | None = None,
    arguments: Sequence[str] = (),
) -> Draft:
    """Imports a script, or raises ScriptError. It reads only the script and the files that it names."""
    text = script_in(path, read_script(path))
    trace, launch = trace_launch(path, text, hardware, env or {}, arguments)
    is_compiled = "\n# Written by vime " in text
    draft = Draft(f"Imported from {path.name} by `vime import`.")
    draft.set("name", _name(path, launch, is_compiled))
    draft.set("runtime", runtime or ("upstream" if is_compiled else "bundled"))
    if launch.is_verl and runtime == "upstream":
        raise ScriptError(f"{path} starts verl, whose settings upstream's train.py does not have; drop --runtime")
    for place, why in launch.unread.items():
        draft.account(Path(place).name, "unsupported", why)
    (import_verl if launch.is_verl else import_slime)(draft, launch, hardware)
    refuse_by_names(draft, launch.is_verl)
    use_trainer_of_family(draft)
    import_variables(draft, launch.env)
    _note_assumptions(draft, trace)
    draft.notes += launch.notes
    if arguments and _ignores_arguments(path, text, hardware, env or {}, launch):
        draft.notes.append('--arg changed nothing. For arguments to reach the training command, end it with "$@".')
    if trace.has_probed and hardware is None:
        draft.notes.append("The script probes for NPUs, and was told that it has them.")
    return draft


def trace_launch(
    path: Path, text: str, hardware: str | None, env: Mapping[str, str], arguments: Sequence[str]
) -> tuple[Trace, TrainingCommand]:
    """Evaluates a script without running it, and finds its training command."""
    trace = follow(path, text, arguments, env, has_launch, HARDWARE[hardware or "a2"].is_ascend)
    try:
        return trace, find_launch(trace, path.resolve().parent)
    except ScriptError as error:
        raise ScriptError(f"{path}: {error}") from None


def _ignores_arguments(
    path: Path, text: str, hardware: str | None, env: Mapping[str, str], launch: TrainingCommand
) -> bool:
    """Whether the script starts the same command without its arguments."""
    try:
        _, plain = trace_launch(path, text, hardware, env, ())
    except ScriptError:
        return False
    return (plain.entry, plain.arguments, plain.env) == (launch.entry, launch.arguments, launch.env)


def _name(path: Path, launch: TrainingCommand, is_compiled: bool) -> str:
    if not is_compiled:
        return job_name(re.sub(r"^run[-_]", "", path.stem))
    if save := flag_value(launch.arguments, "--save"):
        return job_name(Path(save).parent.name)
    folder = path.resolve().parent
    return job_name((folder.parent.parent if path.name == "launch.sh" else folder).name)


def _note_assumptions(draft: Draft, trace: Trace) -> None:
    strays = [(call, match[0]) for call in trace.calls if (match := _CUT_OFF.match(call.words[0]))]
    for call, name in strays[:_MAX_NAMED]:
        stray = f"{name} at {Path(call.place).name}"
        if any(word.startswith(_MODEL_OPTIONS) for word in call.words):
            draft.account(stray, "unsupported", "the command is cut off before its model; add the missing backslash")
        else:
            draft.notes.append(f"{stray} is cut off from the command before it, so it never took effect.")
    if names := [name for name in trace.assumed_unset if name != "@"]:
        listed = ", ".join(names[:_MAX_NAMED])
        if len(names) > _MAX_NAMED:
            listed += f" and {len(names) - _MAX_NAMED} more"
        draft.notes.append(f"Taken as unset, so that the script's defaults hold: {listed}. --env gives a value.")
