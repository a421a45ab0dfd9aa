"""A reference implementation of the built-in algorithms in plain transformers, one sample at a time in one process.

Rehearsal and the parity tests compare the trainers with it, so it must share no code with vime's algorithm.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical

from vime.runtime.models.loading import load_model
from vime.runtime.sample import Group, Sample, samples_of
from vime.spec.families import Config
from vime.spec.models import Job
from vime.spec.models.algorithm import Algorithm


def load_plain(folder: str | Path, config_overrides: Config | None = None) -> Any:
    kernels = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return load_model(Path(folder), "float32", config_overrides, **kernels)


def score(job: Job, model: Any, tokens: list[int], length: int) -> tuple[Tensor, Tensor]:
    """The log-probability and the entropy at each of the last `length` tokens."""
    logits = model(torch.tensor([tokens[:-1]])).logits[0, -length:].float()
    distribution: Any = Categorical(logits=logits / job.rollout.temperature)
    return distribution.log_prob(torch.tensor(tokens[-length:])), distribution.entropy()


def advantages(job: Job, group: list[Sample]) -> list[float]:
    """A conversation's further branches are not compared, and have the advantage of its first."""
    firsts = [sample for sample in group if sample.branch_cause is None]
    values = _compared(job, [(sample.reward or 0.0) - _length_penalty(job, sample) for sample in firsts])
    return [values[count - 1] for count in accumulate(int(sample.branch_cause is None) for sample in group)]


def _compared(job: Job, rewards: list[float]) -> list[float]:
    match job.algorithm.advantage:
        case "normalized":
            return [(reward - fmean(rewards)) / (stdev(rewards) + 1e-6) for reward in rewards]
        case "centered":
            return [reward - fmean(rewards) for reward in rewards]
        case "leave_one_out":
            return [reward - fmean(rewards[:i] + rewards[i + 1 :]) for i, reward in enumerate(rewards)]
    raise ValueError(f"no reference formula for the advantage {job.algorithm.advantage}")


def _length_penalty(job: Job, sample: Sample) -> float:
    if not (overlong := job.algorithm.overlong):
        return 0
    # Inserted text, such as a tool's reply, is masked and has a log-probability of 0.
    inserted = list(zip(sample.loss_mask or (), sample.rollout_log_probs or (), strict=True)).count((0, 0))
    tokens_left = job.rollout.max_response_tokens - (sample.response_length - inserted)
    return overlong.penalty * min(max(1 - tokens_left / overlong.buffer_tokens, 0), 1)


def trained_tokens(job: Job, sample: Sample) -> Tensor:
    """For each response token, whether it is in the loss."""
    overlong = job.algorithm.overlong
    is_left_out = sample.remove_sample or (overlong and overlong.mask and sample.status is Sample.Status.TRUNCATED)
    return (torch.tensor(sample.loss_mask) == 1) & (not is_left_out)


def token_weights(job: Job, counts: list[int]) -> list[float]:
    """The weight of one token in each of an update's episodes, from their numbers of trained tokens."""
    limit, size = job.rollout.max_response_tokens, len(counts)
    divisors = ({"sample": size * count, "token": sum(counts), "constant": size * limit} for count in counts)
    return [1 / max(divisor[job.algorithm.loss_average], 1) for divisor in divisors]


def token_terms(
    algorithm: Algorithm, advantage: float, new: Tensor, entropy: Tensor, old: Tensor, engine: Tensor, reference: Tensor
) -> dict[str, Tensor]:
    """The loss and the metrics of a response's trained tokens, from their log-probabilities under four policies."""
    loss, metrics = _policy_loss(algorithm, advantage, new, old)
    if correction := algorithm.correction:
        gap = (old - engine).sum().expand_as(old) if correction.level == "sequence" else old - engine
        ratio = gap.clamp(-20, 20).exp()
        is_outside = (ratio < correction.low) | (ratio > correction.high)
        weight = ratio * ~is_outside if correction.mode == "mask" else ratio.clamp(correction.low, correction.high)
        loss, metrics = loss * weight, metrics | {"correction_weight": weight, "correction_clip_fraction": is_outside}
    kl = torch.zeros_like(new)
    if algorithm.kl_loss_coef:
        gap = reference - new
        k3 = gap.exp() - 1 - gap
        kl = {"k1": -gap, "k2": gap**2 / 2, "k3": k3, "low_var_kl": k3.clamp(max=10)}[algorithm.kl_type]
    loss = loss - algorithm.entropy_coef * entropy + algorithm.kl_loss_coef * kl
    return {"loss": loss, "entropy": entropy, "kl": kl, **metrics}


