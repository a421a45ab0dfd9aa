"""Estimates the memory of an engine's device."""

from vime.spec.backends.engine_args import engine_settings
from vime.spec.families.tensors import cache_bytes
from vime.spec.models import Job
from vime.spec.models.architecture import Architecture
from vime.spec.planning.memory.phase import DEVICE_OVERHEAD, Phase, count_parameters, item_size

# With these, an engine's memory is not what is counted here.
_SIZING_ARGS = {"quantization", "cpu_offload_gb", "kv_cache_dtype", "kv_cache_memory_bytes"}


def generating(job: Job, shape: Architecture) -> Phase:
    """The least memory that an engine's device needs, with a KV cache for one sequence of the full context."""
    width, tensor = job.rollout.devices_per_engine, job.rollout.tensor_parallel
    count = count_parameters(shape, tensor=tensor)
    parts: dict[str, float] = {
        "engine weights": (count.dense + count.experts / width) * item_size(job),
        "KV cache": cache_bytes(shape, job.rollout.max_context_tokens, tensor, item_size(job)),
        "overhead": DEVICE_OVERHEAD * job.hardware.is_ascend,
    }
    return Phase.of("generate", parts)


def engine_budget(job: Job) -> int | None:
    memory = job.hardware.device_memory
    return memory and int(memory * job.rollout.memory_fraction)


def cached_sequences(job: Job, shape: Architecture) -> int | None:
    """How many sequences of the full context an engine's cache holds, on each data-parallel rank."""
    phase, budget = generating(job, shape), engine_budget(job)
    return budget and max((budget - phase.total) // phase.parts["KV cache"] + 1, 0)


def is_estimated(job: Job) -> bool:
    return _SIZING_ARGS.isdisjoint(engine_settings(job))
