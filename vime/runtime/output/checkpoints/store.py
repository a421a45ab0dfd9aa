"""The checkpoints and the final model on disk. Each is written under another name, and appears by a rename."""

import shutil
from pathlib import Path
from typing import NamedTuple

from vime.runtime.output.checkpoints.manifest import MANIFEST, Damaged, Manifest
from vime.runtime.output.metrics import is_number, read_metrics
from vime.runtime.output.paths import Output
from vime.runtime.system.results import checkpoints_by_step, unused_path
from vime.runtime.system.storage import read_json, retry_storage, write_whole
from vime.spec.models.outputs import Checkpoint

TRAINER = "trainer"  # a checkpoint's subfolder with the weights and the optimizer's state
_PARTIAL = ".partial"
# What the final model was trained with. People publish model/, so this stays beside it.
MODEL_SETTINGS = "model-settings.json"


def saved_checkpoints(output: Output) -> list[Path]:
    """The checkpoints' folders, newest first."""
    return list(retry_storage(output.checkpoints, lambda: checkpoints_by_step(output.root)).values())


class Best(NamedTuple):
    step: int
    value: float


def best_checkpoint(output: Output, metric: str) -> Best | None:
    """The checkpoint at which a metric is highest, by metrics.jsonl. Of equals, the earliest."""
    saved = saved_checkpoints(output)
    since = read_json(saved[0] / MANIFEST).get("best_since", 0) if saved else 0
    steps = {int(folder.name.removeprefix("step-")) for folder in saved}
    lines = (line for line in read_metrics(output.metrics) if line["step"] in steps and line["step"] > since)
    scored = (Best(line["step"], line[metric]) for line in lines if is_number(line.get(metric)))
    return max(scored, key=lambda each: each.value, default=None)


def final_manifest(output: Output) -> Manifest | None:
    """The final model's manifest, with its settings. None without a final model."""
    try:
        manifest = Manifest.read(output.model)
    except Damaged:
        return None
    private = read_json(output.root / MODEL_SETTINGS)
    return Manifest.model_validate(private) if private.get("step") == manifest.step else manifest


def begin(final: Path) -> Path:
    """Creates the hidden folder in which `final` is written."""
    partial = final.with_name(f".{final.name}{_PARTIAL}")

    def make() -> None:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)

    retry_storage(partial, make)
    return partial


def commit_checkpoint(output: Output, partial: Path, step: int, settings: Checkpoint) -> None:
    _rename(partial, output.checkpoint(step))
    prune(output, settings)


def prune(output: Output, settings: Checkpoint) -> None:
    """Deletes all checkpoints but the newest and the best. One that was saved only as a best is not counted."""
    saved, best = saved_checkpoints(output), settings.best and best_checkpoint(output, settings.best)
    counted = [folder for folder in saved if not (settings.best and read_json(folder / MANIFEST).get("is_extra"))]
    kept = {*saved[:1], *counted[: settings.keep if isinstance(settings.keep, int) else None]}
    kept |= {output.checkpoint(best.step)} if best else set()
    for old in (folder for folder in saved if folder not in kept):
        # Renamed first, so that no partly deleted checkpoint is seen. A later start removes what NFS keeps.
        shutil.rmtree(_rename(old, old.with_name(f".{old.name}.old{_PARTIAL}")), ignore_errors=True)


def commit_model(output: Output, partial: Path, manifest: Manifest) -> None:
    """Publishes the final model. If this run continues a shorter one, that run's model is kept beside it."""
    Manifest(step=manifest.step, data_position=manifest.data_position, settings={}).seal(partial)
    if retry_storage(output.model, output.model.exists):
        step = read_json(output.model / MANIFEST).get("step", "unknown")
        _rename(output.model, unused_path(output.root / f"model-step-{step}"))
    write_whole(output.root / MODEL_SETTINGS, manifest.model_dump_json(indent=2) + "\n")
    _rename(partial, output.model)


def discard_partials(output: Output) -> None:
    for folder in [*output.root.glob(f".*{_PARTIAL}"), *output.checkpoints.glob(f".*{_PARTIAL}")]:
        shutil.rmtree(folder, ignore_errors=True)
    for file in output.rollouts.glob(f".*{_PARTIAL}"):
        file.unlink(missing_ok=True)


def _rename(source: Path, target: Path) -> Path:
    """Renames, with retries. Stalled storage may have done a rename that it reports as failed."""
    return retry_storage(source, lambda: target if target.exists() and not source.exists() else source.rename(target))