def _policy_loss(algorithm: Algorithm, advantage: float, new: Tensor, old: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    ratio, low, high = (new - old).clamp(-20, 20).exp(), 1 - algorithm.clip_low, 1 + algorithm.clip_high
    if algorithm.policy_loss == "gspo":  # the paper's GSPO-token: the response's ratio, with each token's gradient
        ratio = ((new - old).mean().detach() + (new - new.detach())).clamp(max=10).exp()
    match algorithm.policy_loss:
        case "ppo" | "gspo":
            objective = torch.min(advantage * ratio, advantage * ratio.clamp(low, high))
            metrics = _clip_fractions((ratio < low) & (advantage < 0), (ratio > high) & (advantage > 0))
            if algorithm.dual_clip:
                floor = algorithm.dual_clip * advantage if advantage < 0 else -torch.inf
                objective, metrics["dual_clip_fraction"] = objective.clamp(min=floor), objective < floor
            return -objective, metrics
        case "cispo":
            return -ratio.clamp(low, high).detach() * advantage * new, _clip_fractions(ratio < low, ratio > high)
        case "sapo":
            tau = algorithm.sapo.tau_pos if advantage > 0 else algorithm.sapo.tau_neg
            return -advantage * 4 / tau * torch.sigmoid(tau * (ratio - 1)), {"clip_fraction": torch.zeros_like(new)}
    raise ValueError(f"no reference formula for the policy loss {algorithm.policy_loss}")


def _clip_fractions(is_low: Tensor, is_high: Tensor) -> dict[str, Tensor]:
    return {"clip_fraction": is_low | is_high, "clip_fraction_low": is_low, "clip_fraction_high": is_high}


class PlainTrainer:
    def __init__(self, job: Job, model: Any, reference: Any, trained: Iterable[Tensor] | None = None) -> None:
        self.job, self.model, self.reference, settings = job, model, reference, job.train.optimizer
        self.trained = list(trained or model.parameters())
        groups = [{"params": [p], "weight_decay": settings.weight_decay * (p.ndim > 1)} for p in self.trained]
        self.optimizer = torch.optim.AdamW(groups, settings.lr, (settings.betas[0], settings.betas[1]), settings.eps)

    def step(self, groups: list[Group]) -> dict[str, float]:
        """Trains the model, and leaves the last gradients in it. Returns metrics, named as in metrics.jsonl."""
        episodes = []
        for group in groups:
            values = iter(advantages(self.job, samples_of(group)))
            episodes += [[(s, next(values), self.log_probs(self.model, s)) for s in episode] for episode in group]
        size = self.job.train.samples_per_update or len(episodes)
        updates = [self._update(episodes[start : start + size]) for start in range(0, len(episodes), size)]
        return {name: fmean(update[name] for update in updates) for name in updates[0]}

    @torch.no_grad()
    def log_probs(self, model: Any, sample: Sample) -> Tensor:
        return score(self.job, model, sample.tokens, sample.response_length)[0]

    def _update(self, episodes: list[list[tuple[Sample, float, Tensor]]]) -> dict[str, float]:
        self.optimizer.zero_grad()
        counts = [sum(int(trained_tokens(self.job, sample).sum()) for sample, _, _ in episode) for episode in episodes]
        sums: defaultdict[str, float] = defaultdict(float)
        weights = token_weights(self.job, counts)
        for episode, weight in zip(episodes, weights, strict=True):
            for terms in (self._terms(*each) for each in episode):
                (weight * terms["loss"].sum()).backward()
                for name, values in terms.items():
                    sums[name] += weight * values.sum().item()
        norm = torch.nn.utils.clip_grad_norm_(self.trained, self.job.train.optimizer.clip_grad or torch.inf)
        self.optimizer.step()
        total_weight = sum(weight * count for weight, count in zip(weights, counts, strict=True))
        means = {name: value / total_weight for name, value in sums.items()}
        return means | {"loss": sums["loss"], "grad_norm": float(norm)}

    def _terms(self, sample: Sample, advantage: float, old: Tensor) -> dict[str, Tensor]:
        new, entropy = score(self.job, self.model, sample.tokens, sample.response_length)
        reference = self.log_probs(self.reference, sample) if self.job.algorithm.kl_loss_coef else old
        columns = new, entropy, old, torch.tensor(sample.rollout_log_probs), reference
        is_trained = trained_tokens(self.job, sample)
        return token_terms(self.job.algorithm, advantage, *(values[is_trained] for values in columns))
