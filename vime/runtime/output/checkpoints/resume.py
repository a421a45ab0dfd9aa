"""Decides, without writing anything, what a start does with the results that its output already holds."""

import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from vime.runtime.algorithm.schedule import learning_rate
from vime.runtime.output.checkpoints.fingerprints import MISSING, code_fingerprints, files_fingerprint, text_fingerprint
from vime.runtime.output.checkpoints.manifest import Damaged, Manifest
from vime.runtime.output.checkpoints.settings import CONTEXT, changed_settings, has_default_context, learning_settings
from vime.runtime.output.checkpoints.store import final_manifest, saved_checkpoints
from vime.runtime.output.metrics import read_metrics
from vime.runtime.output.paths import Output
from vime.runtime.system.errors import JobError
from vime.runtime.system.storage import read_json
from vime.spec.models import Job

if TYPE_CHECKING:
    from vime.runtime.data.prompt_source import PromptSource

Verify = Callable[[Manifest, Path], None]  # raises Damaged


@dataclass
class Start:
    manifest: Manifest  # where the run stands; at step 0 it starts over
    is_finished: bool = False
    goes_back: bool = False  # to a checkpoint that --from-step names
    damaged: dict[Path, str] = field(default_factory=dict)  # newer checkpoints, and what is wrong with each


def decide(
    job: Job, *, is_fresh: bool, accepts_changes: bool, is_restart: bool, verify: Verify, from_step: int | None = None
) -> Start:
    """Returns where the job starts: at step 0, at its newest sound checkpoint, or at `from_step`. Raises a refusal."""
    output, now = Output.of(job), _Comparison(job)
    if is_fresh and not is_restart:
        return Start(Manifest(settings=now.settings))
    if not job.trains:
        _require_no_training(output)
        return Start(Manifest(settings=now.settings))
    if from_step is not None and not is_restart:
        return Start(_going_back(output, now, from_step, accepts_changes, verify), goes_back=True)
    final = final_manifest(output)
    if final and not now.changes(final) and final.step >= now.num_steps(final):
        now.require_length(final, output.model)
        return Start(final, is_finished=True)

    damaged: dict[Path, str] = {}
    for folder in saved_checkpoints(output):
        try:
            saved = Manifest.read(folder)
            manifest = now.continuing(saved, folder, accepts_changes)
            verify(saved, folder)
            return Start(manifest, damaged=damaged)
        except Damaged as error:
            damaged[folder] = str(error)
    if damaged or not is_restart:
        _require_nothing_to_lose(job, output, damaged)
    return Start(Manifest(settings=now.settings))


def noting_hook_changes(start: Manifest, job: Job) -> Manifest:
    """Records changed hook code and a changed reward URL. Call it once the hooks are imported.

    Neither refuses a resume: fixing a hook or moving its service is a usual step after a failure.
    """
    modules = code_fingerprints(job.functions, job.python_path)
    hooks = {f"code in the module {module}": digest for module, digest in modules.items()}
    command = (job.rollout.agent and job.rollout.agent.command) or ()
    hooks |= {f"code in {word}": files_fingerprint([word]) for word in command[:2] if os.path.isfile(word)}
    hooks |= {f"{key}.url": text_fingerprint(url) for key, each in job.custom_rewards.items() if (url := each.url)}
    changes = [f"new {name}" for name, digest in hooks.items() if start.hooks.get(name, digest) != digest]
    return start.with_changes(changes).model_copy(update={"hooks": hooks})


