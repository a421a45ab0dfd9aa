"""The buffer that vLLM-Ascend's fused expert dispatch needs, by the formulas in CANN's operator reference."""

from math import ceil

from vime.spec.backends.engine_args import max_num_seqs
from vime.spec.models import Job

BUFFER_VARIABLE = "HCCL_BUFFSIZE"
_DEFAULT_MEGABYTES = 200
_MAX_TOKENS_PER_DEVICE = 512


def buffer_megabytes(job: Job) -> int:
    given = job.env.get(BUFFER_VARIABLE, "").strip()
    return int(given) if given.isdecimal() and len(given) < 10 else _DEFAULT_MEGABYTES


def needed_megabytes(job: Job, num_sequences: int | None = None) -> int:
    """The buffer for a decoding step with `max_num_seqs` sequences. 0 if the engine does not use fused dispatch."""
    shape, rollout, width = job.model.shape, job.rollout, job.rollout.devices_per_engine
    if not (job.is_bundled_on_ascend and shape and shape.num_experts and rollout.expert_parallel and width > 1):
        return 0
    tokens = min(ceil((num_sequences or max_num_seqs(job)) / rollout.tensor_parallel), _MAX_TOKENS_PER_DEVICE)
    local, chosen, row = shape.num_experts // width, shape.num_experts_per_tok or 1, 2 * shape.hidden_size
    if job.cluster.hardware == "a3":
        size = 2 * tokens * (shape.num_experts * _aligned(row + 64) + chosen * _aligned(row))
    elif width >= 16 and local <= 24:
        size = 2 * (tokens * width * min(local, chosen) * row + (2 << 20))
    else:
        return 0
    return ceil(size / 2**20)


def _aligned(size: int) -> int:
    return ceil(size / 512) * 512
