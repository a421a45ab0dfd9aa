"""Checks a rehearsal: compares the engines' log-probabilities with the exported weights', and lists what ran."""

from collections import Counter
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vime.rehearsal.hook import STAND_IN_REWARD, Record, Settings
from vime.rehearsal.miniature import TextByTopic
from vime.rehearsal.shrink import DEGREES
from vime.runtime.models.loading import load_model
from vime.runtime.output.metrics import read_metrics
from vime.runtime.output.paths import Output
from vime.runtime.system.errors import JobError
from vime.spec.models import Job
from vime.spec.models.rewards import nested_rewards
from vime.spec.planning.layout import num_replicas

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


def features(job: Job) -> TextByTopic:
    train, rollout = job.train, job.rollout
    trainer = {
        train.backend: True,
        "data parallelism": num_replicas(job) > 1,
        **{f"{name} parallelism": getattr(train.parallel, name) > 1 for name in DEGREES},
        "sequence parallelism": train.parallel.sequence,
        f"{train.recompute} recomputation": train.recompute != "none",
        "LoRA": train.lora,
        "a reference model": job.algorithm.kl_loss_coef,
        **{f"{name} offload": is_on for name, is_on in train.offload},
        "overlap": train.overlap,
    }
    engines = {
        rollout.backend: True,
        job.placement: True,
        "tensor parallelism": rollout.tensor_parallel > 1,
        "data parallelism": rollout.data_parallel > 1,
        "expert parallelism": rollout.expert_parallel,
    }
    return {
        "launch": "lint, compile, launch.sh and Ray; an evaluation; a final model that transformers loads",
        "algorithm": ", ".join(feature for feature, is_on in _algorithm_features(job).items() if is_on),
        "trainer": ", ".join(feature for feature, is_on in trainer.items() if is_on),
        "engines": ", ".join(feature for feature, is_on in engines.items() if is_on),
    }


def _algorithm_features(job: Job) -> dict[str, Any]:
    algorithm = job.algorithm
    parts = {"advantage": algorithm.advantage, "loss": algorithm.policy_loss, "average": algorithm.loss_average}
    return {f"the {getattr(part, 'function', part)} {kind}": True for kind, part in parts.items()} | {
        "dual clipping": algorithm.dual_clip,
        "importance correction": algorithm.correction,
        "dynamic sampling": algorithm.dynamic_sampling,
        "overlong shaping": algorithm.overlong,
    }


def what_hooks_did(job: Job, settings: Settings, records: list[Record]) -> TextByTopic:
    calls = [record for record in records if record.is_evaluation != job.trains]
    rewards = [reward for call in calls for reward in call.rewards]
    used = (each for rows in (job.sources or job.all_rows).values() for _, each in nested_rewards("", rows.reward))
    names = dict.fromkeys(each if isinstance(each, str) else each.function or (each.url and "the URL") for each in used)
    rows = {}
    if rewards and (listed := ", ".join(name for name in names if name and name != STAND_IN_REWARD)):
        rows["reward"] = f"{listed}: {len(rewards)} samples, rewarded from {min(rewards):g} to {max(rewards):g}"
    if errors := [error for call in calls for error in call.reward_errors]:
        rows["on_error"] = f"{len(errors)} samples failed. First, {errors[0]}"
    if job.rollout.has_conversations:
        totals = sum((Counter(call.counts) for call in calls), Counter[str]())
        rows["agent" if job.rollout.agent else "tools"] = (
            f"{len(calls)} episodes had {totals['turns']} turns in {totals['branches']} branches, and "
            f"{totals['tool_calls']} tool calls, of which {totals['tool_errors']} failed"
        )
    if settings.generate:
        roles = Counter(role for call in calls for role in call.roles)
        by_role = "".join(f", {count} as {role}" for role, count in roles.items())
        rows["generation"] = f"{settings.generate}: {len(calls)} calls made {len(rewards)} samples{by_role}"
    return rows
