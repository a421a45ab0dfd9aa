"""Which experts each of an engine's workers is sent. Weight sync and its memory estimate both use it."""

from typing import NamedTuple

from vime.spec.backends.engine_args import engine_settings
from vime.spec.models import Job

# With these, vLLM places the experts in another way, so every worker is sent all of them.
_PLACING_ARGS = {
    *("expert_placement_strategy", "enable_eplb"),
    *("additional_config.eplb_config", "additional_config.mix_placement"),
}


class Share(NamedTuple):
    """The experts of some neighbouring workers of an engine. By default, all experts."""

    first_worker: int = 0
    num_workers: int = 1
    engine_width: int = 1

    def experts(self, num_experts: int) -> range:
        """The experts of this share. vLLM gives each worker a range, and the first ones one more if some are left.

        A shorter share is extended to the first one's length, so that all senders fill their buckets in step.
        """
        each, rest = divmod(num_experts, self.engine_width)
        start, length = (count * each + min(count, rest) for count in (self.first_worker, self.num_workers))
        start = min(start, num_experts - length)
        return range(start, start + length)


def worker_shares(job: Job) -> list[Share]:
    """Each worker's share. Every different one needs a trainer rank to send it."""
    width = job.rollout.devices_per_engine
    settings = engine_settings(job)
    is_placed_otherwise = any(name.startswith(argument) for name in settings for argument in _PLACING_ARGS)
    if not job.rollout.expert_parallel or is_placed_otherwise or width == 1:
        return [Share()] * width
    size = next(size for size in range(1, width + 1) if width % size == 0 and width // size <= job.train.devices)
    return [Share(worker - worker % size, size, width) for worker in range(width)]
