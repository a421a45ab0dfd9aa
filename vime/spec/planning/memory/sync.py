"""Estimates the memory that weight sync needs."""

from vime.spec.models import Job
from vime.spec.models.architecture import Architecture
from vime.spec.planning.memory.engine import engine_budget, generating
from vime.spec.planning.memory.phase import DEVICE_OVERHEAD, STATE, Phase, count_parameters, item_size
from vime.spec.planning.memory.trainer import training

BUCKET_BYTES = 512 << 20  # weights are sent in buckets of about this size


def syncing(job: Job, shape: Architecture) -> Phase:
    """The memory during weight sync. Colocated, both roles' weights add up. Decoupled, the fuller role counts."""
    trainer, buffers = training(job, shape), update_buffers(job, shape)
    overhead = DEVICE_OVERHEAD * job.hardware.is_ascend
    if not job.is_colocated:
        state = {part: size for part, size in trainer.parts.items() if part in STATE}
        sender = Phase.of("sync", {**state, "buffers": buffers, "overhead": overhead})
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
    """The most that weight sync adds on an NPU: a bucket, its copies, and an engine's share of a block."""
    if not job.is_bundled_on_ascend:
        return 0
    row = shape.hidden_size * item_size(job)
    queries, dense = shape.num_attention_heads * shape.head_dim, shape.intermediate_size * shape.has_dense_layers
    # A bucket that is nearly full still takes the whole of a block.
    block = row * max(4 * queries, 3 * dense, 3 * shape.num_experts * shape.expert_size)
    bucket = min(max(row * shape.vocab_size, BUCKET_BYTES + block), count_parameters(shape).total * item_size(job))
    broadcast = BUCKET_BYTES + row * max(queries, dense, shape.expert_size)
    copies = 2 * bucket if job.is_colocated else min(bucket, broadcast)
    # An engine builds a layer beside the old one, and transposes experts into a further copy.
    return bucket + copies + 2 * block // job.rollout.devices_per_engine
