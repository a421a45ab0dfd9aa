"""Batched decoding and sampling. Sequences with the same tokens so far share one row of the KV cache."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import LinearAttentionLayer


class Sampling(BaseModel):
    """The subset of vLLM's sampling parameters that this engine supports. Others are refused."""

    model_config = ConfigDict(extra="forbid")

    max_tokens: int = Field(ge=1)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = -1
    seed: int | None = None
    stop_token_ids: list[int] = []
    n: Literal[1] = 1
    logprobs: Literal[0] = 0


@dataclass
class Sequence:
    prompt: tuple[int, ...]
    sampling: Sampling
    on_finish: Callable[[], object]
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    finish_reason: str | None = None
    row: int = 0  # in its batch's cache

    def __post_init__(self) -> None:
        # One generator for each sequence, so that a response does not depend on the rest of its batch.
        self.random = random.Random(self.sampling.seed)

    def extend(self, logits: Tensor) -> None:
        token, log_prob = _draw(logits, self.sampling, self.random.random())
        self.tokens.append(token)
        self.log_probs.append(log_prob)
        if token in self.sampling.stop_token_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.sampling.max_tokens:
            self.finish_reason = "length"
        if self.finish_reason:
            self.on_finish()


class Batch:
    """The running sequences and their KV cache. Between two steps, sequences may join and the weights may change."""

    def __init__(self, model: Any, sequences: list[Sequence]) -> None:
        self.model, self.sequences = model, sequences
        self.drop_cache()

    def drop_cache(self) -> None:
        """Drops the KV cache. The next step computes it again, with the weights that the model has then."""
        self.cache: Any = None
        self.mask = torch.ones(1, 0, dtype=torch.bool)  # [rows, cached tokens], false for padding
        for sequence in self.sequences:
            sequence.row = 0

    @torch.no_grad()
    def step(self, arrivals: list[Sequence]) -> None:
        """Adds one token to each running sequence, and the first token to each of `arrivals`."""
        self._decode()
        if arrivals:
            joining = Batch(self.model, arrivals)
            joining._decode()
            self._merge(joining)

    def _decode(self) -> None:
        self._retire_finished()
        if not self.sequences:
            return
        if self.cache is not None:
            logits = self._forward([tuple(sequence.tokens[-1:]) for sequence in self.sequences])
        elif "linear_attention" in (getattr(self.model.config, "layer_types", None) or ()):
            # Its state goes on only by single tokens, and cannot skip padding after a prompt.
            logits = self._forward([(*sequence.prompt, *sequence.tokens) for sequence in self.sequences])
        else:  # in two passes, so that each distinct prompt is computed once
            logits = self._forward([sequence.prompt for sequence in self.sequences])
            if self.sequences[0].tokens:
                logits = self._forward([tuple(sequence.tokens) for sequence in self.sequences])
        for sequence in self.sequences:
            sequence.extend(logits[sequence.row, -1].float())
        self._retire_finished()

    def _retire_finished(self) -> None:
        self.sequences = [sequence for sequence in self.sequences if not sequence.finish_reason]
        if not self.sequences:
            self.drop_cache()

    def _forward(self, chunks: list[tuple[int, ...]]) -> Any:
        """Appends a chunk of tokens to each sequence's row, and returns each new row's next logits."""
        branches = [(sequence.row, chunk) for sequence, chunk in zip(self.sequences, chunks, strict=True)]
        rows = {branch: row for row, branch in enumerate(sorted(set(branches)))}
        for sequence, branch in zip(self.sequences, branches, strict=True):
            sequence.row = rows[branch]
        parents, width = [parent for parent, _ in rows], max(map(len, chunks))
        if self.cache is not None and parents != list(range(len(self.mask))):
            self.cache.reorder_cache(torch.tensor(parents))
        tokens = torch.tensor([(0,) * (width - len(chunk)) + chunk for _, chunk in rows])
        is_token = torch.arange(width) >= torch.tensor([[width - len(chunk)] for _, chunk in rows])
        self.mask = torch.cat([self.mask[parents], is_token], dim=1)
        positions = (self.mask.cumsum(dim=1) - 1).clamp(min=0)[:, -width:]
        output = self.model(
            tokens, self.mask, position_ids=positions, past_key_values=self.cache, use_cache=True, logits_to_keep=1
        )
        self.cache = output.past_key_values
        return output.logits

    def _merge(self, other: "Batch") -> None:
        """Stacks both caches, without the columns that only finished sequences used."""
        if not self.sequences:
            self.sequences, self.cache, self.mask = other.sequences, other.cache, other.mask
        elif other.sequences:
            used = self.mask[[sequence.row for sequence in self.sequences]].any(dim=0)
            for own, new in zip(self.cache.layers, other.cache.layers, strict=True):
                if isinstance(own, LinearAttentionLayer):
                    own.conv_states = torch.cat([own.conv_states, new.conv_states])
                    own.recurrent_states = torch.cat([own.recurrent_states, new.recurrent_states])
                else:
                    own.keys = _stack(own.keys[:, :, used], new.keys, dim=2)
                    own.values = _stack(own.values[:, :, used], new.values, dim=2)
            for sequence in other.sequences:
                sequence.row += len(self.mask)
            self.sequences, self.mask = self.sequences + other.sequences, _stack(self.mask[:, used], other.mask, dim=1)


def _stack(*parts: Tensor, dim: int) -> Tensor:
    """Concatenates rows, padded on the left to one length along `dim`."""
    width, later_dims = max(part.size(dim) for part in parts), (0, 0) * (parts[0].ndim - 1 - dim)
    return torch.cat([pad(part, (*later_dims, width - part.size(dim), 0)) for part in parts])


def _draw(logits: Tensor, sampling: Sampling, uniform: float) -> tuple[int, float]:
    """Samples a token. Its log-probability is from before top-k and top-p, which is what the trainer computes."""
    log_probs = (logits / (sampling.temperature or 1)).log_softmax(dim=0)
    if sampling.temperature == 0:
        token = int(log_probs.argmax())
        return token, float(log_probs[token])
    mass = log_probs.exp()
    if sampling.top_p < 1 or sampling.top_k > 0:
        ranked, order = mass.sort(descending=True)
        ranked = ranked[: sampling.top_k if sampling.top_k > 0 else None]
        num_kept = int((ranked.cumsum(dim=0) - ranked < sampling.top_p * ranked.sum()).sum())
        mass[order[max(num_kept, 1) :]] = 0
    cumulative = mass.cumsum(dim=0, dtype=torch.float64)
    token = min(int(torch.searchsorted(cumulative, cumulative[-1] * uniform, right=True)), len(mass) - 1)
    return token, float(log_probs[token])
