"""Finds and reads the YAML files that a training command names: Ray's runtime environment, and config files."""

import os
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from vime.importers.shell.commands import MAX_LEVELS_UP, SCRIPT_FOLDER
from vime.importers.shell.source import read_script
from vime.importers.shell.values import ScriptError, from_shell, to_shell
from vime.spec.findings import SpecError
from vime.spec.loading.parser import parse
from vime.spec.loading.placeholders import has_placeholder, placeholder
from vime.spec.loading.tree import YamlNode

_SCRIPT_FOLDER, _START = from_shell(SCRIPT_FOLDER, placeholder), placeholder("$PWD")
_MAX_SETTINGS = 2000


@dataclass(frozen=True)
class Nearby:
    """Where a command's relative paths lead, on the nodes and beside the script."""

    script_folder: Path
    working_folder: str  # the command's, which may have placeholders
    readable: Callable[[str], str]  # converts the shell's text, and masks its credentials

    def absolute(self, path: str) -> str:
        """Makes a relative path start at the command's working folder."""
        if path.startswith(("/", "<")):
            return path
        return f"{self.working_folder}/{posixpath.normpath(path)}".removesuffix("/.")

    def find(self, path: str) -> Path | None:
        """Finds a file on this machine. The command may start in the script's folder, or in one above it."""
        whole = self.absolute(path).replace(_SCRIPT_FOLDER, str(self.script_folder))
        starts = [self.script_folder, *self.script_folder.parents[:MAX_LEVELS_UP]]
        paths = (os.path.normpath(whole.replace(_START, str(start))) for start in starts)
        return next((Path(each) for each in paths if not has_placeholder(each) and os.path.isfile(each)), None)

    def read(self, file: Path) -> dict[str, str]:
        """Returns a file's values as text, by their dotted keys. Raises ScriptError with the reason if it cannot."""
        try:
            settings = flat_map(read_script(file).encode("latin-1").decode())
        except (ScriptError, UnicodeError):
            settings = None
        if settings is None:
            raise ScriptError(f"{file.name} is not a YAML map of at most 256 KiB")
        if len(settings) > _MAX_SETTINGS:
            raise ScriptError(f"{file.name} has more than {_MAX_SETTINGS} settings")
        return {self.readable(to_shell(key)): self.readable(to_shell(text)) for key, text in settings.items()}


def flat_map(text: str) -> dict[str, str] | None:
    """Returns a YAML map's values by their dotted keys, or None if the text is no such map."""
    try:
        root = parse(text, "").root
    except SpecError:
        return None
    return {} if root is None else dict(_flattened(root, "")) if isinstance(root.value, dict) else None


def _flattened(node: YamlNode, key: str) -> Iterator[tuple[str, str]]:
    """Yields the values as Hydra's overrides write them. A list that holds maps has its items' numbers as keys."""
    value = node.value
    if isinstance(value, list) and not any(isinstance(item.value, dict | list) for item in value):
        yield key, "[" + ",".join("null" if item.value is None else str(item.value) for item in value) + "]"
    elif isinstance(value, dict | list):
        items = enumerate(value) if isinstance(value, list) else ((name, each.node) for name, each in value.items())
        for name, item in items:
            yield from _flattened(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, "null" if value is None else str(value)


def below(prefix: str, settings: dict[str, str]) -> dict[str, str]:
    """Returns the settings whose keys start with a prefix, without it."""
    return {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}
