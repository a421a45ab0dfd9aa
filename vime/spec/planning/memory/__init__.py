"""Estimates a job's device memory, host memory and KV cache. docs/memory.md gives the method and its error."""

from vime.spec.planning.memory.cache import MAX_FRACTION, MAX_FRACTION_WITH_GRAPHS, cache_of
from vime.spec.planning.memory.engine import cached_sequences, engine_budget, generating, is_estimated
from vime.spec.planning.memory.node import host, less_host_memory
from vime.spec.planning.memory.phase import count_parameters, gib
from vime.spec.planning.memory.sync import BUCKET_BYTES, syncing, update_buffers
from vime.spec.planning.memory.trainer import LOGITS_PER_CHUNK, checkpoint_bytes, training

__all__ = [
    "BUCKET_BYTES",
    "LOGITS_PER_CHUNK",
    "MAX_FRACTION",
    "MAX_FRACTION_WITH_GRAPHS",
    "cache_of",
    "cached_sequences",
    "checkpoint_bytes",
    "count_parameters",
    "engine_budget",
    "generating",
    "gib",
    "host",
    "is_estimated",
    "less_host_memory",
    "syncing",
    "training",
    "update_buffers",
]
