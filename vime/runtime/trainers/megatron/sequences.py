"""A micro-batch as Megatron takes it: sequences end to end, of which each context rank holds a part."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vime.runtime.algorithm.batch import MicroBatch

_NO_TARGET = -1


@dataclass
class Sequences:
    tokens: Tensor  # this context rank's
    bounds: Tensor  # where the whole sequences start and end, padding included
    longest: int
    positions: Tensor  # the places in `tokens` that predict a response token
    targets: Tensor  # the tokens that they predict
    owned: Tensor  # and those tokens' indices among the batch's response tokens

    @classmethod
    def of(
        cls, batch: MicroBatch, context_rank: int, context_size: int, tensor_size: int, device: torch.device
    ) -> "Sequences":
        """A sequence is cut into two chunks a rank, an early and a late one, to even out attention's work."""
        num_chunks = 2 * context_size if context_size > 1 else 1
        pairs = [(group.prompt, response.tokens) for group in batch.groups for response in group.responses]
        lengths = [len(prompt) + max(len(response) - 1, 0) for prompt, response in pairs]
        lengths = [length + -length % num_chunks for length in lengths]
        lengths[-1] += -sum(lengths) % (num_chunks * tensor_size)  # sequence parallelism splits the total
        parts, num_targets = [], 0
        for (prompt, response), length in zip(pairs, lengths, strict=True):
            tokens, indices = np.zeros(length, np.int64), np.full(length, _NO_TARGET)
            inputs = np.concatenate([prompt, response[:-1]])
            tokens[: len(inputs)] = inputs
            indices[len(prompt) - 1 :][: len(response)] = num_targets + np.arange(len(response))
            num_targets += len(response)
            chunks = np.stack([tokens, indices]).reshape(2, num_chunks, -1)
            parts += [chunks[:, own] for own in sorted({context_rank, num_chunks - 1 - context_rank})]
        tokens, indices = np.concatenate(parts, axis=1)
        positions = np.flatnonzero(indices != _NO_TARGET)
        owned = indices[positions]
        return cls(
            tokens=torch.from_numpy(tokens).to(device),
            bounds=torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=device),
            longest=max(lengths),
            positions=torch.from_numpy(positions).to(device),
            targets=torch.from_numpy(np.concatenate([response for _, response in pairs])[owned]).to(device),
            owned=torch.from_numpy(owned).to(device),
        )
