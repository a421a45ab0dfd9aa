"""Launches the miniature, and compares its results with the CPU's within the tolerances of bfloat16."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vime.rehearsal.launch import Launch, Say
from vime.rehearsal.on_device import hook
from vime.rehearsal.on_device.derive import derive
from vime.rehearsal.on_device.hook import Drawn
from vime.rehearsal.on_device.outcomes import Check
from vime.rehearsal.on_device.plain_adapters import trained_parameters
from vime.rehearsal.on_device.plain_update import PlainTrainer, load_plain, score
from vime.runtime.output.metrics import Metrics, read_metrics
from vime.runtime.output.paths import Output
from vime.runtime.sample import Group, Sample
from vime.runtime.system.network import reserved_port_block
from vime.spec.models import Job

_STEPS, _WARM_UP_STEPS = 10, 2
# Low enough that the model does not collapse in those steps, and high enough that one step's change shows.
_LEARNING_RATE = 1e-3

LOG_PROBS = 0.03
LOSS_TERMS = 0.01
GRADIENT_NORM = 0.05
CHANGE = 0.1

Weights = dict[str, Tensor]


def try_one_update(job: Job, folder: Path, say: Say) -> list[Check]:
    small = _launch(job, folder, {}, say)
    [line] = _metrics(small)
    return compare(small, _drawn(small), line, load_plain(Output.of(small).model))


def try_steps(job: Job, folder: Path, say: Say) -> tuple[list[Check], list[Metrics]]:
    """Runs several steps. Returns the checks and the steps to time, without the warm-up and those with no overlap."""
    changes = {"train.steps": _STEPS, "eval.every": _STEPS, "checkpoint": False, "train.optimizer.lr": _LEARNING_RATE}
    small = _launch(job, folder, changes | {"train.optimizer.schedule": "constant"}, say)
    lines = _metrics(small)
    # With overlap, every later step's samples come from older weights.
    gaps = [line["logprob_gap"] for line in lines[: 1 if job.train.overlap else None]]
    first = lines[0] | {"logprob_gap": max(gaps, key=lambda gap: math.inf if math.isnan(gap) else gap)}
    checks = compare(small, _drawn(small), first, load_plain(Output.of(small).model))
    if small.train.overlap > 1:  # steps are generated together, so the first samples drawn are not the first step's
        checks = [check for check in checks if check.name not in ("loss", "entropy", "kl", "gradient norm")]
    return checks, lines[_WARM_UP_STEPS : -max(small.train.overlap, 1)]


def try_pause(job: Job, folder: Path, say: Say) -> list[Check]:
    small = _launch(job, folder, {"checkpoint": False, "rollout.generate": hook.PAUSING_FUNCTION}, say)
    return [compare_paused(small, _drawn(small), load_plain(Output.of(small).model))]


def _launch(job: Job, folder: Path, changes: dict[str, Any], say: Say) -> Job:
    with reserved_port_block() as port_base:
        spec = derive(job, folder).spec(changes | {"cluster.ports.base": port_base})
        (launch := Launch.compile(spec, folder / "start")).run(say)
    return launch.job


def _metrics(job: Job) -> list[Metrics]:
    lines = read_metrics(Output.of(job).metrics)
    return [{name: math.nan if value is None else value for name, value in line.items()} for line in lines]


def _drawn(job: Job) -> list[hook.Drawn]:
    return hook.read_drawn(str(job.rollout.generate_args["samples_file"]))


def compare(job: Job, drawn: list[Drawn], metrics: dict[str, Any], trained: Any) -> list[Check]:
    """Compares a run with the CPU. `metrics` are its first step's, and `trained` is its model after the last step."""
    samples = [sample for sample in drawn if not sample.is_evaluation][: job.train.samples_per_update]
    later = [sample for sample in drawn if sample.is_evaluation]
    model = load_plain(job.model.weights, job.model.config_overrides)
    start, before = _weights(model), _distance(job, model, samples)
    stale, after = _distance(job, model, later), _distance(job, trained, later)
    ours = plain_update(job, model, samples)

    def both(name: str) -> str:
        return f"{metrics[name]:.4f}; the CPU has {ours[name]:.4f}"

    return [
        Check("engines' log-probabilities", before, LOG_PROBS, f"{len(samples)} samples"),
        Check("trainer's log-probabilities", metrics["logprob_gap"], LOG_PROBS, "logprob_gap"),
        *(Check(name, abs(metrics[name] - ours[name]), LOSS_TERMS, both(name)) for name in ("loss", "entropy", "kl")),
        Check("gradient norm", abs(metrics["grad_norm"] / ours["grad_norm"] - 1), GRADIENT_NORM, both("grad_norm")),
        *(_compare_changes(job, start, model, _weights(trained)) if job.train.steps == 1 else ()),
        Check("weight sync", after, LOG_PROBS, f"{stale:.2g} from the starting weights"),
    ]


