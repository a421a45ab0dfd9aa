"""Log-probabilities and entropy from hidden states, with the logits computed in chunks to save memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vime.spec.planning.memory import LOGITS_PER_CHUNK


@dataclass(frozen=True)
class VocabularyShard:
    """This rank's part of the output matrix. The default is the whole vocabulary."""

    group: dist.ProcessGroup | None = None
    first_token: int = 0
    num_tokens: int | None = None  # entries after these are padding

    def reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        if self.group is not None:
            dist.all_reduce(tensor, op, self.group)
        return tensor


WHOLE_VOCABULARY = VocabularyShard()


def token_log_probs(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, shard: VocabularyShard = WHOLE_VOCABULARY
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability and its position's entropy, in fp32.

    `hidden` is [tokens, width] and `weight` is [vocabulary, width]. With a shard, every rank of its group gives
    the same `hidden` and gets the same result, and the caller sums `hidden`'s gradient over the group.
    """
    log_probs, entropy = _TokenLogProbs.apply(hidden, weight, targets, temperature, shard)
    return log_probs, entropy


def _slices(length: int, other_length: int) -> Iterator[slice]:
    """Splits one axis of the logits, so that a slice with all of the other axis fits in a chunk."""
    size = max(LOGITS_PER_CHUNK // other_length, 1)
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def _logits(hidden: Tensor, weight: Tensor, vocabulary: slice, temperature: float, shard: VocabularyShard) -> Tensor:
    logits = (hidden @ weight[vocabulary].T).float().div_(temperature)
    if shard.num_tokens is not None:
        logits[:, max(shard.num_tokens - vocabulary.start, 0) :] = -1e30  # finite, so that 0 x logit stays 0
    return logits


class _TokenLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, shard: VocabularyShard
    ) -> tuple[Tensor, Tensor]:
        columns = (targets - shard.first_token).unsqueeze(1)
        is_local = (columns >= 0) & (columns < len(weight))
        columns = columns * is_local
        log_probs, entropy, log_total = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(3))
        for tokens in _slices(len(hidden), len(weight)):
            logits = _logits(hidden[tokens], weight, slice(0, None), temperature, shard)
            peak = shard.reduce(logits.amax(dim=1), dist.ReduceOp.MAX)
            logits -= peak.unsqueeze(1)
            chosen = (logits.gather(1, columns[tokens]) * is_local[tokens]).squeeze(1)
            mass = logits.exp()
            sums = torch.stack([chosen, mass.sum(dim=1), logits.mul_(mass).sum(dim=1)])
            chosen, total, weighted = shard.reduce(sums)
            log_probs[tokens] = chosen - total.log()
            entropy[tokens] = total.log() - weighted / total
            log_total[tokens] = peak + total.log()
        ctx.save_for_backward(hidden, weight, columns, is_local, entropy, log_total)
        ctx.temperature, ctx.shard = temperature, shard
        ctx.set_materialize_grads(False)
        return log_probs, entropy

    @staticmethod
    def backward(ctx: Any, d_log_probs: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, columns, is_local, entropy, log_total = ctx.saved_tensors
        is_trained = ctx.needs_input_grad[1]  # LoRA freezes the output matrix
        if not len(hidden):  # a matrix product over no tokens may leave its output uninitialised
            return torch.zeros_like(hidden), torch.zeros_like(weight) if is_trained else None, None, None, None
        d_chosen = (torch.zeros_like(entropy) if d_log_probs is None else d_log_probs).unsqueeze(1)
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight = torch.empty_like(weight) if is_trained else None
        # By slices of the vocabulary, so that each element of the large gradient is written once.
        for vocabulary in _slices(len(weight), len(hidden)):
            log_p = _logits(hidden, weight, vocabulary, ctx.temperature, ctx.shard).sub_(log_total[:, None])
            slope = d_chosen
            if d_entropy is not None:
                slope = (log_p + entropy[:, None]).mul_(d_entropy[:, None]).add_(slope)
            is_here = is_local & (columns >= vocabulary.start) & (columns < vocabulary.stop)
            d_logits = (
                log_p.exp_().mul_(-slope).scatter_add_(1, (columns - vocabulary.start) * is_here, d_chosen * is_here)
            )
            d_logits = d_logits.div_(ctx.temperature).to(weight.dtype)
            d_hidden += d_logits @ weight[vocabulary]
            if d_weight is not None:
                torch.mm(d_logits.T, hidden, out=d_weight[vocabulary])
        return d_hidden.to(hidden.dtype), d_weight, None, None, None
