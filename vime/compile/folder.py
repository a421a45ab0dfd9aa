"""Writes and checks a job's generated folder. It is replaced atomically, and other people's files are kept."""

import difflib
import hashlib
import json
import os
import shutil
import signal
import stat
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

MANIFEST = ".vime-manifest.json"


class Folder:
    def __init__(self, path: Path, files: Mapping[str, str]) -> None:
        self.path = path
        self.wanted = {name: text.encode() for name, text in sorted(files.items())}
        hashes = {name: _hash(content) for name, content in self.wanted.items()}
        self.wanted[MANIFEST] = (json.dumps({"sha256": hashes}, indent=2) + "\n").encode()
        self.recorded = _recorded_hashes(path)
        names = sorted({*self.wanted, *self.recorded})
        self.present = {name: (path / name).read_bytes() for name in names if (path / name).is_file()}

    def hand_edits(self) -> list[str]:
        """Lists the files that a write would destroy: those edited since vime wrote them, or not written by vime."""
        return [
            str(self.path / name)
            for name, content in self.present.items()
            if name != MANIFEST and content != self.wanted.get(name) and _hash(content) != self.recorded.get(name)
        ]

    @property
    def is_stale(self) -> bool:
        return self.present != self.wanted or bool(self._unrunnable_scripts())

    def drift(self) -> str:
        """Returns a diff from the files on disk to the compiled ones. Empty if they are equal."""
        changed = [n for n in sorted({*self.wanted, *self.present}) if self.present.get(n) != self.wanted.get(n)]
        diffs = [self._diff(name) for name in changed if name != MANIFEST or len(changed) == 1]
        return "".join(diffs + [f"{path} is not executable\n" for path in self._unrunnable_scripts()])

    def _unrunnable_scripts(self) -> list[Path]:
        scripts = [self.path / name for name in self.present if _is_script(name)]
        return [path for path in scripts if not path.stat().st_mode & stat.S_IXUSR]

    def _diff(self, name: str) -> str:
        old, new = (
            side.get(name, b"").decode(errors="replace").splitlines(True) for side in (self.present, self.wanted)
        )
        lines = difflib.unified_diff(old, new, str(self.path / name), f"{self.path / name} (compiled)")
        return "".join(line if line.endswith("\n") else f"{line}\n" for line in lines)

    def write(self) -> None:
        """Writes all files to a staging folder, then moves them in. The folder itself stays, since a job may use it."""
        target = self.path.resolve()
        staged = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            for name, content in self.wanted.items():
                (staged / "new" / name).parent.mkdir(parents=True, exist_ok=True)
                mode = 0o777 if _is_script(name) else 0o666  # less the umask
                with open(os.open(staged / "new" / name, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
                    file.write(content)
            if target.exists():
                self._move_in(staged, target)
            else:
                (staged / "new").rename(target)
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def _move_in(self, staged: Path, target: Path) -> None:
        """Renames the staged files into place. A failure undoes the renames, and signals wait until the end."""
        moves = [(target / name, staged / "old" / name) for name in self.present]
        moves += [(staged / "new" / name, target / name) for name in self.wanted]
        signals = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
        try:
            with ExitStack() as undo:
                for source, destination in moves:
                    destination.parent.mkdir(parents=True, exist_ok=True)
                    undo.callback(source.rename(destination).rename, source)
                undo.pop_all()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, signals)
            folders = {folder for name in [*self.present, *self.wanted] for folder in Path(name).parents[:-1]}
            for folder in sorted((target / folder for folder in folders), reverse=True):
                with suppress(OSError):
                    folder.rmdir()  # if it is empty, as a removed node's is


def _is_script(name: str) -> bool:
    return name.endswith((".sh", ".sbatch"))


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _recorded_hashes(path: Path) -> dict[str, str]:
    """Reads the manifest's hashes. Paths outside the folder are ignored, since a bad merge may have added them."""
    try:
        hashes = dict(json.loads((path / MANIFEST).read_bytes())["sha256"])
        inside = path.resolve()
        return {name: value for name, value in hashes.items() if (path / name).parent.resolve().is_relative_to(inside)}
    except (OSError, ValueError, KeyError, TypeError):
        return {}
