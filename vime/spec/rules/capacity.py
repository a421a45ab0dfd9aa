"""Rules on memory. Only what follows from the parameter count can be an error."""

from collections.abc import Iterator

from vime.spec.models import Job
from vime.spec.models.architecture import Architecture
from vime.spec.models.defaults import with_values
from vime.spec.planning import memory
from vime.spec.planning.layout import divisors
from vime.spec.planning.memory import MAX_FRACTION, MAX_FRACTION_WITH_GRAPHS, gib, less_host_memory
from vime.spec.rules.base import Problems, error, rule, warning
from vime.spec.rules.batches import beyond_positions
from vime.spec.rules.engines import engine_batch, engine_data_parallel, engine_heads, engine_placement
from vime.spec.rules.trainer import expert_devices, pipeline_stages, sequence_parallel, trainer_heads

_SUGGEST = "`vime plan --suggest` looks for a layout that fits; if it finds none, add nodes"


@rule(
    "error",
    "warning",
    after=[expert_devices, trainer_heads, pipeline_stages, sequence_parallel, beyond_positions],
    is_about_training=True,
)
def trainer_memory(job: Job) -> Problems:
    """The trainer does not fit on its devices.

    It is an error when weights, gradients and optimizer state alone are too large. It is a warning when the estimated
    activations make it too large; the job would then fail at the first long batch.

    Fails: model.path=Qwen/Qwen3-32B
    Passes: model.path=Qwen/Qwen3-32B; train.offload.optimizer=true; rollout.memory_fraction=0.85
    """
    shape, capacity = job.model.shape, job.hardware.device_memory
    if not shape or not capacity or (phase := memory.training(job, shape)).total <= capacity:
        return
    savings: dict[str, dict[str, object]] = {
        "train.offload.optimizer: true": {"train.offload.optimizer": True},
        "train.recompute: full": {"train.recompute": "full"},
    }
    totals = {text: memory.training(with_values(job, change), shape).total for text, change in savings.items()}
    hints = [f"{text} brings it to {gib(total)}" for text, total in totals.items() if total <= capacity]
    hint = "; ".join([*hints, _SUGGEST])
    if phase.state > capacity:
        message = f"the trainer's state alone takes {gib(phase.state)} of a device's {gib(capacity)}"
        message += f", and the trainer {gib(phase.total)} in all ({phase})"
        yield error(["train.parallel", "train.devices", "train"], message, hint)
    else:
        message = f"the trainer needs about {gib(phase.total)} of a device's {gib(capacity)} ({phase})"
        keys = ["train.recompute"] * (job.train.recompute != "full")
        yield warning([*keys, "train.max_tokens_per_device", "train.parallel", "train"], message, hint)


@rule("error", "warning", after=[engine_placement, engine_heads, beyond_positions])
def engine_memory(job: Job) -> Problems:
    """An engine has no room for its weights and the KV cache of one full context.

    vLLM keeps within `memory_fraction` of each device, and exits if one sequence would not fit.

    Fails: model.path=Qwen/Qwen3-32B; train.offload.optimizer=true; rollout.devices_per_engine=1
    Passes: model.path=Qwen/Qwen3-32B; train.offload.optimizer=true;
        rollout={devices_per_engine: 2, memory_fraction: 0.9}
    """
    shape, capacity, budget = job.model.shape, job.hardware.device_memory, memory.engine_budget(job)
    if not shape or not capacity or budget is None or not memory.is_estimated(job):
        return
    phase = memory.generating(job, shape)
    if phase.total <= budget:
        return
    message = (
        f"an engine needs {gib(phase.total)} on each device ({phase}), "
        f"and memory_fraction {job.rollout.memory_fraction} gives it {gib(budget)}"
    )
    report = error if phase.total - phase.parts["overhead"] > budget else warning
    yield report(
        ["rollout.devices_per_engine", "rollout.memory_fraction"], message, _room_for_engine(job, shape, capacity)
    )


