"""A micro-batch as one row of tokens, in which each prompt stands once for all of its responses."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from vime.runtime.algorithm.batch import MicroBatch, Tokens
from vime.runtime.trainers.fsdp.ulysses import Ulysses


@dataclass
class Pack:
    # This rank's slice of the row.
    tokens: Tensor
    positions: Tensor
    predicting: Tensor  # the places whose next token belongs to a response
    targets: Tensor  # those tokens
    owned: Tensor  # and where they stand among the batch's response tokens
    # The whole row, as attention sees it.
    query_lengths: list[int]
    key_lengths: list[int]
    key_places: Tensor  # for each segment, its prompt's places and then its own

    @classmethod
    def of(cls, batch: MicroBatch, ulysses: Ulysses, device: torch.device) -> Self:
        row, predicting = _Row(), []
        for group in batch.groups:
            # The prompt's last token opens each response, so a response predicts all of its own tokens.
            prompt = row.add(group.prompt[:-1])
            for response in group.responses:
                predicting.append(row.add(np.concatenate([group.prompt[-1:], response.tokens[:-1]]), prompt))
        row.add(np.zeros(-row.length % ulysses.size, np.int64))

        width = row.length // ulysses.size
        start = ulysses.rank * width
        places = np.concatenate(predicting) - start
        owned = np.flatnonzero((places >= 0) & (places < width))
        arrays = {
            "tokens": np.concatenate(row.tokens)[start : start + width],
            "positions": np.concatenate(row.positions)[start : start + width],
            "predicting": places[owned],
            "targets": np.concatenate([response.tokens for response in batch.responses])[owned],
            "owned": owned,
            "key_places": np.concatenate(row.keys),
        }
        return cls(
            query_lengths=list(map(len, row.tokens)),
            key_lengths=list(map(len, row.keys)),
            **{name: torch.from_numpy(array).to(device) for name, array in arrays.items()},
        )


class _Row:
    def __init__(self) -> None:
        self.tokens: list[Tokens] = []
        self.positions: list[Tokens] = []
        self.keys: list[Tokens] = []
        self.length = 0

    def add(self, tokens: Tokens, prefix: Tokens | None = None) -> Tokens:
        """Appends a segment that continues the one at the places `prefix`, and returns its own places."""
        places = self.length + np.arange(len(tokens))
        if len(tokens):
            keys = places if prefix is None else np.concatenate([prefix, places])
            self.tokens.append(tokens)
            self.positions.append(np.arange(len(keys) - len(tokens), len(keys)))
            self.keys.append(keys)
            self.length += len(tokens)
        return places
