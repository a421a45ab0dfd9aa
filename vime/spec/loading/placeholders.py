"""Placeholders for values that `vime import` could not know. A spec that still has one is refused."""

import re
from collections.abc import Iterator
from functools import reduce
from itertools import islice
from operator import getitem
from typing import Any

from vime.spec.findings import MAX_FINDINGS, Finding
from vime.spec.loading.exposure import find_credentials, secrets_hint, unlisted_tokens
from vime.spec.loading.tree import KeyPath, YamlNode, dotted
from vime.spec.loading.validation import Fault

CREDENTIAL = "a credential"  # what is left out on purpose, and must not be filled in

_OPENING = "<FILL IN: "
_PLACEHOLDER = re.compile(rf"{_OPENING}([^<>]{{0,200}})>")


def placeholder(what: str) -> str:
    return f"{_OPENING}{re.sub('[<>]', '', what)[:200]}>"


def is_placeholder(text: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(text))


def has_placeholder(value: object) -> bool:
    return _OPENING in str(value)


def hide_credentials(settings: dict[str, Any]) -> None:
    """Replaces each credential with a placeholder, so that lint explains where it belongs."""
    for path in [*dict(find_credentials(settings)), *unlisted_tokens(settings)]:
        parent: Any = reduce(getitem, path[:-1], settings)  # type: ignore[arg-type]
        parent[path[-1]] = placeholder(CREDENTIAL)


def with_placeholders(tree: YamlNode, faults: list[Fault]) -> list[Fault]:
    """Adds a fault for each placeholder, in place of any other fault of that value."""
    unfilled = list(islice(_unfilled(tree, ()), MAX_FINDINGS))
    paths = {fault.path for fault in unfilled}
    return unfilled + [fault for fault in faults if fault.path not in paths]


def _unfilled(node: YamlNode, path: KeyPath) -> Iterator[Fault]:
    if isinstance(node.value, dict):
        for name, entry in node.value.items():
            yield from _unfilled(entry.node, (*path, name))
    elif isinstance(node.value, list):
        for index, item in enumerate(node.value):
            yield from _unfilled(item, (*path, index))
    elif node.value and (match := _PLACEHOLDER.search(node.value)):
        key = dotted(path)
        wanted = f"the value that {match[1]} has on the nodes" if match[1].startswith("$") else match[1]
        hint = secrets_hint(path) if match[1] == CREDENTIAL else f"replace <FILL IN: ...> with {wanted}"
        yield Fault(Finding(node.position, "error", "placeholder", key, f"{key} is not filled in", hint), path, path)