def plain_update(job: Job, model: Any, samples: list[Drawn]) -> dict[str, float]:
    """Makes the job's first update on the CPU, and returns its metrics."""
    groups: dict[int, Group] = {}
    for each in samples:
        sample = Sample(tokens=each.tokens, reward=each.reward, rollout_log_probs=each.log_probs)
        sample.response_length, sample.loss_mask = len(each.log_probs), [1] * len(each.log_probs)
        groups.setdefault(each.group, []).append([sample])
    reference = load_plain(job.model.reference, job.model.config_overrides) if job.algorithm.kl_loss_coef else None
    with trained_parameters(job, model) as trained:
        return PlainTrainer(job, model, reference, trained).step(list(groups.values()))


def compare_paused(job: Job, drawn: list[Drawn], trained: Any) -> Check:
    """Checks the paused responses by the worst one, since a pause may corrupt only one."""
    held = [sample for sample in drawn if sample.is_evaluation]
    worst = torch.tensor([_distance(job, trained, [sample]) for sample in held]).max()
    return Check("engines' log-probabilities", float(worst), LOG_PROBS, f"the worst of {len(held)} paused responses")


def _compare_changes(job: Job, start: Weights, model: Any, trained: Weights) -> list[Check]:
    dtype = getattr(torch, job.model.dtype)  # the trainer rounds its weights as it exports them
    ours = {name: weight.to(dtype).float() - start[name] for name, weight in _weights(model).items()}
    theirs = {name: trained[name] - start[name] for name in start}
    our_change, their_change = (
        torch.cat([change.flatten() for change in changes.values()]).double() for changes in (ours, theirs)
    )
    cosine = float(torch.cosine_similarity(our_change, their_change, dim=0))
    size = float(their_change.norm() / our_change.norm())
    # Adam moves a weight by a whole step however small its gradient, and rounding can flip a small one's
    # sign. So a single tensor is judged by how much its change lowers the loss, to first order.
    gains = {
        name: float((weight.grad * theirs[name]).sum() / our_gain)
        for name, weight in model.named_parameters()
        if weight.grad is not None and (our_gain := (weight.grad * ours[name]).sum())
    }
    worst = max(gains, key=lambda name: abs(gains[name] - 1))
    return [
        Check("update's direction", 1 - cosine, CHANGE, f"cosine {cosine:.4f}"),
        Check("update's size", abs(size - 1), CHANGE, f"{size:.4f} of the CPU's"),
        Check("worst tensor's update", abs(gains[worst] - 1), CHANGE, worst),
    ]


def _weights(model: Any) -> Weights:
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


@torch.no_grad()
def _distance(job: Job, model: Any, samples: list[Drawn]) -> float:
    """The mean absolute difference between the engines' log-probabilities and the model's."""
    gaps = [score(job, model, s.tokens, len(s.log_probs))[0] - torch.tensor(s.log_probs) for s in samples]
    return float(torch.cat(gaps).abs().mean())