class _Comparison:
    """Compares the job that is starting with what an earlier start saved."""

    def __init__(self, job: Job) -> None:
        self.job, self.settings = job, learning_settings(job)

    def num_steps(self, saved: Manifest) -> int:
        return self.job.train.steps or self._source.num_steps(saved.step, saved.data_position)

    @cached_property
    def _source(self) -> "PromptSource":
        # Imported late: they take a second, and only a job of epochs reads its data here.
        from vime.runtime.data.prompt_source import PromptSource
        from vime.runtime.models.tokenizer import tokenizer_of

        return PromptSource.load(self.job, tokenizer_of(self.job.model))

    def changes(self, saved: Manifest) -> list[str]:
        return changed_settings(saved.settings, self.settings, self.job)

    def continuing(self, saved: Manifest, folder: Path, accepts_changes: bool) -> Manifest:
        """Returns the manifest to resume from. Raises if the job cannot, or should not, resume from `saved`."""
        if missing := [value for value in self.settings.values() if str(value).startswith(MISSING)]:
            raise JobError(f"to resume, the job's inputs must be here, but {missing[0]}; is its storage mounted?")
        if (backend := saved.settings["train.backend"]) != self.job.train.backend:
            raise JobError(
                f"{folder} was saved by {backend}, and no other train.backend can load it; "
                "change that back, or pass --fresh"
            )
        self.require_length(saved, folder)
        changes = self.changes(saved)
        if misfit := next((change for change in changes if change.startswith("train.lora")), None):
            raise JobError(
                f"{folder} fits only the train.lora that it was saved with ({misfit}); change that back, "
                "or turn it into a model with `vime export` and start a new job from that"
            )
        if not any(change.startswith("train.optimizer.") for change in changes):
            changes += self._moved_schedule(saved)
        if changes and not accepts_changes:
            listed = "".join(f"\n  {change}{self._advice(change, saved)}" for change in changes)
            raise JobError(
                f"what the job learns has changed since {folder} was saved:{listed}\n"
                "undo that, resume anyway with --accept-changes, or start over with --fresh"
            )
        if changes and self._has_used_its_epochs(saved):
            raise JobError(
                f"{folder} has drawn {saved.data_position:,} rows, and train.epochs allows "
                f"{(self.job.train.epochs or 0) * self._source.num_rows:,} of this data, so no step would be trained; "
                "raise train.epochs, or give train.steps instead"
            )
        return saved.with_changes(changes).model_copy(update={"settings": self.settings})

    def _has_used_its_epochs(self, saved: Manifest) -> bool:
        """Whether dynamic sampling has no rows left. Its length follows those rows, so `require_length` cannot tell."""
        is_estimated = self.job.algorithm.dynamic_sampling and self.job.train.epochs
        return bool(is_estimated) and self.num_steps(saved) == saved.step

    def require_length(self, saved: Manifest, folder: Path) -> None:
        if saved.step > (num_steps := self.num_steps(saved)):
            key = "train.steps" if self.job.train.steps else "train.epochs"
            raise JobError(
                f"{folder} is of step {saved.step}, but {key} ends the job at step {num_steps}; raise {key} "
                f"to reach step {saved.step} or later, or train the shorter job under another name or with --fresh"
            )

    def _moved_schedule(self, saved: Manifest) -> list[str]:
        """Reports a changed learning rate: a decaying schedule depends on the job's length."""
        optimizer, was = self.job.train.optimizer, saved.metrics.get("lr")
        num_steps = self.num_steps(saved)
        if was is None or math.isclose(was, now := learning_rate(optimizer, saved.step, num_steps)):
            return []
        schedule = f"the {optimizer.schedule} schedule now ends at step {num_steps}"
        return [f"{schedule}, which moves the learning rate at step {saved.step} from {was:.4g} to {now:.4g}"]

    def _advice(self, change: str, saved: Manifest) -> str:
        """Explains a change whose effect, or whose cause in a default, the user may not know."""
        if change.startswith("model.weights") and self.job.train.lora:
            return " (the adapters would be put on these weights; accept only a copy of those they were trained on)"
        if not (change.startswith(CONTEXT) and self.job.eval and has_default_context(self.job)):
            return ""
        kept = " and ".join(f"{key}: {json.dumps(saved.settings[key])}" for key in (CONTEXT, "data.max_prompt_tokens"))
        return f" (it limits your episodes, and its default follows eval.max_response_tokens; to keep it, set {kept})"


def _going_back(output: Output, now: _Comparison, step: int, accepts_changes: bool, verify: Verify) -> Manifest:
    if not (folder := output.checkpoint(step)).is_dir():
        steps = ", ".join(each.name.removeprefix("step-") for each in reversed(saved_checkpoints(output)))
        choice = f"use one of {steps}, or " if steps else ""
        raise JobError(f"{output.root} has no checkpoint of step {step}; {choice}start over with --fresh")
    try:
        saved = Manifest.read(folder)
        manifest = now.continuing(saved, folder, accepts_changes)
        verify(saved, folder)
    except Damaged as error:
        raise JobError(f"{folder} is damaged: {error}; go back to another step") from None
    return manifest


def _require_no_training(output: Output) -> None:
    """Refuses an evaluation-only job in the output of a training run, whose results it would move aside."""
    if saved_checkpoints(output) or output.model.exists() or any(line["step"] for line in read_metrics(output.metrics)):
        raise JobError(
            f"{output.root} holds a training run, and with train.steps: 0 this job only evaluates; give it another name"
        )


def _require_nothing_to_lose(job: Job, output: Output, damaged: dict[Path, str]) -> None:
    """Refuses to start over, unless the job ended before its first checkpoint was due."""
    steps_done = max((line["step"] for line in read_metrics(output.metrics)), default=0)
    last_job = read_json(output.job_file).get("job", {})  # not validated, since another version may have written it
    last_checkpoint = last_job.get("checkpoint", job.checkpoint and dict(job.checkpoint))
    if damaged or output.model.exists() or steps_done > (last_checkpoint["every"] if last_checkpoint else 0):
        details = "".join(f"\n  {folder.name} is damaged: {why}" for folder, why in damaged.items())
        raise JobError(
            f"{output.root} holds {steps_done} finished steps, but no usable checkpoint to resume from{details}\n"
            "pass --fresh to move it aside and start over, or give the job another name"
        )
