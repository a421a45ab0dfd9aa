"""Log-probabilities and entropy straight from hidden states. The logits exist only a chunk at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

LOGITS_PER_CHUNK = 1 << 25


@dataclass(frozen=True)
class VocabularyShard:
    """The rows of the output matrix that this rank holds. The default is the whole vocabulary."""

    group: dist.ProcessGroup | None = None
    first_token: int = 0
    num_tokens: int | None = None  # rows after these are padding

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


def _chunks(
    hidden: Tensor, weight: Tensor, temperature: float, shard: VocabularyShard
) -> Iterator[tuple[slice, Tensor]]:
    size = max(LOGITS_PER_CHUNK // len(weight), 1)
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        logits = (hidden[rows] @ weight.T).float().div_(temperature)
        if shard.num_tokens is not None:
            logits[:, shard.num_tokens :] = -1e30  # finite, so that 0 x logit stays 0
        yield rows, logits


class _TokenLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, shard: VocabularyShard
    ) -> tuple[Tensor, Tensor]:
        columns = (targets - shard.first_token).unsqueeze(1)
        is_local = (columns >= 0) & (columns < len(weight))
        columns = columns * is_local
        log_probs, entropy, log_total = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(3))
        for rows, logits in _chunks(hidden, weight, temperature, shard):
            peak = shard.reduce(logits.amax(dim=1), dist.ReduceOp.MAX)
            logits -= peak.unsqueeze(1)
            chosen = (logits.gather(1, columns[rows]) * is_local[rows]).squeeze(1)
            mass = logits.exp()
            sums = torch.stack([chosen, mass.sum(dim=1), logits.mul_(mass).sum(dim=1)])
            chosen, total, weighted = shard.reduce(sums)
            log_probs[rows] = chosen - total.log()
            entropy[rows] = total.log() - weighted / total
            log_total[rows] = peak + total.log()
        ctx.save_for_backward(hidden, weight, columns, is_local, entropy, log_total)
        ctx.temperature, ctx.shard = temperature, shard
        ctx.set_materialize_grads(False)
        return log_probs, entropy

    @staticmethod
    def backward(ctx: Any, d_log_probs: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, columns, is_local, entropy, log_total = ctx.saved_tensors
        d_chosen = (torch.zeros_like(entropy) if d_log_probs is None else d_log_probs).unsqueeze(1)
        d_hidden, d_weight = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        for rows, logits in _chunks(hidden, weight, ctx.temperature, ctx.shard):
            log_p = logits.sub_(log_total[rows, None])
            slope = d_chosen[rows]
            if d_entropy is not None:
                slope = (log_p + entropy[rows, None]).mul_(d_entropy[rows, None]).add_(slope)
            d_logits = log_p.exp_().mul_(slope).neg_().scatter_add_(1, columns[rows], d_chosen[rows] * is_local[rows])
            d_logits = d_logits.div_(ctx.temperature).to(weight.dtype)
            d_hidden[rows] = d_logits @ weight
            if weight.dtype == torch.float32:
                d_weight.addmm_(d_logits.T, hidden[rows])  # in place: no second matrix of this size
            else:
                d_weight += d_logits.T @ hidden[rows]
        return d_hidden, d_weight.to(weight.dtype), None, None, None