def _room_for_engine(job: Job, shape: Architecture, capacity: int) -> str:
    """Returns a hint with only those changes that make the engine fit."""
    most = round(100 * (MAX_FRACTION if job.rollout.eager else MAX_FRACTION_WITH_GRAPHS))
    own, fixes = job.rollout, []
    for changed in (job, *_with_wider_engines(job)):
        width, percent = changed.rollout.devices_per_engine, _percent_needed(changed, shape, capacity)
        changes = [f"rollout.devices_per_engine to {width}"] * (width != own.devices_per_engine)
        changes += [f"rollout.memory_fraction to {percent / 100}"] * (percent > 100 * own.memory_fraction)
        if percent <= max(most, 100 * own.memory_fraction):
            fixes.append(f"raise {' and '.join(changes)}")
        if percent <= 100 * own.memory_fraction:
            break
    if fixes:
        return ", or ".join(fixes)
    best = min(_with_widest_engines(job, shape), key=lambda changed: _percent_needed(changed, shape, capacity))
    if _percent_needed(best, shape, capacity) <= 95:
        return _SUGGEST
    phase = memory.generating(best, shape)
    if phase.total - phase.parts["KV cache"] < most * capacity // 100:
        return "even the widest engine has no room for this context; shorten it"
    if job.runtime == "upstream":
        return "upstream's engines stay within one node, and even the widest is too small; use larger nodes"
    return "even an engine on all of the cluster's devices is too small; add nodes"


def _with_widest_engines(job: Job, shape: Architecture) -> Iterator[Job]:
    """Yields the job with engines as wide as its cluster allows, whatever the trainer needs."""
    sizes, is_bundled = job.cluster.node_sizes, job.runtime == "bundled"
    devices = sum(sizes) if is_bundled else max(sizes)
    for tensor in divisors(shape.num_attention_heads, devices):
        ranks = devices // tensor if is_bundled and shape.count_sparse_layers() else 1
        yield with_values(job, {"rollout.devices_per_engine": tensor * ranks, "rollout.data_parallel": ranks})


def _percent_needed(job: Job, shape: Architecture, capacity: int) -> int:
    return 100 * memory.generating(job, shape).total // capacity + 1


def _with_wider_engines(job: Job) -> Iterator[Job]:
    """Yields the job with each wider engine that can be placed and can load the model, narrowest first."""
    # Across nodes, experts are better shared by data-parallel ranks, which `--suggest` lays out.
    has_experts = job.model.shape and job.model.shape.count_sparse_layers()
    widest = max(job.cluster.node_sizes) * job.rollout.data_parallel if has_experts else job.rollout.devices
    for width in divisors(job.rollout.devices, min(widest, 256)):
        changed = with_values(job, {"rollout.devices_per_engine": width})
        if width > job.rollout.devices_per_engine and not any(
            list(each.check(changed)) for each in (engine_data_parallel, engine_placement, engine_heads)
        ):
            yield changed


@rule("error", "warning", after=[trainer_memory, engine_memory], is_about_training=True)
def sync_memory(job: Job) -> Problems:
    """A device runs out of memory during weight sync.

    Colocated, the trainer and the engine both hold their weights during the sync. Decoupled, an engine needs the
    sync's buffers outside its `memory_fraction`, and each trainer rank needs them in addition to its state.

    Fails: model.path=Qwen/Qwen3-30B-A3B; placement=colocated; train.offload.optimizer=true;
        train.parallel.expert=8; rollout={devices_per_engine: 1, memory_fraction: 1}
    Passes: model.path=Qwen/Qwen3-30B-A3B; placement=colocated; train.offload.optimizer=true;
        train.parallel.expert=8; rollout={devices_per_engine: 2, memory_fraction: 0.65}
    """
    shape, capacity = job.model.shape, job.hardware.device_memory
    if not (shape and capacity) or not memory.is_estimated(job):
        return
    if (phase := memory.syncing(job, shape)).total > capacity:
        message = f"sending weights needs {gib(phase.total)} of a device's {gib(capacity)} ({phase})"
        report = error if phase.state > capacity else warning
        key = "rollout.memory_fraction" if "engine" in phase.parts else "placement"
        yield report([key], message, _room_for_sync(job, shape, capacity))


