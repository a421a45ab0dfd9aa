"""The checkpoints and the final model on disk. Each is written under another name, and appears by a rename."""

import shutil
from pathlib import Path

from vime.runtime.checkpoints.manifest import MANIFEST, Manifest
from vime.runtime.output import Output
from vime.runtime.supervisor.earlier import checkpoints_by_step, unused_path
from vime.runtime.supervisor.records import read_json

_PARTIAL = ".partial"


def saved_checkpoints(output: Output) -> list[Path]:
    """Newest first."""
    return list(checkpoints_by_step(output.root).values())


def begin(final: Path) -> Path:
    """An empty folder to write `final` in."""
    partial = final.with_name(f".{final.name}{_PARTIAL}")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    return partial


def commit_checkpoint(output: Output, partial: Path, step: int, keep: int | str) -> None:
    partial.rename(output.checkpoint(step))
    for old in saved_checkpoints(output)[keep:] if isinstance(keep, int) else []:
        # Renamed first, so that no half of it keeps its name. What NFS holds open goes at the next start.
        shutil.rmtree(old.rename(old.with_name(f".{old.name}.old{_PARTIAL}")), ignore_errors=True)


def commit_model(output: Output, partial: Path, manifest: Manifest) -> None:
    """The model of a shorter run that this one continues is kept beside it."""
    manifest.seal(partial)
    if output.model.exists():
        step = read_json(output.model / MANIFEST).get("step", "unknown")
        output.model.rename(unused_path(output.root / f"model-step-{step}"))
    partial.rename(output.model)


def discard_partials(output: Output) -> None:
    for folder in [*output.root.glob(f".*{_PARTIAL}"), *output.checkpoints.glob(f".*{_PARTIAL}")]:
        shutil.rmtree(folder, ignore_errors=True)
