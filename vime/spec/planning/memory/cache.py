"""Compares an engine's KV cache with what its samples need."""

from math import ceil
from typing import NamedTuple

from vime.spec.backends.engine_args import engine_settings, max_num_seqs
from vime.spec.models import Job
from vime.spec.models.architecture import Architecture
from vime.spec.planning.layout import samples_per_step
from vime.spec.planning.memory.engine import generating, is_estimated
from vime.spec.planning.memory.phase import DEVICE_OVERHEAD
from vime.spec.planning.memory.sync import update_buffers

MAX_FRACTION_WITH_GRAPHS = 0.8
_MAX_FRACTION_COLOCATED = 0.8  # an idle trainer keeps its context and its communication buffers
MAX_FRACTION = 0.9
_STEP = 5  # percent; the estimate is no finer


class Cache(NamedTuple):
    """The size of the KV cache of one engine, or one of its data-parallel ranks, and what its samples need."""

    num_samples: int  # in flight at once
    needed_tokens: int  # if all of them reach the length limit
    tokens: int
    better_fraction: float | None  # None if the cache is large enough, or the device has nothing to spare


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
    share = ceil(steps_at_once * samples_per_step(job) * rollout.tensor_parallel / rollout.devices)
    if rollout.agent:
        share = min(share, ceil(rollout.agent.processes * rollout.tensor_parallel / rollout.devices))
    num_samples = min(share, max_num_seqs(job))
    if rollout.is_multi_turn:
        return num_samples, num_samples * rollout.max_context_tokens
    shares_prompts = settings.get("enable_prefix_caching", True) and not settings.get("no_enable_prefix_caching")
    num_prompts = ceil(num_samples / rollout.samples_per_prompt) if shares_prompts else num_samples
    return num_samples, num_prompts * job.data.max_prompt_tokens + num_samples * rollout.max_response_tokens


def _most_percent(job: Job, shape: Architecture, capacity: int) -> int:
    """The highest safe memory_fraction, in percent. It leaves room for graphs, and an idle trainer or sync buffers."""
    beside_update = 1 - (DEVICE_OVERHEAD + update_buffers(job, shape)) / capacity
    limits = [MAX_FRACTION, _MAX_FRACTION_COLOCATED if job.is_colocated else beside_update]
    limits += [MAX_FRACTION_WITH_GRAPHS] * (not job.rollout.eager)
    return round(100 * min(limits)) // _STEP * _STEP
