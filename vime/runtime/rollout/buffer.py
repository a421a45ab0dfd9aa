"""Holds scored groups, as arrays, until a step takes them."""

import asyncio
from collections.abc import Iterable

from vime.runtime.batching.sequence import ScoredGroup, is_filtered
from vime.spec.models import Job


class Buffer:
    """Gives groups out in the order in which their prompts were drawn, and not in the order in which they finish.

    So no step favours short responses, and `position` alone says which rows have been used. A step takes groups until
    `step_size` of them are kept for training, and the filtered ones among them come along for its metrics.
    """

    def __init__(self, job: Job, position: int, groups: Iterable[ScoredGroup] = ()) -> None:
        sampling, self.step_size = job.algorithm.dynamic_sampling, job.rollout.prompts_per_step
        self.step_limit = self.step_size * (sampling.max_rounds if sampling else 1)  # filtered groups included
        self.position = position  # in the PromptSource, of the next group to take
        self.next_step: list[ScoredGroup] = []  # as far as it has no gap
        self.num_kept = self.num_kept_in_next_step = 0
        self._later: dict[int, ScoredGroup] = {}
        self._is_complete = asyncio.Event()
        for each in enumerate(groups, position):
            self.put(*each)

    def __len__(self) -> int:
        return len(self.next_step) + len(self._later)

    @property
    def is_next_step_full(self) -> bool:
        return self.num_kept_in_next_step == self.step_size

    def put(self, position: int, group: ScoredGroup) -> None:
        self._later[position] = group
        self.num_kept += not is_filtered(group)
        self._extend_next_step()

    async def wait_for_next_step(self) -> None:
        """Returns when the next step is full, or has reached its limit of prompts."""
        await self._is_complete.wait()

    def take(self) -> list[ScoredGroup]:
        groups, self.next_step = self.next_step, []
        self.position += len(groups)
        self.num_kept, self.num_kept_in_next_step = self.num_kept - self.num_kept_in_next_step, 0
        self._is_complete.clear()
        self._extend_next_step()
        return groups

    def drop_later_groups(self) -> None:
        self._later.clear()
        self.num_kept = self.num_kept_in_next_step

    def _extend_next_step(self) -> None:
        while not self.is_next_step_full and len(self.next_step) < self.step_limit:
            if (group := self._later.pop(self.position + len(self.next_step), None)) is None:
                return
            self.next_step.append(group)
            self.num_kept_in_next_step += not is_filtered(group)
        self._is_complete.set()
