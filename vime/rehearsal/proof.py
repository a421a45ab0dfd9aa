"""Checks a rehearsal: compares the engines' log-probabilities with those of the exported weights."""

from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vime.rehearsal.hook import Record
from vime.runtime.models.loading import load_model
from vime.runtime.output.metrics import read_metrics
from vime.runtime.output.paths import Output
from vime.runtime.system.errors import JobError
from vime.spec.models import Job

# The mean difference of log-probabilities that rounding explains.
TOLERANCES = {"float32": 1e-3, "bfloat16": 2e-2}
_MARGIN = 4  # how many tolerances the weights must have moved by
NO_LOG_PROBS = "not measured, in the real job either: the generate function keeps no rollout_log_probs"


def take_records(path: Path) -> list[Record]:
    """Reads and removes the records written since the last call."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    path.unlink(missing_ok=True)
    return [Record.model_validate_json(line) for line in lines]


@dataclass(frozen=True)
class Proof:
    job: Job
    start: Any  # the starting weights
    trained: Any  # as the first launch left them

    @classmethod
    def after_first_launch(cls, job: Job) -> "Proof":
        start = load_model(Path(job.model.weights), "float32", job.model.config_overrides)
        return cls(job, start, load_model(Output.of(job).model, "float32"))

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.job.model.dtype]

    def of_weight_sync(self, records: list[Record]) -> str:
        """Checks weight sync with the last evaluation, which ran after the last update."""
        last = list(takewhile(lambda record: record.is_evaluation, reversed(records)))
        gap, moved = self.gaps(last)
        if not moved > _MARGIN * self.tolerance:
            raise JobError(
                f"weight sync is not proved: training changed the log-probabilities by only {moved:.1e}, "
                "so a stale engine would not show; does a hook mask or remove every sample?"
            )
        if not gap < self.tolerance:
            raise JobError(
                f"weight sync does not work: the engines' log-probabilities are {gap:.1e} from those of the "
                f"trained weights, and rounding explains {self.tolerance:.0e}"
            )
        return (
            f"the engines' log-probabilities are {gap:.1e} from the trained weights'; "
            f"a stale engine's would be {moved:.2g} away"
        )

    def of_resume(self, records: list[Record]) -> str:
        """Checks the resume. New engines load the starting weights, so trained ones must be the checkpoint's."""
        gap, _ = self.gaps([record for record in records if not record.is_evaluation])
        if not gap < self.tolerance:
            raise JobError(
                f"the resume did not restore the weights: the log-probabilities after it are {gap:.1e} from "
                f"those before it, and rounding explains {self.tolerance:.0e}"
            )
        return f"step {self.job.train.steps} was saved, and a new launch went on within {gap:.1e} of its weights"

    def of_logprob_gap(self, has_own_function: bool) -> str:
        """Checks `logprob_gap`, the metric that monitors the real job."""
        job, lines = self.job, read_metrics(Output.of(self.job).metrics)
        gaps = [line["logprob_gap"] for line in lines if line["step"]]
        if None in gaps:
            return NO_LOG_PROBS
        listed = f"{', '.join(f'{gap:.1e}' for gap in gaps)} in the steps"
        if max(gaps) < self.tolerance / min(job.rollout.temperature, 1):
            return listed
        causes = {
            "train.overlap samples from older weights": job.train.overlap,
            "the generate function changes the tokens, or how they are sampled": has_own_function,
        }
        if cause := next((cause for cause, applies in causes.items() if applies), None):
            return f"{listed}: more than rounding, as happens when {cause}"
        raise JobError(f"the trainer and the engines disagree: logprob_gap is {listed}")

    def gaps(self, records: list[Record]) -> tuple[float, float]:
        """The mean log-probability distance from the trained weights: of the engines, and of the starting weights."""
        engines = np.concatenate([record.log_probs for record in records])
        trained, start = (
            np.concatenate([_log_probs(model, record) for record in records]) for model in (self.trained, self.start)
        )
        return float(np.abs(engines - trained).mean()), float(np.abs(start - trained).mean())


@torch.no_grad()
def _log_probs(model: Any, record: Record) -> Any:
    tokens, length = torch.tensor(record.tokens), len(record.log_probs)
    logits = model(tokens[None, :-1], logits_to_keep=length).logits[0]
    return logits.log_softmax(-1).gather(1, tokens[-length:, None])[:, 0].numpy()


def proof_of_evaluation(job: Job, records: list[Record]) -> str:
    """Checks that the engines of a job without a trainer have the weights of `model.path`."""
    model = load_model(Path(job.model.path), "float32", job.model.config_overrides)
    gap, _ = Proof(job, model, model).gaps(records)
    if not gap < TOLERANCES[job.model.dtype]:
        raise JobError(f"the engines' log-probabilities are {gap:.1e} from those of the model's weights")
    return f"{job.rollout.backend} without a trainer; its log-probabilities are {gap:.1e} from the weights'"
