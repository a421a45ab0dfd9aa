"""Loads the training data, and decides which row comes next. The rest of the driver sees only its prompts."""

import zlib
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from vime.runtime.data.dataset import Dataset, Prompt
from vime.runtime.data.mixture import source_at
from vime.runtime.system.errors import JobError
from vime.spec.models import Job


@dataclass
class PromptSource:
    """An endless stream of prompts, epoch after epoch. The seed and `position` are all its state."""

    job: Job
    datasets: list[Dataset]
    position: int = 0  # how many prompts have been drawn
    _orders: dict[int, tuple[int, NDArray[np.int64]]] = field(default_factory=dict)  # each source's, with its epoch

    @classmethod
    def load(cls, job: Job, tokenizer: Any) -> Self:
        """Loads the sources, sorted by name so that their order in the spec changes nothing."""
        return cls(job, [Dataset(job, *source, tokenizer) for source in sorted(job.sources.items())])

    @property
    def num_rows(self) -> int:
        return sum(map(len, self.datasets))

    def num_steps(self, steps_done: int = 0, position: int = 0) -> int:
        """The job's length, as seen when `steps_done` steps have used the rows before `position`.

        Dynamic sampling makes it an estimate for a job of epochs, which ends when less than a step's size is left.
        """
        train, most = self.job.train, count_steps(self.job, self.num_rows)
        if not (self.job.algorithm.dynamic_sampling and train.epochs and steps_done):
            return most
        if (rows_left := train.epochs * self.num_rows - position) < self.job.rollout.prompts_per_step:
            return steps_done
        return steps_done + max(round(rows_left * steps_done / position), 1)

    def starting_at(self, position: int) -> Self:
        return replace(self, position=position)

    def draw(self) -> Prompt:
        """Returns the next prompt. Each source goes through its own rows, and is reshuffled after each pass."""
        weights = [getattr(data.rows, "weight", None) or len(data) for data in self.datasets]
        index, num_drawn = source_at(self.position, weights)
        self.position += 1
        epoch, offset = divmod(num_drawn, len(data := self.datasets[index]))
        if not self.job.data.shuffle:
            return data[offset]
        if self._orders.get(index, (None,))[0] != epoch:
            # Sources of one size would otherwise have one order.
            seed = [self.job.seed, epoch, *([zlib.crc32(data.name.encode())] if self.job.data.sources else [])]
            # numpy promises that RandomState's stream never changes, but not that of its newer generators.
            self._orders[index] = epoch, np.random.RandomState(seed).permutation(len(data))
        return data[int(self._orders[index][1][offset])]


def count_steps(job: Job, num_rows: int) -> int:
    per_step = job.rollout.prompts_per_step
    if job.trains and num_rows < per_step:
        raise JobError(
            f"the data has {num_rows} usable rows, and a step takes {per_step}; "
            "add rows, or lower rollout.prompts_per_step"
        )
    return job.train.steps or (job.train.epochs or 0) * num_rows // per_step
