"""One rank's part of a packed micro-batch, as tensors on its device: inputs, attention layout and targets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from vime.runtime.algorithm.losses import Loss
from vime.runtime.batching.prefix_tree import PrefixTree, Segment
from vime.runtime.batching.sequence import Floats, MicroBatch, Tokens
from vime.runtime.trainers.log_probs import WHOLE_VOCABULARY, VocabularyShard, token_log_probs


@dataclass
class Pack:
    tokens: Tensor
    positions: Tensor
    query_lengths: list[int]
    key_lengths: list[int]
    key_places: Tensor  # the tree indices of each segment's keys, concatenated
    owned: Tensor  # the batch's response tokens that this rank predicts
    # The distinct pairs of input index and target token. Samples with the same prefix share a pair.
    predicting: Tensor
    targets: Tensor
    predictions: Tensor  # for each owned token, the index of its pair

    @classmethod
    def of(cls, tree: PrefixTree, held: Tokens, segments: list[Segment], device: torch.device) -> Self:
        """Builds a rank's pack from the tree indices that it computes (`held`) and its attention's `segments`."""
        own_place = np.full(tree.length, -1)
        own_place[held] = np.arange(len(held))
        owned = np.flatnonzero(own_place[tree.predicting] >= 0)
        wanted = np.stack([own_place[tree.predicting[owned]], tree.targets[owned]])
        (predicting, targets), predictions = np.unique(wanted, axis=1, return_inverse=True)
        arrays = {
            "tokens": tree.tokens[held],
            "positions": tree.positions[held],
            "key_places": np.concatenate([segment.keys for segment in segments]),
            "owned": owned,
            "predicting": predicting,
            "targets": targets,
            "predictions": predictions.ravel(),
        }
        return cls(
            query_lengths=[segment.num_queries for segment in segments],
            key_lengths=[len(segment.keys) for segment in segments],
            **{name: torch.from_numpy(np.ascontiguousarray(array)).to(device) for name, array in arrays.items()},
        )

    def attend(self, kernel: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Runs `kernel`, a `Device.attention`, on this pack's segments. `key` and `value` cover the whole tree."""
        key, value = key.index_select(0, self.key_places), value.index_select(0, self.key_places)
        return kernel(query, key, value, self.query_lengths, self.key_lengths, scale)

    def score(
        self, hidden: Tensor, weight: Tensor, temperature: float, shard: VocabularyShard = WHOLE_VOCABULARY
    ) -> tuple[Tensor, Tensor]:
        """The log-probability and the entropy at each owned token, from the hidden states at `predicting`."""
        log_probs, entropy = token_log_probs(hidden, weight, self.targets, temperature, shard)
        return log_probs.index_select(0, self.predictions), entropy.index_select(0, self.predictions)

    def weighted_loss(
        self, loss: Loss, batch: MicroBatch, log_probs: Tensor, entropy: Tensor, context: dist.ProcessGroup | None
    ) -> tuple[Tensor, dict[str, float]]:
        """Returns this rank's loss and its part of the metrics. Sum the gradients over ranks: do not average them.

        If the loss needs whole responses, each rank of the `context` group computes all of it, and gets the gradient
        for its own tokens.
        """

        def gather(name: str) -> Tensor:
            values = np.concatenate([sequence.column(name) for sequence in batch], dtype=np.float32)
            return torch.from_numpy(values).to(self.owned.device)

        columns = {name: gather(name) for name in batch[0].columns}
        reported: Tensor | slice = slice(None)
        if loss.needs_whole_responses:
            lengths = [len(sequence.response) for sequence in batch]
            log_probs, entropy = (self._whole(values, sum(lengths), context) for values in (log_probs, entropy))
            columns["lengths"], reported = torch.tensor(lengths), self.owned
        else:
            columns = {name: values[self.owned] for name, values in columns.items()}
        per_token, weights = loss(log_probs, entropy, columns), columns["weights"]
        sums = torch.stack([values.detach() for values in per_token.values()]).mul(weights)[:, reported].sum(dim=1)
        return (per_token["loss"] * weights).sum(), dict(zip(per_token, sums.tolist(), strict=True))

    def _whole(self, values: Tensor, size: int, context: dist.ProcessGroup | None) -> Tensor:
        """Gathers the values of whole responses from the context ranks. Only this rank's own keep their gradient."""
        whole = values.new_zeros(size).index_copy(0, self.owned, values.detach())
        if context is not None:
            dist.all_reduce(whole, group=context)
        return whole.index_copy(0, self.owned, values)

    def spread(self, values: Tensor, batch: MicroBatch) -> Floats:
        """Puts `values` at their places among the batch's response tokens, with zeros where other ranks compute."""
        everything = np.zeros(sum(len(sequence.response) for sequence in batch), np.float32)
        everything[self.owned.cpu().numpy()] = values.detach().float().cpu().numpy()
        return everything
