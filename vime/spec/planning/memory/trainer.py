"""Estimates the memory of a trainer's device, and the size of a checkpoint."""

from vime.spec.models import Job
from vime.spec.models.architecture import Architecture
from vime.spec.planning.layout import longest_sample, stage_layers
from vime.spec.planning.memory.phase import DEVICE_OVERHEAD, Phase, count_parameters, item_size

MASTER_AND_ADAM_BYTES = 12  # a float32 copy and two float32 moments
LOGITS_PER_CHUNK = 1 << 25  # the trainers never hold more logits at once
LOGITS_COPIES = 3
# Operator workspace and fragmentation, on top of the tensors that are counted. Fitted to one measurement.
ACTIVATION_OVERHEAD = 1.75


def training(job: Job, shape: Architecture) -> Phase:
    if job.train.backend == "fsdp":
        return _fsdp(job, shape)
    counts = stage_layers(job, shape.num_hidden_layers)
    assert counts, "the rules on pipeline stages come first"
    # The middle stages are alike, and the earliest of them holds the most micro-batches.
    stages = {0, min(1, len(counts) - 1), len(counts) - 1}
    phases = (_megatron(job, shape, counts, stage) for stage in sorted(stages))
    return max(phases, key=lambda phase: phase.total)


def checkpoint_bytes(job: Job, num_parameters: int) -> int:
    """A checkpoint's size. Megatron saves the weights and the optimizer's master copy, and FSDP only the latter."""
    weights = item_size(job) if job.train.backend == "megatron" else 0
    return num_parameters * (MASTER_AND_ADAM_BYTES + weights)


def _has_resident_reference(job: Job) -> bool:
    return job.algorithm.kl_loss_coef > 0 and not job.train.offload.reference


def _megatron(job: Job, shape: Architecture, counts: list[int], stage: int) -> Phase:
    train, parallel, size = job.train, job.train.parallel, item_size(job)
    layers = range(sum(counts[:stage]), sum(counts[: stage + 1]))
    count = count_parameters(shape, layers, parallel.tensor)
    held = count.dense + count.experts / (parallel.expert * parallel.expert_tensor)
    # The optimizer's state exists once, spread over all the devices of the stage.
    owned = (count.dense * parallel.tensor + count.experts) * parallel.pipeline / train.devices
    optimizer_bytes = MASTER_AND_ADAM_BYTES if size == 2 else 8
    parts = {
        "weights": held * size,
        "gradients": held * 4,
        "optimizer": 0 if train.offload.optimizer else owned * optimizer_bytes,
        "reference": held * size * _has_resident_reference(job),
        "activations": _activations(job, shape, len(layers), batches_in_flight=parallel.pipeline - stage),
        "logits": _logits(job, shape) * (stage == parallel.pipeline - 1),
        "overhead": DEVICE_OVERHEAD * job.hardware.is_ascend,
    }
    return Phase.of("train", parts)


def _fsdp(job: Job, shape: Architecture) -> Phase:
    shard = count_parameters(shape).total / job.train.devices
    resident = 0 if job.train.offload.optimizer else shard  # the weights and gradients leave with it
    embeddings = shape.vocab_size * shape.hidden_size * (1 if shape.tie_word_embeddings else 2)
    layer = (count_parameters(shape).total - embeddings) / shape.num_hidden_layers
    parts = {
        "weights": resident * 4,
        "gradients": resident * 4,
        "optimizer": resident * 8,
        "reference": shard * 4 * _has_resident_reference(job),
        # The embeddings and two layers are whole, and so are their gradients until they are reduced.
        "gathered": (embeddings + 2 * layer) * (item_size(job) + 4) * (job.train.devices > 1),
        "activations": _activations(job, shape, shape.num_hidden_layers),
        "logits": _logits(job, shape),
        "overhead": DEVICE_OVERHEAD * job.hardware.is_ascend,
    }
    return Phase.of("train", parts)


def _tokens_per_device(job: Job) -> float:
    """The most tokens that a device has at once. A sample that is longer than the budget runs alone."""
    return max(job.train.max_tokens_per_device, longest_sample(job) / job.train.parallel.context)


def _activations(job: Job, shape: Architecture, num_layers: int, batches_in_flight: int = 1) -> float:
    parallel, size = job.train.parallel, item_size(job)
    queries, keys = (n * shape.head_dim for n in (shape.num_attention_heads, shape.num_key_value_heads))
    width = shape.expert_size * (shape.num_experts_per_tok or 1) if shape.num_experts else shape.intermediate_size
    routed = 2 * shape.hidden_size * (shape.num_experts_per_tok or 1) * bool(shape.num_experts)
    norm_bytes = 8 + size  # two float32 tensors and the result
    stream = shape.hidden_size / (parallel.tensor if parallel.sequence else 1)
    split = (3 * (queries + keys) + 4 * width + routed) * size
    split += (queries + keys) * norm_bytes * shape.family.has_qk_norm
    layer = (2 * stream * norm_bytes + split / parallel.tensor) * ACTIVATION_OVERHEAD
    whole, inputs, at_once = _recomputation(job, num_layers)
    return _tokens_per_device(job) * (batches_in_flight * (whole * layer + inputs * stream * size) + at_once * layer)


def _recomputation(job: Job, num_layers: int) -> tuple[int, int, int]:
    """Returns the layers that a micro-batch keeps whole, the inputs it keeps, and the layers it recomputes at once."""
    # Fused attention keeps no score matrix, so selective recomputation has nothing more to drop.
    if job.train.recompute != "full":
        return num_layers, 0, 0
    given = job.train.backend_args.get("recompute_num_layers")
    count = max(min(given, num_layers), 1) if isinstance(given, int) else 1
    if job.train.backend_args.get("recompute_method") == "block":
        return num_layers - count, count, 1
    return 0, -(-num_layers // count), count


def _logits(job: Job, shape: Architecture) -> float:
    """The bytes of one chunk of logits and of the output matrix's gradient, in float32."""
    rows = shape.vocab_size / job.train.parallel.tensor
    chunk = min(_tokens_per_device(job) * rows, LOGITS_PER_CHUNK)
    return 4 * (LOGITS_COPIES * chunk + rows * shape.hidden_size)
