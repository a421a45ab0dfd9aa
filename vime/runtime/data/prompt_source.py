"""Loads the training data, and decides which row comes next. The rest of the driver sees only its prompts."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from vime.runtime.data.dataset import Dataset, Prompt
from vime.runtime.system.errors import JobError
from vime.spec.models import Job


@dataclass
class PromptSource:
    """An endless stream of prompts, epoch after epoch. The seed and `position` are all its state."""

    job: Job
    data: Dataset
    position: int = 0  # how many prompts have been drawn

    @classmethod
    def load(cls, job: Job, tokenizer: Any) -> Self:
        return cls(job, Dataset(job.data, tokenizer, "data", job.reward))

    def num_steps(self, steps_done: int = 0, position: int = 0) -> int:
        """The job's length, as seen when `steps_done` steps have used the rows before `position`.

        Dynamic sampling makes it an estimate for a job of epochs, which ends when less than a step's size is left.
        """
        train, most = self.job.train, count_steps(self.job, len(self.data))
        if not (self.job.algorithm.dynamic_sampling and train.epochs and steps_done):
            return most
        if (rows_left := train.epochs * len(self.data) - position) < self.job.rollout.prompts_per_step:
            return steps_done
        return steps_done + max(round(rows_left * steps_done / position), 1)

    def starting_at(self, position: int) -> Self:
        return replace(self, position=position)

    def draw(self) -> Prompt:
        epoch, offset = divmod(self.position, len(self.data))
        self.position += 1
        row = _shuffled(self.job.seed, epoch, len(self.data))[offset] if self.job.data.shuffle else offset
        return self.data[int(row)]


def count_steps(job: Job, num_rows: int) -> int:
    per_step = job.rollout.prompts_per_step
    if num_rows < per_step:
        raise JobError(
            f"the data has {num_rows} usable rows, and a step takes {per_step}; "
            "add rows, or lower rollout.prompts_per_step"
        )
    return job.train.steps or (job.train.epochs or 0) * num_rows // per_step


@lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, num_rows: int) -> NDArray[np.int64]:
    # numpy promises that RandomState's stream never changes, but not that of its newer generators.
    return np.random.RandomState([seed, epoch]).permutation(num_rows)
