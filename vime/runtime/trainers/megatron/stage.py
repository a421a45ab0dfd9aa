"""Builds this rank's part of a model, and takes micro-batches through it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region, gather_from_sequence_parallel_region
from torch import Tensor

from vime.runtime.algorithm.batch import Floats, MicroBatch
from vime.runtime.algorithm.log_probs import VocabularyShard, token_log_probs
from vime.runtime.algorithm.loss import spread
from vime.runtime.heartbeat import report_progress
from vime.runtime.trainers.megatron.sequences import Sequences

# From a batch, the response tokens that this rank owns, and their log-probabilities and entropy.
Loss = Callable[[MicroBatch, Tensor, Tensor, Tensor], tuple[Tensor, dict[str, float]]]


class Stage:
    """One rank's shard of one pipeline stage."""

    def __init__(self, provider: Any, vocab_size: int, temperature: float, device: torch.device) -> None:
        self.temperature, self.device = temperature, device
        # Megatron's mixed-precision wrapper would only add a cast of all hidden states to fp32.
        (self.gpt,) = provider.provide_distributed_model(wrap_with_ddp=False, mixed_precision_wrapper=None)
        self.gpt.to(provider.params_dtype)
        self.tensor_group = parallel_state.get_tensor_model_parallel_group()
        self.context_group = parallel_state.get_context_parallel_group()
        num_rows = provider.vocab_size // self.tensor_group.size()
        first_token = self.tensor_group.rank() * num_rows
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
        sequences = Sequences.of(batch, context.rank(), context.size(), self.tensor_group.size(), self.device)

        def finish(hidden: Tensor) -> tuple[Tensor, int, tuple[Floats, dict[str, float]]]:
            log_probs, entropy = self._score(hidden, sequences)
            value, terms = loss(batch, sequences.owned, log_probs, entropy) if loss else (log_probs.sum(), {})
            return value, 0, (spread(log_probs, sequences.owned, batch), terms)  # 0: no token count

        return self._hidden_states(sequences), finish

    def _hidden_states(self, sequences: Sequences) -> Tensor:
        packing = PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=sequences.bounds,
            cu_seqlens_kv=sequences.bounds,
            max_seqlen_q=sequences.longest,
            max_seqlen_kv=sequences.longest,
        )
        # Told that it is not the last stage, the model stops after its final norm, short of the logits.
        is_last, self.gpt.post_process = self.gpt.post_process, False
        try:
            hidden: Tensor = self.gpt(sequences.tokens[None], None, None, packed_seq_params=packing)
        finally:
            self.gpt.post_process = is_last
        return hidden

    def _score(self, hidden: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        """Either way of sharing the hidden states sums their gradient over the vocabulary's shards."""
        gpt = self.gpt
        if gpt.config.sequence_parallel:
            hidden = gather_from_sequence_parallel_region(hidden)[sequences.positions, 0]
        else:
            hidden = copy_to_tensor_model_parallel_region(hidden[sequences.positions, 0])
        is_tied = gpt.share_embeddings_and_output_weights
        weight = gpt.shared_embedding_or_output_weight() if is_tied else gpt.output_layer.weight
        return token_log_probs(hidden, weight, sequences.targets, self.temperature, self.vocabulary)
