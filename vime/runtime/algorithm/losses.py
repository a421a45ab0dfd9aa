"""The per-token loss, made of parts. To add a loss, write a part here and select it in `Loss.of`.

The update's loss is a weighted sum over tokens, so it can be split over ranks and micro-batches at will.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

from vime.runtime.algorithm.functions import POLICY_LOSS, AlgorithmFunction
from vime.runtime.system.errors import JobError
from vime.spec.models import Job
from vime.spec.models.algorithm import Algorithm, Correction, Sapo

if TYPE_CHECKING:  # the driver reads the parts' columns, and has no use for torch
    from torch import Tensor

# Limits on logarithms, which keep exp finite.
LOG_RATIO_LIMIT, LOG_SEQUENCE_RATIO_LIMIT = 20.0, 10.0
KL_LIMIT = 10.0

PerToken = dict[str, "Tensor"]


class Part(ABC):
    """One term or factor of the loss, such as the policy loss or the KL penalty."""

    key: ClassVar[str] = "algorithm.policy_loss"  # the spec's key that selects it, for messages
    columns: tuple[str, ...] = ("advantages", "old_log_probs")  # those of columns.py that it reads
    needs_advantage = True  # whether it adds nothing where the advantage is 0
    needs_whole_responses = False  # which context parallelism would split; it then also gets their `lengths`

    @abstractmethod
    def __call__(self, tokens: PerToken) -> PerToken:
        """From its columns, `log_probs`, `entropy` and the `loss` so far: the new `loss`, and any metrics."""


def _log_ratio(tokens: PerToken) -> "Tensor":
    return (tokens["log_probs"] - tokens["old_log_probs"]).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)


def _response_sums(values: "Tensor", tokens: PerToken) -> "Tensor":
    """For each token, the sum of `values` over its response's unmasked tokens. No gradient flows through it."""
    sums, lengths = values.detach() * tokens["loss_mask"], tokens["lengths"].tolist()
    for response in sums.split(lengths):
        response.fill_(response.sum())
    return sums


def _clip_metrics(is_clipped: "Tensor", ratio: "Tensor") -> PerToken:
    sides = {"": is_clipped, "_low": is_clipped & (ratio < 1), "_high": is_clipped & (ratio > 1)}
    return {f"clip_fraction{side}": flags.float() for side, flags in sides.items()}


@dataclass(frozen=True)
class PpoLoss(Part):
    """PPO's clipped surrogate objective. `dual_clip` also limits the ratio where the advantage is negative."""

    clip_low: float
    clip_high: float
    dual_clip: float = 0

    def __call__(self, tokens: PerToken) -> PerToken:
        ratio, advantages = self._ratio(tokens), tokens["advantages"]
        unclipped = -advantages * ratio
        clipped = -advantages * ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        results = {"loss": unclipped.maximum(clipped), **_clip_metrics(clipped > unclipped, ratio)}
        if self.dual_clip:
            is_beyond = (advantages < 0) & (ratio > self.dual_clip)
            loss = (-advantages * self.dual_clip).where(is_beyond, results["loss"])
            results |= {"loss": loss, "dual_clip_fraction": is_beyond.float()}
        return results

    def _ratio(self, tokens: PerToken) -> "Tensor":
        return _log_ratio(tokens).exp()


class GspoLoss(PpoLoss):
    """GSPO: PPO on the geometric mean of a response's ratios, so a response is clipped as a whole."""

    columns = ("advantages", "old_log_probs", "loss_mask")
    needs_whole_responses = True

    def _ratio(self, tokens: PerToken) -> "Tensor":
        log_probs, counts = tokens["log_probs"], _response_sums(tokens["loss_mask"], tokens).clamp(min=1)
        mean = _response_sums(log_probs - tokens["old_log_probs"], tokens) / counts
        # The response's value, with each token's own gradient.
        return (log_probs - log_probs.detach() + mean).clamp(max=LOG_SEQUENCE_RATIO_LIMIT).exp()


@dataclass(frozen=True)
class CispoLoss(Part):
    """CISPO: REINFORCE, weighted by the clipped ratio. A clipped token keeps its gradient."""

    clip_low: float
    clip_high: float

    def __call__(self, tokens: PerToken) -> PerToken:
        ratio = _log_ratio(tokens).detach().exp()
        weight = ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        return {"loss": -weight * tokens["advantages"] * tokens["log_probs"], **_clip_metrics(weight != ratio, ratio)}


@dataclass(frozen=True)
class SapoLoss(Part):
    """SAPO: a smooth gate on the ratio, in place of clipping."""

    settings: Sapo

    def __call__(self, tokens: PerToken) -> PerToken:
        ratio, advantages = _log_ratio(tokens).exp(), tokens["advantages"]
        tau = ratio.new_full(ratio.shape, self.settings.tau_neg).masked_fill(advantages > 0, self.settings.tau_pos)
        return {"loss": -advantages * (tau * (ratio - 1)).sigmoid() * 4 / tau}


