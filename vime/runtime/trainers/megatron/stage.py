"""Builds this rank's part of a model, and runs micro-batches through it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region, gather_from_sequence_parallel_region
from torch import Tensor

from vime.runtime.algorithm.losses import Loss
from vime.runtime.batching.prefix_tree import PrefixTree, Segment
from vime.runtime.batching.sequence import Floats, MicroBatch
from vime.runtime.system.heartbeat import report_progress
from vime.runtime.trainers.log_probs import VocabularyShard
from vime.runtime.trainers.megatron.rope import Rope
from vime.runtime.trainers.pack import Pack


class Stage:
    """One rank's shard of one pipeline stage."""

    def __init__(self, provider: Any, rope: Rope, vocab_size: int, temperature: float, device: torch.device) -> None:
        self.rope, self.temperature, self.device = rope, temperature, device
        # Megatron's mixed-precision wrapper would only add a cast of all hidden states to fp32.
        (self.gpt,) = provider.provide_distributed_model(wrap_with_ddp=False, mixed_precision_wrapper=None)
        for parameter in self.gpt.parameters():  # and not the buffers: a router's bias stays in float32
            parameter.data = parameter.data.to(provider.params_dtype)
        self.tensor_group = parallel_state.get_tensor_model_parallel_group()
        self.context_group = parallel_state.get_context_parallel_group()
        shard_size = provider.vocab_size // self.tensor_group.size()
        first_token = self.tensor_group.rank() * shard_size
        self.vocabulary = VocabularyShard(
            self.tensor_group if self.tensor_group.size() > 1 else None, first_token, max(vocab_size - first_token, 0)
        )

    def run(self, batches: list[MicroBatch], loss: Loss | None = None) -> list[tuple[Floats, dict[str, float]]]:
        """Each batch's log-probabilities and loss terms. With a loss, gradients are summed over all ranks.

        The last stage's tensor ranks all compute the same, so the first reports and the rest return nothing.
        """
        self.gpt.train(loss is not None)
        with torch.set_grad_enabled(loss is not None):
            results = get_forward_backward_func()(
                forward_step_func=partial(self._forward, loss),
                data_iterator=iter(batches),
                model=self.gpt,
                num_microbatches=len(batches),
                seq_length=1,  # unused: the stages tell each other the shapes
                micro_batch_size=1,
                forward_only=loss is None,
            )
        return list(results) if self.tensor_group.rank() == 0 else []

    def _forward(self, loss: Loss | None, batches: Iterator[MicroBatch], _: Any) -> tuple[Tensor, Any]:
        report_progress("a trainer's micro-batch")
        batch, context = next(batches), self.context_group
        pack = pack_for_rank(batch, context.rank(), context.size(), self.tensor_group.size(), self.device)

        def finish(hidden: Tensor) -> tuple[Tensor, int, tuple[Floats, dict[str, float]]]:
            log_probs, entropy = self._score(hidden, pack)
            group = context if context.size() > 1 else None
            value, terms = pack.weighted_loss(loss, batch, log_probs, entropy, group) if loss else (log_probs.sum(), {})
            return value, 0, (pack.spread(log_probs, batch), terms)  # 0: no token count

        return self._hidden_states(pack), finish

    def _hidden_states(self, pack: Pack) -> Tensor:
        """Runs the decoder. The model's own forward would restart positions in each segment, and compute all logits."""
        gpt = self.gpt
        embedded = gpt.embedding(pack.tokens[None], None) if gpt.pre_process else None
        if embedded is not None and gpt.training:
            embedded.requires_grad_()  # behind a frozen embedding, recomputed layers would get no gradient
        carrier = PackCarrier(pack=pack, angles=self.rope.angles(pack.positions), rope_scale=self.rope.scale)
        angles = None if gpt.config.multi_latent_attention else carrier.angles
        hidden: Tensor = gpt.decoder(embedded, None, rotary_pos_emb=angles, packed_seq_params=carrier)
        return hidden

    def _score(self, hidden: Tensor, pack: Pack) -> tuple[Tensor, Tensor]:
        """Computes log-probabilities and entropy. Both branches sum `hidden`'s gradient over the vocabulary shards."""
        gpt = self.gpt
        if gpt.config.sequence_parallel:
            hidden = gather_from_sequence_parallel_region(hidden)[pack.predicting, 0]
        else:
            hidden = copy_to_tensor_model_parallel_region(hidden[pack.predicting, 0])
        is_tied = gpt.share_embeddings_and_output_weights
        weight = gpt.shared_embedding_or_output_weight() if is_tied else gpt.output_layer.weight
        return pack.score(hidden, weight, self.temperature, self.vocabulary)


@dataclass
class PackCarrier(PackedSeqParams):
    """Passes a pack to PackedAttention through Megatron's layers, which see it as one plain sequence."""

    qkv_format: str = "sbhd"
    pack: Pack = field(kw_only=True)
    angles: Tensor = field(kw_only=True)
    rope_scale: float = field(kw_only=True)


def pack_for_rank(batch: MicroBatch, rank: int, num_ranks: int, tensor_size: int, device: torch.device) -> Pack:
    """Builds a context-parallel rank's pack: it computes some of the tree's tokens, and attends to the keys of all."""
    tree = PrefixTree(batch)
    shares = _assign_chunks(tree.segments, num_ranks)
    lengths = [sum(chunk.num_queries for chunk in share) for share in shares]
    width = max(lengths) + -max(lengths) % tensor_size  # sequence parallelism splits it
    for share, length in zip(shares, lengths, strict=True):
        share.append(tree.pad(width - length))
    held = [np.concatenate([chunk.queries for chunk in share]) for share in shares]
    gathered_place = np.argsort(np.concatenate(held))  # keys are gathered rank after rank
    segments = [Segment(gathered_place[keys], num_queries) for keys, num_queries in shares[rank] if num_queries]
    return Pack.of(tree, held[rank], segments, device)


def _assign_chunks(segments: list[Segment], num_ranks: int) -> list[list[Segment]]:
    """Gives each rank an early and a late chunk of each segment, which balances attention's work."""
    order = [*range(num_ranks), *reversed(range(num_ranks))] if num_ranks > 1 else [0]
    shares: list[list[Segment]] = [[] for _ in range(num_ranks)]
    for segment in segments:
        for rank, chunk in zip(order, segment.cut(len(order)), strict=True):
            shares[rank].append(chunk)
    return shares
