"""Estimates the memory of a trainer's device, and the size of a checkpoint."""

from vime.spec.families.adapters import adapted_layers, count_adapter_parameters
from vime.spec.models import Job
from vime.spec.models.architecture import Architecture
from vime.spec.planning.layout import longest_sample, stage_layers
from vime.spec.planning.memory.phase import DEVICE_OVERHEAD, Phase, count_parameters, item_size, kinds_of_layers

MASTER_AND_ADAM_BYTES = 12  # a float32 copy and two float32 moments
LOGITS_PER_CHUNK = 1 << 25  # the trainers never hold more logits at once
LOGITS_COPIES = 3
# Operator workspace and fragmentation, on top of the tensors that are counted. Fitted to one measurement.
ACTIVATION_OVERHEAD = 1.75
_LINEAR_CHUNK = 64  # tokens that transformers' linear attention computes at once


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


def count_trained(job: Job, shape: Architecture) -> int:
    """The parameters that have a gradient, optimizer state and a place in a checkpoint."""
    return count_adapter_parameters(shape, job.train.lora) if job.train.lora else count_parameters(shape).total


def _has_resident_reference(job: Job) -> bool:
    return job.loads_reference and not job.train.offload.reference


def _megatron(job: Job, shape: Architecture, counts: list[int], stage: int) -> Phase:
    train, parallel, size = job.train, job.train.parallel, item_size(job)
    layers = range(sum(counts[:stage]), sum(counts[: stage + 1]))
    count = count_parameters(shape, layers, parallel.tensor)
    held = count.dense + count.experts / (parallel.expert * parallel.expert_tensor)
    # The optimizer's state exists once, spread over all the devices of the stage.
    owned = (count.dense * parallel.tensor + count.experts) * parallel.pipeline / train.devices
    trained, frozen = held, 0.0
    if train.lora:  # every tensor rank has the stage's adapters whole
        trained, frozen = count_adapter_parameters(shape, train.lora, layers), held
        owned = trained * parallel.tensor * parallel.pipeline / train.devices
    optimizer_bytes = MASTER_AND_ADAM_BYTES if size == 2 else 8
    parts = {
        "weights": (trained + frozen) * size,
        "gradients": trained * 4,
        "optimizer": 0 if train.offload.optimizer else owned * optimizer_bytes,
        "reference": held * size * _has_resident_reference(job),
        "merged weights": _merged_weights(job, shape, layers, batches_in_flight=parallel.pipeline - stage),
        "activations": _activations(job, shape, len(layers), batches_in_flight=parallel.pipeline - stage),
        "logits": _logits(job, shape) * (stage == parallel.pipeline - 1),
        "overhead": DEVICE_OVERHEAD * job.hardware.is_ascend,
    }
    return Phase.of("train", parts)


def _fsdp(job: Job, shape: Architecture) -> Phase:
    train, size, layers = job.train, item_size(job), range(shape.num_hidden_layers)
    total = count_parameters(shape).total
    share = 0 if train.offload.optimizer else 1 / train.devices  # the weights and gradients leave with it
    trained, frozen = count_trained(job, shape) * share, total * share * bool(train.lora)
    embedding = shape.vocab_size * shape.hidden_size
    layer = max(
        count_parameters(shape, range(at, at + 1)).total - embedding * (at in (layers[0], layers[-1]))
        for at in kinds_of_layers(shape, layers)
    )
    # The embeddings and two layers are whole, and so are their gradients until they are reduced.
    gathered = embedding * (1 if shape.tie_word_embeddings else 2) + 2 * layer
    parts = {
        "weights": trained * 4 + frozen * size,
        "gradients": trained * 4,
        "optimizer": trained * 8,
        "reference": total / train.devices * 4 * _has_resident_reference(job),
        "gathered": gathered * (size if train.lora else size + 4) * (train.devices > 1),
        "merged weights": _merged_weights(job, shape, layers),
        "activations": _activations(job, shape, len(layers)),
        "logits": _logits(job, shape),
        "overhead": DEVICE_OVERHEAD * job.hardware.is_ascend,
    }
    return Phase.of("train", parts)


def _merged_weights(job: Job, shape: Architecture, layers: range, batches_in_flight: int = 1) -> float:
    """The bytes of LoRA's merged matrices. They are kept like activations, plus two float32 copies during a merge."""
    if not (lora := job.train.lora):
        return 0
    kinds = [
        [each.size for each in adapted_layers(shape, lora, range(at, at + 1))] for at in kinds_of_layers(shape, layers)
    ]
    whole, _, at_once = _recomputation(job, len(layers))
    kept = (batches_in_flight * whole + at_once) * max(map(sum, kinds)) * item_size(job)
    return (kept + 8 * max(max(sizes, default=0) for sizes in kinds)) / job.train.parallel.tensor


def _tokens_per_device(job: Job) -> float:
    """The most tokens that a device has at once. A sample that is longer than the budget runs alone."""
    return max(job.train.max_tokens_per_device, longest_sample(job) / job.train.parallel.context)


def _activations(job: Job, shape: Architecture, num_layers: int, batches_in_flight: int = 1) -> float:
    parallel, size = job.train.parallel, item_size(job)
    queries, keys = (n * shape.key_size for n in (shape.num_attention_heads, shape.num_key_value_heads))
    chosen = (shape.num_experts_per_tok or 1) * bool(shape.num_experts)
    width = shape.expert_size * chosen + shape.shared_expert_size if chosen else shape.intermediate_size
    norm_bytes = 8 + size  # two float32 tensors and the result
    stream = shape.hidden_size / (parallel.tensor if parallel.sequence else 1)
    attention = (queries + keys) * (3 * size + norm_bytes * shape.has_qk_norm)
    split = max(attention, linear_attention_bytes(shape)) + (4 * width + 2 * shape.hidden_size * chosen) * size
    layer = (2 * stream * norm_bytes + split / parallel.tensor) * ACTIVATION_OVERHEAD
    whole, inputs, at_once = _recomputation(job, num_layers)
    return _tokens_per_device(job) * (batches_in_flight * (whole * layer + inputs * stream * size) + at_once * layer)


def linear_attention_bytes(shape: Architecture) -> int:
    """What a layer of linear attention keeps for each token. It has no fused kernel, and computes in float32."""
    linear = shape.linear_attention
    triangle, states = _LINEAR_CHUNK**2 // 3, linear.key_size * linear.value_size // _LINEAR_CHUNK
    for_a_head = triangle + 6 * _LINEAR_CHUNK + states + 10 * (linear.key_size + linear.value_size)
    return 4 * linear.num_value_heads * for_a_head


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
    return 4 * (LOGITS_COPIES * chunk + rows * shape.hidden_size * (not job.train.lora))
