"""Estimates the memory that weight sync needs. docs/weight-sync.md explains each term."""

from collections import Counter
from functools import lru_cache
from math import ceil

from vime.spec.families.tensors import layer_weights
from vime.spec.models import Job
from vime.spec.models.architecture import Architecture
from vime.spec.planning.memory.engine import engine_budget, generating
from vime.spec.planning.memory.phase import DEVICE_OVERHEAD, STATE, Phase, count_parameters, item_size, kinds_of_layers
from vime.spec.planning.memory.trainer import training
from vime.spec.planning.shares import worker_shares

BUCKET_BYTES = 512 << 20  # weights are sent in buckets of at most this size, and a larger tensor alone
_VOCABULARY_STEP = 64  # vLLM pads the vocabulary to a multiple of this


def syncing(job: Job, shape: Architecture) -> Phase:
    """The memory during weight sync. Colocated, both roles' weights add up. Decoupled, the fuller role counts."""
    trainer, buffers = training(job, shape), update_buffers(job, shape)
    overhead = DEVICE_OVERHEAD * job.hardware.is_ascend
    if not job.is_colocated:
        state = {part: size for part, size in trainer.parts.items() if part in STATE}
        sender = Phase.of("sync", {**state, "buffers": sender_buffers(job, shape), "overhead": overhead})
        receiver = Phase.of("sync", {"engine": engine_budget(job) or 0, "buffers": buffers})
        return max(sender, receiver, key=lambda phase: phase.total)
    parts: dict[str, float] = {
        "weights": 0 if job.train.offload.parameters else trainer.parts.get("weights", 0),
        "engine weights": generating(job, shape).parts["engine weights"],
        "buffers": buffers,
        "overhead": 2 * overhead,
    }
    return Phase.of("sync", parts)


def update_buffers(job: Job, shape: Architecture) -> int:
    """The most that weight sync adds on an engine's NPU. Colocated, each process keeps what it has once used."""
    return worker_buffers(job, shape) + sender_buffers(job, shape) * job.is_colocated


def sender_buffers(job: Job, shape: Architecture) -> int:
    """A trainer rank's buffers: a bucket, and the next tensor, which is being gathered or waits for the bucket."""
    if not job.is_bundled_on_ascend:
        return 0
    bucket, largest = _bucket(job, shape), _largest_matrix(job, shape)
    num_parts = job.train.devices if job.train.backend == "fsdp" else job.train.parallel.tensor
    # Beside the whole is this rank's part. Megatron gathers all parts before it joins them.
    copies = 1 if num_parts == 1 else 1 + 1 / num_parts + (job.train.backend == "megatron")
    # LoRA merges a part in float32, with a copy of it and a result.
    merging = _largest_fused(job, shape) / num_parts * (1 + 8 / item_size(job)) * bool(job.train.lora)
    return ceil(bucket + max(copies * largest, largest + bucket, merging))


def worker_buffers(job: Job, shape: Architecture) -> int:
    """An engine worker's buffers: a bucket, the parts of an incomplete layer, and that layer beside the old one."""
    if not job.is_bundled_on_ascend:
        return 0
    rollout, bucket = job.rollout, _bucket(job, shape)
    embedding, fused = _embedding(job, shape), _largest_fused(job, shape)
    expert = 3 * shape.hidden_size * shape.expert_size * item_size(job)
    sent = expert * len(worker_shares(job)[0].experts(shape.num_experts))
    held = expert * shape.num_experts / rollout.devices_per_engine
    # An embedding with padding never counts as complete, so it stays until the update ends.
    padded = embedding * (2 - shape.tie_word_embeddings) * bool(shape.vocab_size % _VOCABULARY_STEP)
    unpacking = max(fused, sent) + bucket * (1 if job.is_colocated else 2)
    growth = 1 + 1 / rollout.tensor_parallel
    building = [embedding * growth + bucket * (embedding < bucket), fused * growth + bucket]
    building += [sent + 2 * held + bucket]  # vLLM-Ascend transposes the experts into a further copy
    return ceil(padded + max(unpacking, *building))


def _bucket(job: Job, shape: Architecture) -> int:
    return min(BUCKET_BYTES, count_parameters(shape).total * item_size(job))


def _largest_matrix(job: Job, shape: Architecture) -> int:
    return max(_embedding(job, shape), _largest_fused(job, shape))


def _embedding(job: Job, shape: Architecture) -> int:
    return shape.vocab_size * shape.hidden_size * item_size(job)


def _largest_fused(job: Job, shape: Architecture) -> int:
    return _most_fused_elements(shape) * item_size(job)


@lru_cache(64)
def _most_fused_elements(shape: Architecture) -> int:
    """The size of the largest fused matrix: attention's input projections, or an MLP's gate and up matrices."""
    sizes: Counter[tuple[int, str]] = Counter()
    for layer in kinds_of_layers(shape, range(shape.num_hidden_layers)):
        for weight in layer_weights(shape, layer):
            block, _, matrix = weight.name.removesuffix(".weight").rpartition(".")
            sizes[layer, weight.name if matrix in ("o_proj", "out_proj", "down_proj") else block] += weight.size
    return max(sizes.values())
