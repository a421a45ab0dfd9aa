"""Estimates a job's device memory, host memory and KV cache. docs/memory.md gives the method and its error."""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from vime.spec.backends.engine_args import engine_settings, max_num_seqs
from vime.spec.models import Job
from vime.spec.models.architecture import Architecture
from vime.spec.models.defaults import with_values
from vime.spec.models.hardware import GIB
from vime.spec.planning.layout import longest_sample, samples_per_step, stage_layers

MASTER_AND_ADAM_BYTES = 12  # a float32 copy and two float32 moments
LOGITS_PER_CHUNK = 1 << 25  # the trainers never hold more logits at once
LOGITS_COPIES = 3
# Operator workspace and fragmentation, on top of the tensors that are counted. Fitted to one measurement.
ACTIVATION_OVERHEAD = 1.75
DEVICE_OVERHEAD = 2 * GIB  # the context, communication buffers, and an engine's own activations
PROCESS_OVERHEAD = 4 * GIB  # of host memory
BUCKET_BYTES = 512 << 20  # weights are sent in buckets of about this size

_STATE = ("weights", "gradients", "optimizer", "reference", "engine weights")

MAX_FRACTION_WITH_GRAPHS = 0.8
_MAX_FRACTION_COLOCATED = 0.8  # an idle trainer keeps its context and its communication buffers
_MAX_FRACTION = 0.9
_STEP = 5  # percent; the estimate is no finer
# With these, an engine's memory is not what is counted here.
_SIZING_ARGS = {"quantization", "cpu_offload_gb", "kv_cache_dtype", "kv_cache_memory_bytes"}


class Parameters(NamedTuple):
    dense: int
    experts: int

    @property
    def total(self) -> int:
        return self.dense + self.experts


@dataclass(frozen=True)
class Phase:
    """The bytes that one phase needs on the fullest device or host, by part."""

    name: str
    parts: dict[str, int]

    @classmethod
    def of(cls, name: str, parts: dict[str, float]) -> "Phase":
        return cls(name, {part: int(size) for part, size in parts.items() if size})

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    @property
    def state(self) -> int:
        """The bytes that follow from the parameter count alone, and so are exact."""
        return sum(size for part, size in self.parts.items() if part in _STATE)

    def __str__(self) -> str:
        return ", ".join(f"{part} {size / GIB:.1f}" for part, size in self.parts.items())


def gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB"


