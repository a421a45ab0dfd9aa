"""Dynamic sampling's filter: which groups are trained on, and how many more can be expected to pass."""

import math

import numpy as np

from vime.runtime.algorithm.functions import FILTER, load_functions
from vime.runtime.rollout.hook_args import HookArgs
from vime.runtime.sample import Sample
from vime.runtime.system.errors import JobError
from vime.runtime.system.heartbeat import waiting_for
from vime.spec.models import Job

# The estimate's safety margin, in standard deviations. More wastes samples; less often needs a second round.
MARGIN = 0.5


class GroupFilter:
    """Decides which groups are trained on, and estimates their share. Without dynamic sampling, it keeps all."""

    def __init__(self, job: Job, filtered_share: float = 0) -> None:
        """`filtered_share` is the previous step's."""
        self.job, self.function = job, load_functions(job).get(FILTER)
        self.begin_step(filtered_share if job.algorithm.dynamic_sampling else 0)

    @property
    def needs_samples(self) -> bool:
        return self.function is not None and "samples" in self.function.parameters

    def begin_step(self, filtered_share: float) -> None:
        """Resets the estimate to the previous step's share, with the weight of one step's groups."""
        self._num_judged = self.job.rollout.prompts_per_step
        self._num_kept = self._num_judged * (1 - filtered_share)

    def least_to_pass(self, num_groups: int) -> float:
        """How many of that many unfinished groups will pass, by a cautious estimate."""
        rate = self._num_kept / self._num_judged
        return max(num_groups * rate - MARGIN * math.sqrt(num_groups * rate * (1 - rate)), 0)

    async def keeps(self, origin: str, args: HookArgs, rewards: list[float], samples: list[Sample]) -> bool:
        if self.function:
            hook, offered = self.function.hook, {"args": args, "rewards": np.array(rewards), "samples": samples}
            with waiting_for(f"{hook.name}, on {origin}"):
                is_kept = await hook(origin, **self.function.arguments(offered))
            if not isinstance(is_kept, bool | np.bool_):
                raise JobError(f"{hook.name} gave {is_kept!r:.200} on {origin}; return True to keep a group, or False")
        else:
            is_kept = not self.job.algorithm.dynamic_sampling or min(rewards) < max(rewards)
        self._num_judged += 1
        self._num_kept += bool(is_kept)
        return bool(is_kept)
