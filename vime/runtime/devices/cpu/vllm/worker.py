"""vLLM's CPU worker, changed to behave like an NPU's worker."""

import os
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from vllm.model_executor.layers.fused_moe import cpu_fused_moe
from vllm.v1.worker.cpu_worker import CPUWorker

from vime.runtime.devices.cpu.vllm.experts import LocalExperts
from vime.runtime.devices.cpu.vllm.patches import RENDEZVOUS_VARIABLE
from vime.runtime.devices.vllm_log_probs import report_log_probs_before_truncation
from vime.runtime.transports.vllm_api.receiving import OwnWeights

# vLLM's loader for these only fuses layers and pads the vocabulary. Other loaders also rename or rearrange weights.
_PLAINLY_LOADED = ("llama", "qwen2", "qwen3")


class _DiscardedGenerator(torch.Generator):
    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> torch.Generator:
        return self


class StandInWorker(OwnWeights, CPUWorker):
    def __init__(self, vllm_config: Any, **placement: Any) -> None:
        # With no size given, vLLM requires the whole fraction to be free, though little of it may be needed.
        cache = vllm_config.cache_config
        chosen_size, cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes, 0
        super().__init__(vllm_config, **placement)
        cache.kv_cache_memory_bytes = chosen_size
        cpu_fused_moe.CPUFusedMOE = LocalExperts

    def init_device(self) -> None:
        self.distributed_init_method = os.environ[RENDEZVOUS_VARIABLE]
        super().init_device()
        report_log_probs_before_truncation(self.model_runner.sampler)

    def determine_available_memory(self) -> int:
        """Bytes for the KV cache: what the fraction leaves, but no more than a full batch can use.

        vLLM would take all that is left, and write to every page of it, after a trial run of the model.
        """
        if chosen_size := self.cache_config.kv_cache_memory_bytes:
            return int(chosen_size)
        weights = sum(parameter.nbytes for parameter in self.get_model().parameters())
        layers = self.get_kv_cache_spec().values()
        sequence = sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in layers)
        left = self.requested_cpu_memory - weights
        if left < 2 * sequence:  # vLLM keeps a block for itself
            raise ValueError(
                f"rollout.memory_fraction gives a device {self.requested_cpu_memory >> 20} MiB, and the "
                f"weights and two sequences need {((weights + 2 * sequence) >> 20) + 1} MiB; raise it"
            )
        return int(min(left, (self.scheduler_config.max_num_seqs + 1) * sequence))

    def sample_tokens(self, grammar_output: Any) -> Any:
        """Keeps seeds exact in chunked prefill, where vLLM samples and then rewinds a generator. A CPU's cannot."""
        generators = self.model_runner.input_batch.generators
        is_partial = self.model_runner.discard_request_mask.np
        kept = {row: generator for row, generator in generators.items() if is_partial[row]}
        generators |= {row: _DiscardedGenerator() for row in kept}
        try:
            return super().sample_tokens(grammar_output)
        finally:
            generators |= kept

    def start_weight_update(self, is_checkpoint_format: bool = True) -> None:
        """Receives an unsharded dense model in place. vLLM's layerwise reload would copy each weight twice."""
        model, config = self.get_model(), self.model_config
        is_plain = config.hf_config.model_type in _PLAINLY_LOADED
        is_repacked = config.quantization or not all(parameter.numel() for parameter in model.parameters())
        is_in_place = is_plain and self.parallel_config.world_size == 1 and not is_repacked
        self.weight_transfer_engine.weights = dict(_checkpoint_views(model)) if is_in_place else None
        super().start_weight_update(is_checkpoint_format and not is_in_place)

    def sleep(self, level: int = 1) -> None:
        """Zeroes what an NPU would free, so that a missing weight update shows in the results."""
        caches = tree_leaves(self.model_runner.kv_caches)  # a layer of linear attention has a list of states
        lost = [*caches, *(self.get_model().parameters() if level == 2 else ())]
        for tensor in lost:
            tensor.data.zero_()

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Does nothing, since `sleep` frees no memory."""


def _checkpoint_views(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """A model's weights under their checkpoint names: fused layers split, and the vocabulary without padding."""
    for name, parameter in model.named_parameters():
        path = name.rpartition(".")[0]
        layer, kind = model.get_submodule(path), path.rpartition(".")[2]
        if parts := model.packed_modules_mapping.get(kind):
            views = parameter.data.split(layer.output_sizes)
            yield from zip((name.replace(kind, part) for part in parts), views, strict=True)
        else:
            yield name, parameter.data[: getattr(layer, "org_vocab_size", None)]
