"""Where a run's results live."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from vime.runtime.system.environment import JOB_FILE
from vime.runtime.system.records import CHECKPOINTS, LAUNCH
from vime.spec.models import Job


@dataclass(frozen=True)
class Output:
    root: Path

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls(Path(job.output).absolute())

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.root / CHECKPOINTS

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    @property
    def model(self) -> Path:
        return self.root / "model"

    @property
    def samples(self) -> Path:
        return self.root / "samples"

    @property
    def rollouts(self) -> Path:
        return self.root / "rollouts"

    def rollouts_of(self, step: int, eval_set: str | None = None) -> Path:
        return self.rollouts / f"{f'eval-{eval_set}-' if eval_set else ''}step-{step}.parquet"

    def saved_rollouts(self) -> dict[tuple[str | None, int], Path]:
        """The files in rollouts/ by their evaluation set, which is None for training, and their step."""
        names = (re.fullmatch(r"(?:eval-(.+)-)?step-(\d+)\.parquet", path.name) for path in self.rollouts.glob("*"))
        return {(name[1], int(name[2])): self.rollouts / name[0] for name in names if name}

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def launch(self) -> Path:
        return self.root / LAUNCH

    @property
    def job_file(self) -> Path:
        """A copy of the job.json that last ran here."""
        return self.root / JOB_FILE
