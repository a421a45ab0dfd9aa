"""The memory that the loss's forward and backward passes take, beside that of the usual whole logits."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from benchmarks.figures import Figure, in_new_process, watch_memory
from vime.runtime.algorithm.losses import Loss, PpoLoss
from vime.runtime.trainers.log_probs import token_log_probs

NUM_TOKENS, VOCABULARY, WIDTH = 8192, 151_936, 2560  # Qwen3-4B


def measure(folder: Path) -> Iterator[Figure]:
    chunked, whole = (in_new_process(peak_bytes, is_chunked, NUM_TOKENS, WIDTH) for is_chunked in (True, False))
    basis = f"{chunked / 1e9:.2f} GB, {whole / 1e9:.1f} GB"
    yield Figure.at_most("Peak memory of the loss over that with whole logits", chunked / whole, 0.25, basis)


def peak_bytes(is_chunked: bool, num_tokens: int, width: int) -> int:
    """Above the inputs, and with their gradients."""
    hidden, weight = (torch.empty(rows, width, dtype=torch.bfloat16) for rows in (num_tokens, VOCABULARY))
    hidden.normal_().requires_grad_()
    weight.normal_(std=0.02).requires_grad_()
    targets, ones = torch.randint(VOCABULARY, [num_tokens]), torch.ones(num_tokens)
    growth = watch_memory()
    if is_chunked:
        log_probs, entropy = token_log_probs(hidden, weight, targets, 1.0)
    else:  # at its leanest: no entropy and no temperature
        log_probs, entropy = -cross_entropy((hidden @ weight.T).float(), targets, reduction="none"), ones
    Loss((PpoLoss(0.2, 0.2),))(log_probs, entropy, {"advantages": ones})["loss"].sum().backward()
    return growth()
