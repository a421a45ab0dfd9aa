"""Decides, without writing anything, what a start does with the results that its output already holds."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vime.runtime.checkpoints.manifest import Damaged, Manifest
from vime.runtime.checkpoints.settings import MISSING, learning_settings
from vime.runtime.checkpoints.store import saved_checkpoints
from vime.runtime.errors import JobError
from vime.runtime.metrics import read_metrics
from vime.runtime.output import Output
from vime.runtime.supervisor.earlier import differences
from vime.runtime.supervisor.records import STATUS, read_json
from vime.spec.models import Job


@dataclass
class Start:
    manifest: Manifest  # where the run stands; at step 0 it starts over
    is_finished: bool = False
    damaged: dict[Path, str] = field(default_factory=dict)  # newer checkpoints, and what is wrong with each


def decide(job: Job, *, is_fresh: bool, accepts_changes: bool, is_restart: bool, verifies: bool) -> Start:
    output, settings = Output.of(job), learning_settings(job)
    if is_fresh and not is_restart:
        return Start(Manifest(settings=settings))
    final = _final_manifest(output)
    if final and not differences(final.settings, settings) and _is_long_enough(job, output, final):
        return Start(final, is_finished=True)

    damaged: dict[Path, str] = {}
    for folder in saved_checkpoints(output):
        try:
            saved = Manifest.read(folder)
            manifest = _with_settings(saved, settings, folder, accepts_changes)
            if verifies:
                saved.verify(folder)
            return Start(manifest, damaged=damaged)
        except Damaged as error:
            damaged[folder] = str(error)
    if damaged or not is_restart:
        _require_nothing_to_lose(job, output, damaged)
    return Start(Manifest(settings=settings))


def _final_manifest(output: Output) -> Manifest | None:
    try:
        return Manifest.read(output.model)
    except Damaged:
        return None


def _last_job(output: Output) -> Any:
    """Not validated, since another version may have written it."""
    return read_json(output.job_file).get("job", {})


def _is_long_enough(job: Job, output: Output, final: Manifest) -> bool:
    if job.train.steps:
        return final.step >= job.train.steps
    # How many steps an epoch has is known only once the data has been read, as it was for the last start.
    last_epochs = _last_job(output).get("train", {}).get("epochs", 0)
    return final.step == read_json(output.root / STATUS).get("steps") and last_epochs >= job.train.epochs


def _with_settings(saved: Manifest, settings: dict[str, object], folder: Path, accepts_changes: bool) -> Manifest:
    changes = differences(saved.settings, settings)
    if missing := [value for value in settings.values() if str(value).startswith(MISSING)]:
        raise JobError(f"to resume, the job's inputs must be here, but {missing[0]}; is its storage mounted?")
    if saved.settings["train.backend"] != settings["train.backend"]:
        raise JobError(
            f"{folder} was saved by {saved.settings['train.backend']}, and no other train.backend can load it; "
            "change that back, or pass --fresh"
        )
    if changes and not accepts_changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise JobError(
            f"what the job learns has changed since {folder} was saved:{listed}\n"
            "undo that, resume anyway with --accept-changes, or start over with --fresh"
        )
    accepted = [*saved.accepted_changes, *(f"after step {saved.step}, {change}" for change in changes)]
    return saved.model_copy(update={"settings": settings, "accepted_changes": accepted})


def _require_nothing_to_lose(job: Job, output: Output, damaged: dict[Path, str]) -> None:
    """Only a job that died before its first checkpoint was due starts over by itself."""
    steps_done = max((line["step"] for line in read_metrics(output.metrics)), default=0)
    last_checkpoint = _last_job(output).get("checkpoint", job.checkpoint and dict(job.checkpoint))
    if damaged or output.model.exists() or steps_done > (last_checkpoint["every"] if last_checkpoint else 0):
        details = "".join(f"\n  {folder.name} is damaged: {why}" for folder, why in damaged.items())
        raise JobError(
            f"{output.root} holds {steps_done} finished steps, but no usable checkpoint to resume from{details}\n"
            "pass --fresh to move it aside and start over, or give the job another name"
        )
