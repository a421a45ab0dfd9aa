"""Finds credentials in a job, and explains how to pass each one through `secrets` instead."""

import re
from collections.abc import Iterator
from typing import Any

from vime.spec.credentials import holds_credential, is_credential, is_random, suspicion_of
from vime.spec.loading.tree import KeyPath, dotted, is_in_reward
from vime.spec.models.base import Section
from vime.spec.planning.environment import RUN_TIME_VARIABLES

_EXPORT = "under `secrets`, and export it where the job is launched"


def takes_secret_name(path: KeyPath) -> bool:
    """Whether a key takes a secret's name. Users often paste the secret itself there."""
    return path[:1] == ("secrets",) or _is_reward_key(path, "token")


def _is_reward_key(path: KeyPath, name: str) -> bool:
    return is_in_reward(path) and path[-1] == name and path[-2] not in ("sum", "weights", "cases")


def find_credentials(value: Any, path: KeyPath = (), name: str = "") -> Iterator[tuple[KeyPath, str]]:
    """Yields the path and text of each value that contains a credential, in a job or a map of settings."""
    if isinstance(value, Section | dict):
        entries = vars(value) if isinstance(value, Section) else value
        for key, inner in entries.items():
            if isinstance(inner, Section | dict | list | tuple | str | int):
                yield from find_credentials(inner, (*path, key), _name_of(key, entries, name))
    elif isinstance(value, list | tuple):
        for index, (before, item) in enumerate(zip(("", *value), value, strict=False)):
            is_flag_value = isinstance(before, str) and before.startswith("--") and "=" not in before
            is_flag = isinstance(item, str) and item.startswith("--")
            yield from find_credentials(item, (*path, index), before if is_flag_value and not is_flag else name)
    elif isinstance(value, str | int) and _is_exposed(str(value), path, name):
        yield path, str(value)


def _name_of(key: str, entries: dict[str, Any], outer: str) -> str:
    if key == "value" and isinstance(entries.get("name"), str):  # a variable, as Kubernetes lists them
        return str(entries["name"])
    # Not every value is secret in a map such as `api_keys: {judge: ...}` or `credentials: {user: ...}`.
    return "key" if suspicion_of(outer) and not suspicion_of(key) else key


def _is_exposed(text: str, path: KeyPath, name: str) -> bool:
    if takes_secret_name(path):
        return is_random(text)
    return is_credential(name, text) or (len(text) > 6 and holds_credential(text))


def unlisted_tokens(settings: dict[str, Any]) -> Iterator[KeyPath]:
    """Yields each reward `token` that is not in `secrets` and looks like the token itself."""

    def search(section: dict[str, Any], outer: KeyPath) -> Iterator[KeyPath]:
        for name, value in section.items():
            if isinstance(value, dict):
                yield from search(value, (*outer, name))
            elif _is_reward_key((*outer, name), "token") and is_credential("token", value) and value not in listed:
                yield (*outer, name)

    listed = settings.get("secrets", ())
    return search(settings, ())


def secrets_hint(path: KeyPath, text: str = "", is_upstream: bool = False) -> str:
    """Returns the hint for a credential at `path`: how to pass it through `secrets`."""
    place = dotted(path)
    if takes_secret_name(path):
        return f"write a variable's name in its place, such as SCORER_TOKEN; list that {_EXPORT}"
    if is_in_reward(path):
        in_function = "call the service from a reward function that reads os.environ"
        as_token = "" if is_upstream else f"set {dotted(path[:-1])}.token: SCORER_TOKEN for a bearer token, or "
        return f"take it out, and {as_token}{in_function}; list SCORER_TOKEN {_EXPORT}"
    if place == "env.RAY_AUTH_TOKEN":
        return "remove it, and export it in the launching shell; the scripts pass it on"
    if path[0] == "env" and path[-1] in RUN_TIME_VARIABLES:
        return "remove it; vime makes one for each run"
    if path[0] == "env":
        return f"remove it, list {path[-1]} {_EXPORT}"
    if place.startswith("rollout.generate_args"):
        variable = re.sub(r"\W", "_", "_".join(part for part in path[2:] if isinstance(part, str))).upper()
        return f'remove it, read os.environ["{variable}"] in your function, list {variable} {_EXPORT}'
    if place.startswith(("container.args", "cluster.slurm")):
        assigned = (match[1] for match in re.finditer(r"(\w+)=([^,=]*)(?![^,]*=)", text) if holds_credential(match[0]))
        return f"remove it with its flag, list {next(assigned, 'the variable')} {_EXPORT}; vime passes it on"
    return f"remove it; {_variable_instead(place.replace('-', '_'))}"


def _variable_instead(place: str) -> str:
    if place == "rollout.engine_args.api_key":
        return "vime gives the engines a key of its own"
    if place == "rollout.engine_args.hf_token" or place.startswith(("model.path", "model.weights", "model.reference")):
        return f"for a private model on the hub, list HF_TOKEN {_EXPORT}"
    if place.startswith(("tracking.wandb", "tracking.swanlab")):
        return f"list {place.split('.')[1].upper()}_API_KEY {_EXPORT}"
    return f"list the variable that its reader takes (such as WANDB_API_KEY) {_EXPORT}; every process of the job has it"
