"""Reads the Hydra config files that a verl command names, as values that its overrides then replace."""

import posixpath
import re
from pathlib import Path

from vime.importers.draft import Draft
from vime.importers.launch import TrainingCommand
from vime.importers.nearby import below
from vime.importers.shell.commands import SCRIPT_FOLDER
from vime.importers.shell.values import ScriptError

# The configs whose defaults import knows. A recipe's is still read if it is there, since people edit it.
_KNOWN = re.compile(r"(dapo|(one_step_off_|fully_async_)?ppo)_(megatron_)?trainer")
_VERLS_FOLDER = "verl/trainer/config"
_MAX_FILES = 20


class ConfigFiles:
    def __init__(self, draft: Draft, launch: TrainingCommand, path: str, further: str | None) -> None:
        """`path` is --config-path, which is relative to the program's own folder. `further` is --config-dir."""
        self.draft, self.nearby = draft, launch.nearby
        self.values: dict[str, str] = {}
        self.unread: list[str] = []  # the known configs whose defaults hold
        self._files_left = _MAX_FILES
        self._is_usual = posixpath.basename(posixpath.normpath(path)) == "config"
        package = posixpath.dirname(launch.entry.replace(".", "/"))
        # The recipes are a repository of their own, which verl mounts as recipe/.
        starts = [package, package.removeprefix("recipe/"), self.nearby.readable(SCRIPT_FOLDER)]
        self._folders = [path] if path.startswith(("/", "<")) else [f"{start}/{path}" for start in starts]
        self._folders += [further] if further else []

    def read(self, name: str, is_primary: bool = True) -> None:
        name = name.removesuffix(".yaml")
        file = next(filter(None, (self.nearby.find(f"{folder}/{name}.yaml") for folder in self._folders)), None)
        is_verls = file.parent.match(_VERLS_FOLDER) if file else self._is_usual or not is_primary
        if is_verls and _KNOWN.fullmatch(name):
            self.unread.append(name)
            return
        try:
            if file is None:
                raise ScriptError("this file is not here, so its settings are not read")
            self._compose(file)
        except ScriptError as error:
            self.draft.account(f"--config-name={name}" if is_primary else f"{name}.yaml", "unsupported", str(error))
            self.unread.append(name)

    def _compose(self, file: Path) -> None:
        """Applies a file's `defaults` list in order. Its own values come last, unless the list places them."""
        self._files_left -= 1
        if self._files_left < 0:
            raise ScriptError("the config files name each other without end")
        settings = self.nearby.read(file)
        entries = [entry for entry in settings.pop("defaults", "").strip("[]").split(",") if entry]
        for key, value in below("defaults.", settings).items():
            group = key.partition(".")[2].removeprefix("override ")
            entries.append(f"{group}={value}" if group else value)
        for entry in entries if "_self_" in entries else [*entries, "_self_"]:
            if entry == "_self_":
                self.values |= {key: value for key, value in settings.items() if not _is_hydras(key)}
            elif entry.startswith("model_engine="):
                self.values["model_engine"] = entry.partition("=")[2]
            elif re.fullmatch(r"[\w.-]+", entry):
                self.read(entry, is_primary=False)
            else:
                self.draft.account(f"{entry} in {file.name}", "unsupported", "Hydra's config groups are not read")


def _is_hydras(key: str) -> bool:
    return key.startswith(("defaults.", "hydra.")) or key.endswith("._target_")
