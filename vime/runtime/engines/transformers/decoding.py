"""Generates a batch: each distinct prompt is computed once, and a finished response leaves the batch."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor


class Sampling(BaseModel):
    """The part of vLLM's sampling parameters that this engine has. It refuses the rest."""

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

    def __post_init__(self) -> None:
        # Its own, so that a response does not depend on which others share its batch.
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


@torch.no_grad()
def generate(model: Any, sequences: list[Sequence]) -> None:
    prompts = {prompt: row for row, prompt in enumerate(sorted({sequence.prompt for sequence in sequences}))}
    width = max(map(len, prompts))
    tokens = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.arange(width) >= torch.tensor([[width - len(prompt)] for prompt in prompts])
    rows, cache = [prompts[sequence.prompt] for sequence in sequences], None
    while True:
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.size(1) :]
        output = model(tokens, mask, position_ids=positions, past_key_values=cache, use_cache=True, logits_to_keep=1)
        for sequence, row in zip(sequences, rows, strict=True):
            sequence.extend(output.logits[row, -1].float())
        going_on = [(s, (row, s.tokens[-1])) for s, row in zip(sequences, rows, strict=True) if not s.finish_reason]
        if not going_on:
            return
        # Responses that are alike so far go on sharing a row.
        branches = {branch: row for row, branch in enumerate(sorted({branch for _, branch in going_on}))}
        sequences, rows = [s for s, _ in going_on], [branches[branch] for _, branch in going_on]
        parents, cache = [parent for parent, _ in branches], output.past_key_values
        if parents != list(range(len(mask))):
            cache.reorder_cache(torch.tensor(parents))
        mask = torch.nn.functional.pad(mask[parents], (0, 1), value=True)
        tokens = torch.tensor([[token] for _, token in branches])


def _draw(logits: Tensor, sampling: Sampling, uniform: float) -> tuple[int, float]:
    """A token, and its log-probability before top-k and top-p, which is what the trainer computes."""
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