class CustomLoss(Part):
    """A user's policy loss, which is called for each response that has a token to train on."""

    needs_advantage = False  # it may have a term that needs none
    needs_whole_responses = True

    def __init__(self, path: str) -> None:
        self.function = AlgorithmFunction.load(POLICY_LOSS, path)
        self.columns = tuple(set(self.function.parameters) - {"log_probs", "entropy"})

    def __call__(self, tokens: PerToken) -> PerToken:
        import torch

        names = {"log_probs", "weights", *self.function.parameters}
        responses = zip(*(tokens[name].split(tokens["lengths"].tolist()) for name in names), strict=True)
        loss = torch.cat([self._of_response(dict(zip(names, each, strict=True))) for each in responses])
        if not loss.isfinite().all() and tokens["log_probs"].isfinite().all():
            raise JobError(f"{self.function.hook.name} gave a loss that is not finite; check its exp, log and division")
        return {"loss": loss}

    def _of_response(self, tokens: PerToken) -> "Tensor":
        import torch

        zeros = tokens["log_probs"] * 0  # with a graph, since a backward pass must run on every rank
        # A removed sample or the packer's filler. A mean over its unmasked tokens would divide by 0.
        if not tokens["weights"].any():
            return zeros
        arguments, length = self.function.arguments(tokens), len(zeros)
        copies = {name: values.clone() for name, values in arguments.items()}  # it may change them in place
        loss = self.function.hook.call_plain(f"a response of {length} tokens", **copies)
        if not isinstance(loss, torch.Tensor) or loss.shape != zeros.shape:
            found = f"the shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
            raise JobError(
                f"{self.function.hook.name} gave {found} for a response of {length} tokens; return a tensor "
                "with each token's loss, which vime masks and averages"
            )
        if not loss.requires_grad and loss.any():  # plain zeros are a way to leave a response out
            raise JobError(f"{self.function.hook.name} gave a loss without a gradient; compute it from log_probs")
        return loss + zeros


class ImportanceCorrection(Part):
    """Weighs the policy term by the ratio of the old policy's probability to the engine's, within limits."""

    key = "algorithm.correction, which train.overlap turns on,"

    def __init__(self, settings: Correction) -> None:
        self.settings, self.needs_whole_responses = settings, settings.level == "sequence"
        self.columns = ("old_log_probs", "rollout_log_probs", *["loss_mask"] * self.needs_whole_responses)

    def __call__(self, tokens: PerToken) -> PerToken:
        log_ratio = tokens["old_log_probs"] - tokens["rollout_log_probs"]
        if self.settings.level == "sequence":
            log_ratio = _response_sums(log_ratio, tokens)
        ratio = log_ratio.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT).exp()
        weight = ratio.clamp(self.settings.low, self.settings.high)
        is_outside = weight != ratio
        if self.settings.mode == "mask":
            weight = weight.masked_fill(is_outside, 0)
        metrics = {"correction_weight": weight, "correction_clip_fraction": is_outside.float()}
        return {"loss": tokens["loss"] * weight, **metrics}


@dataclass(frozen=True)
class EntropyBonus(Part):
    coefficient: float
    key = "algorithm.entropy_coef"
    columns = ()
    needs_advantage = False

    def __call__(self, tokens: PerToken) -> PerToken:
        return {"loss": tokens["loss"] - self.coefficient * tokens["entropy"]}


@dataclass(frozen=True)
class KlPenalty(Part):
    """An estimate of the KL divergence from the reference model."""

    coefficient: float
    estimator: str
    key = "algorithm.kl_loss_coef"
    columns = ("reference_log_probs",)
    needs_advantage = False

    def __call__(self, tokens: PerToken) -> PerToken:
        kl = self._estimate(tokens["reference_log_probs"] - tokens["log_probs"])
        return {"loss": tokens["loss"] + self.coefficient * kl, "kl": kl}

    def _estimate(self, log_ratio: "Tensor") -> "Tensor":
        if self.estimator == "k1":
            return -log_ratio
        if self.estimator == "k2":
            return log_ratio.square() / 2
        if self.estimator == "k3":
            return log_ratio.expm1() - log_ratio
        # The inner clamp changes no value; it keeps an overflowing exp from turning the gradient into NaN.
        log_ratio = log_ratio.clamp(max=KL_LIMIT)
        return (log_ratio.expm1() - log_ratio).clamp(-KL_LIMIT, KL_LIMIT)


def _policy_loss(settings: Algorithm) -> Part:
    clips = settings.clip_low, settings.clip_high
    match settings.policy_loss:
        case "ppo":
            return PpoLoss(*clips, settings.dual_clip)
        case "gspo":
            return GspoLoss(*clips, settings.dual_clip)
        case "cispo":
            return CispoLoss(*clips)
        case "sapo":
            return SapoLoss(settings.sapo)
        case custom:
            return CustomLoss(custom.function)


@dataclass(frozen=True)
class Loss:
    """The job's loss: its parts, each applied to the result of those before it."""

    parts: tuple[Part, ...]  # applied in order

    @classmethod
    def of(cls, job: Job) -> Self:
        settings = job.algorithm
        parts = [_policy_loss(settings)]
        if settings.correction:
            parts.append(ImportanceCorrection(settings.correction))
        if settings.entropy_coef:
            parts.append(EntropyBonus(settings.entropy_coef))
        if settings.kl_loss_coef:
            parts.append(KlPenalty(settings.kl_loss_coef, settings.kl_type))
        return cls(tuple(parts))

    @property
    def columns(self) -> set[str]:
        return {"weights"}.union(*(part.columns for part in self.parts))

    @property
    def needs_advantage(self) -> bool:
        return all(part.needs_advantage for part in self.parts)

    @property
    def needs_whole_responses(self) -> bool:
        return any(part.needs_whole_responses for part in self.parts)

    def __call__(self, log_probs: "Tensor", entropy: "Tensor", columns: PerToken) -> PerToken:
        """Each token's `loss` and metrics, before its weight. Whole responses come with a column of `lengths`."""
        zeros = log_probs.new_zeros(len(log_probs))
        results = {"loss": zeros, "entropy": entropy, "kl": zeros, "clip_fraction": zeros}
        # A step's first update has no old_log_probs: its own forward pass sees the old weights.
        inputs = {"log_probs": log_probs, "old_log_probs": log_probs.detach(), **columns}
        for part in self.parts:
            results |= part(inputs | results)
        return results
