"""Runs transformers' linear attention (Gated DeltaNet) on a pack. Unchanged, it would mix the samples.

Only its convolution and its recurrence mix tokens. Both run on each segment behind its prefix, and split their
heads over the Ulysses group as full attention does.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from vime.runtime.trainers.fsdp.ulysses import Ulysses
from vime.runtime.trainers.pack import Pack


class PackedLinearAttention:
    pack: Pack  # the current micro-batch. Recomputation reads it too, before the next one starts

    def __init__(self, model: nn.Module, ulysses: Ulysses) -> None:
        self.ulysses = ulysses
        layers: list[Any] = [layer for name, layer in model.named_modules() if name.endswith(".linear_attn")]
        for layer in layers:
            layer.causal_conv1d_fn = self._convolve
            layer.chunk_gated_delta_rule = partial(self._recur, layer.chunk_gated_delta_rule)

    def _convolve(self, x: Tensor, weight: Tensor, **unused: Any) -> Tensor:
        """The causal convolution. `x` is [1, channels, tokens], and `weight` is [channels, kernel size]."""
        taps = weight.chunk(self.ulysses.size)[self.ulysses.rank].float().T[..., None]

        def convolve(segment: Tensor) -> Tensor:
            """As a sum of shifted copies: a device may compile its convolution anew for each length."""
            history = pad(segment, (0, 0, 0, 0, len(taps) - 1, 0))
            shifted = (history[at : at + len(segment)] * tap for at, tap in enumerate(taps))
            return silu(reduce(torch.add, shifted)).to(segment.dtype)

        return self._by_segment(convolve, x.permute(2, 1, 0)).permute(2, 1, 0)

    def _recur(self, rule: Callable[..., Any], *qkv: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
        """The gated delta rule. `qkv` are [1, tokens, heads, head_dim], and the gates are [1, tokens, heads]."""

        def recur(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor) -> Any:
            gates = {"g": g[None, ..., 0], "beta": beta[None, ..., 0]}
            return rule(query[None], key[None], value[None], **gates, **options)[0][0]

        inputs = (tensor[0] for tensor in (*qkv, g[..., None], beta[..., None]))
        return self._by_segment(recur, *inputs)[None], None

    def _by_segment(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Applies `function` to each segment with its prefix, and keeps the results of the segment's own tokens.

        Inputs and result are [this rank's tokens, heads, head_dim].
        """
        pack, split = self.pack, self.ulysses.split_heads
        segments = zip(
            *(split(x).index_select(0, pack.key_places).split(pack.key_lengths) for x in inputs), strict=True
        )
        outputs = [function(*segment)[-length:] for segment, length in zip(segments, pack.query_lengths, strict=True)]
        return self.ulysses.split_tokens(torch.cat(outputs))