def _room_for_sync(job: Job, shape: Architecture, capacity: int) -> str:
    if job.is_colocated:
        fitting = (each for each in _with_wider_engines(job) if memory.syncing(each, shape).total <= capacity)
        wider = next(fitting, None)
        return f"raise rollout.devices_per_engine to {wider.rollout.devices_per_engine}" if wider else _SUGGEST
    percent = 100 * (capacity - memory.update_buffers(job, shape)) // capacity
    if percent < _percent_needed(job, shape, capacity):
        return _SUGGEST
    is_enough = memory.syncing(with_values(job, {"rollout.memory_fraction": percent / 100}), shape).total <= capacity
    return f"lower rollout.memory_fraction to {percent / 100}" if is_enough else _SUGGEST


@rule("warning", after=[trainer_memory, engine_memory], is_about_training=True)
def host_memory(job: Job) -> Problems:
    """The job needs more host memory than `cluster.host_memory`.

    Ray kills a trainer when its node runs out of memory. Host memory holds an offloaded optimizer, and a colocated
    trainer while the engines generate.

    Fails: model.path=Qwen/Qwen3-8B; train.offload.optimizer=true; cluster.host_memory=128GiB
    Passes: model.path=Qwen/Qwen3-8B; train.offload.optimizer=true; cluster.host_memory=256GiB
    """
    shape, capacity = job.model.shape, job.cluster.host_memory
    if shape and capacity and (phase := memory.host(job, shape)).total > capacity:
        message = f"a trainer's node needs about {gib(phase.total)} of its {gib(capacity)} ({phase})"
        yield warning("cluster.host_memory", message, less_host_memory(job, shape, capacity))


@rule("warning", after=[engine_memory, engine_batch, sync_memory], is_about_training=True)
def small_cache(job: Job) -> Problems:
    """An engine's KV cache cannot hold a step's samples, although its devices have free memory.

    vLLM then preempts samples and computes them again later. The estimate assumes that every response reaches the
    length limit, so ignore this rule if most of yours are much shorter.

    Fails: rollout.max_response_tokens=4096
    Passes: rollout={max_response_tokens: 4096, memory_fraction: 0.7}
    """
    cache = memory.cache_of(job)
    # If not even one context fits, `engine-memory` reports it.
    if cache and cache.better_fraction and cache.tokens >= job.rollout.max_context_tokens:
        message = (
            f"an engine's cache holds {cache.tokens:,} tokens, and its {cache.num_samples} samples "
            f"can need {cache.needed_tokens:,}, while memory is left unused"
        )
        keys = ["rollout.memory_fraction", "rollout.max_response_tokens", "rollout"]
        yield warning(keys, message, f"raise rollout.memory_fraction to {cache.better_fraction}")


@rule("warning")
def graph_memory(job: Job) -> Problems:
    """`rollout.memory_fraction` leaves no room for an engine's graphs.

    Captured graphs use memory outside `memory_fraction`, and above 0.8 an NPU runs out of memory at startup.

    Fails: rollout={eager: false, memory_fraction: 0.92}
    Passes: rollout={eager: false, memory_fraction: 0.8}
    """
    fraction = job.rollout.memory_fraction
    if job.hardware.is_ascend and not job.rollout.eager and fraction > MAX_FRACTION_WITH_GRAPHS:
        message = f"memory_fraction {fraction} leaves too little for graphs"
        yield warning("rollout.memory_fraction", message, f"use at most {MAX_FRACTION_WITH_GRAPHS}, or eager: true")