def count_parameters(shape: Architecture, layers: range | None = None, tensor: int = 1) -> Parameters:
    """Counts parameters exactly. With `layers` and `tensor`: one rank's share of a stage, with all its experts."""
    layers = range(shape.num_hidden_layers) if layers is None else layers
    hidden, queries = shape.hidden_size, shape.num_attention_heads * shape.head_dim
    keys = max(shape.num_key_value_heads, tensor) * shape.head_dim  # vLLM repeats heads that are too few
    num_sparse = shape.count_sparse_layers(layers)
    num_dense = len(layers) - num_sparse
    is_first, is_last = layers.start == 0, layers.stop == shape.num_hidden_layers
    num_embeddings = 1 if is_first and is_last and shape.tie_word_embeddings else is_first + is_last

    has_qkv_bias = shape.family.has_qkv_bias or shape.attention_bias
    split = len(layers) * (2 * hidden * (queries + keys) + has_qkv_bias * (queries + 2 * keys))
    split += num_dense * shape.intermediate_size * (3 * hidden + 2 * shape.mlp_bias)
    split += num_embeddings * shape.vocab_size * hidden
    whole = len(layers) * (hidden * (2 + shape.attention_bias) + 2 * shape.head_dim * shape.family.has_qk_norm)
    whole += hidden * (num_dense * shape.mlp_bias + num_sparse * shape.num_experts + is_last)
    return Parameters(split // tensor + whole, num_sparse * shape.num_experts * 3 * hidden * shape.expert_size)


def training(job: Job, shape: Architecture) -> Phase:
    if job.train.backend == "fsdp":
        return _fsdp(job, shape)
    counts = stage_layers(job, shape.num_hidden_layers)
    assert counts, "the rules on pipeline stages come first"
    # The middle stages are alike, and the earliest of them holds the most micro-batches.
    stages = {0, min(1, len(counts) - 1), len(counts) - 1}
    phases = (_megatron(job, shape, counts, stage) for stage in sorted(stages))
    return max(phases, key=lambda phase: phase.total)


def generating(job: Job, shape: Architecture) -> Phase:
    """The least memory that an engine's device needs, with a KV cache for one sequence of the full context."""
    width = job.rollout.devices_per_engine
    count = count_parameters(shape, tensor=width)
    heads = max(shape.num_key_value_heads // width, 1)
    cache = 2 * shape.num_hidden_layers * heads * shape.head_dim * job.rollout.max_context_tokens
    parts: dict[str, float] = {
        "engine weights": (count.dense + count.experts / width) * _item_size(job),
        "KV cache": cache * _item_size(job),
        "overhead": DEVICE_OVERHEAD * job.hardware.is_ascend,
    }
    return Phase.of("generate", parts)


def syncing(job: Job, shape: Architecture) -> Phase:
    """The memory during weight sync. Colocated, both roles' weights add up. Decoupled, the fuller role counts."""
    trainer, buffers = training(job, shape), update_buffers(job, shape)
    overhead = DEVICE_OVERHEAD * job.hardware.is_ascend
    if not job.is_colocated:
        state = {part: size for part, size in trainer.parts.items() if part in _STATE}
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
    row = shape.hidden_size * _item_size(job)
    queries, dense = shape.num_attention_heads * shape.head_dim, shape.intermediate_size * shape.has_dense_layers
    # A bucket that is nearly full still takes the whole of a block.
    block = row * max(4 * queries, 3 * dense, 3 * shape.num_experts * shape.expert_size)
    bucket = min(max(row * shape.vocab_size, BUCKET_BYTES + block), count_parameters(shape).total * _item_size(job))
    broadcast = BUCKET_BYTES + row * max(queries, dense, shape.expert_size)
    copies = 2 * bucket if job.is_colocated else min(bucket, broadcast)
    # An engine builds a layer beside the old one, and transposes experts into a further copy.
    return bucket + copies + 2 * block // job.rollout.devices_per_engine


def engine_budget(job: Job) -> int | None:
    memory = job.hardware.device_memory
    return memory and int(memory * job.rollout.memory_fraction)


def cached_sequences(job: Job, shape: Architecture) -> int | None:
    """How many sequences of the full context an engine's cache holds."""
    phase, budget = generating(job, shape), engine_budget(job)
    return budget and max((budget - phase.total) // phase.parts["KV cache"] + 1, 0)


def host(job: Job, shape: Architecture) -> Phase:
    """The host memory of the node with the most trainer ranks."""
    train, largest = job.train, max(job.cluster.node_sizes)
    ranks, on_device = min(train.devices, largest), training(job, shape)
    total = count_parameters(shape).total
    parts: dict[str, float] = {}
    if train.offload.optimizer:
        # torch rounds each pinned tensor up to a power of two, which adds about a third. FSDP pins the weights too.
        rounding = (8 if train.backend == "fsdp" else 4) / 3 * job.hardware.is_ascend
        parts["optimizer"] = total * (MASTER_AND_ADAM_BYTES + 4 + rounding) * ranks / train.devices  # with gradients
    if train.offload.reference and job.algorithm.kl_loss_coef:
        is_sharded = train.backend == "fsdp"
        parts["reference"] = ranks * (4 * total / train.devices if is_sharded else on_device.parts["weights"])
    if not job.hardware.is_ascend:
        engines = min(job.rollout.devices, largest) * generating(job, shape).total
        return Phase.of("host", parts | {"trainers": ranks * on_device.total, "engines": engines})
    if job.is_colocated:
        parts["idle trainers"] = ranks * on_device.state
    elif train.offload.parameters:
        parts["idle trainers"] = ranks * on_device.parts.get("weights", 0)
    return Phase.of("host", parts | {"processes": ranks * PROCESS_OVERHEAD})


def checkpoint_bytes(job: Job, num_parameters: int) -> int:
    """A checkpoint's size. Megatron saves the weights and the optimizer's master copy, and FSDP only the latter."""
    weights = _item_size(job) if job.train.backend == "megatron" else 0
    return num_parameters * (MASTER_AND_ADAM_BYTES + weights)


def _item_size(job: Job) -> int:
    return 2 if job.model.dtype == "bfloat16" else 4


def _has_resident_reference(job: Job) -> bool:
    return job.algorithm.kl_loss_coef > 0 and not job.train.offload.reference


def _megatron(job: Job, shape: Architecture, counts: list[int], stage: int) -> Phase:
    train, parallel, size = job.train, job.train.parallel, _item_size(job)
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
        "gathered": (embeddings + 2 * layer) * (_item_size(job) + 4) * (job.train.devices > 1),
        "activations": _activations(job, shape, shape.num_hidden_layers),
        "logits": _logits(job, shape),
        "overhead": DEVICE_OVERHEAD * job.hardware.is_ascend,
    }
    return Phase.of("train", parts)


def _tokens_per_device(job: Job) -> float:
    """The most tokens that a device has at once. A sample that is longer than the budget runs alone."""
    return max(job.train.max_tokens_per_device, longest_sample(job) / job.train.parallel.context)


def _activations(job: Job, shape: Architecture, num_layers: int, batches_in_flight: int = 1) -> float:
    parallel, size = job.train.parallel, _item_size(job)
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


def less_host_memory(job: Job, shape: Architecture, capacity: int) -> str:
    """Returns a hint to use less host memory. It advises removing an offload only if host and devices then fit."""
    fixes, device = ["spread the trainer over more nodes"], job.hardware.device_memory
    for key in (f"train.offload.{name}" for name, is_on in job.train.offload if is_on):
        changed = with_values(job, {key: False})
        fits_device = not device or training(changed, shape).total <= device
        if fits_device and host(changed, shape).total <= capacity:
            fixes.append(f"remove {key}")
    return ", or ".join(fixes)


class Cache(NamedTuple):
    """The size of one engine's KV cache, and what its samples need."""

    num_samples: int  # in flight at once
    needed_tokens: int  # if all of them reach the length limit
    tokens: int
    better_fraction: float | None  # None if the cache is large enough, or the device has nothing to spare


def is_estimated(job: Job) -> bool:
    return _SIZING_ARGS.isdisjoint(engine_settings(job))


def cache_of(job: Job) -> Cache | None:
    """Estimates an engine's KV cache. None if that is not possible, as with upstream's train.py."""
    shape, capacity = job.model.shape, job.hardware.device_memory
    if not (shape and capacity and job.runtime == "bundled" and job.trains and is_estimated(job)):
        return None
    if not {"num_gpu_blocks_override", "decode_context_parallel_size"}.isdisjoint(engine_settings(job)):
        return None
    phase, own = generating(job, shape), job.rollout.memory_fraction
    fixed, token_bytes = phase.total - phase.parts["KV cache"], phase.parts["KV cache"] / job.rollout.max_context_tokens
    num_samples, needed = _demand(job)
    tokens = max(int((own * capacity - fixed) / token_bytes), 0)
    enough = _STEP * ceil(100 * (fixed + needed * token_bytes) / capacity / _STEP)
    better = min(enough, _most_percent(job, shape, capacity)) / 100
    return Cache(num_samples, needed, tokens, better if needed > tokens and better > own else None)


def _demand(job: Job) -> tuple[int, int]:
    """Returns the number of samples in flight on an engine, and their tokens."""
    rollout, settings = job.rollout, {name: setting.value for name, setting in engine_settings(job).items()}
    steps_at_once = job.train.overlap + 1 if job.train.overlap > 1 else 1
    share = ceil(steps_at_once * samples_per_step(job) * rollout.devices_per_engine / rollout.devices)
    if rollout.agent:
        share = min(share, ceil(rollout.agent.processes * rollout.devices_per_engine / rollout.devices))
    num_samples = min(share, max_num_seqs(job))
    if rollout.is_multi_turn:
        return num_samples, num_samples * rollout.max_context_tokens
    shares_prompts = settings.get("enable_prefix_caching", True) and not settings.get("no_enable_prefix_caching")
    num_prompts = ceil(num_samples / rollout.samples_per_prompt) if shares_prompts else num_samples
    return num_samples, num_prompts * job.data.max_prompt_tokens + num_samples * rollout.max_response_tokens


def _most_percent(job: Job, shape: Architecture, capacity: int) -> int:
    """The highest safe memory_fraction, in percent. It leaves room for graphs, and an idle trainer or sync buffers."""
    beside_update = 1 - (DEVICE_OVERHEAD + update_buffers(job, shape)) / capacity
    limits = [_MAX_FRACTION, _MAX_FRACTION_COLOCATED if job.is_colocated else beside_update]
    limits += [MAX_FRACTION_WITH_GRAPHS] * (not job.rollout.eager)
    return round(100 * min(limits)) // _STEP * _STEP
