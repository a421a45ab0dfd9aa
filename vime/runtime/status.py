"""How a run stands, read from its output alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from vime.runtime.checkpoints.store import saved_checkpoints
from vime.runtime.errors import JobError
from vime.runtime.metrics import Metrics, read_metrics
from vime.runtime.output import Output
from vime.runtime.supervisor.records import STATUS, is_locked, read_json


@dataclass(frozen=True)
class Status:
    state: str
    reason: str | None
    step: int
    num_steps: int | None
    metrics: list[Metrics]
    checkpoint: Path | None  # the newest

    @classmethod
    def read(cls, root: Path) -> Self:
        output = Output(root)
        # The lock first: a supervisor writes its verdict before it lets go.
        is_alive = root.is_dir() and is_locked(root)
        fields = read_json(root / STATUS)
        if "state" not in fields:
            raise JobError(f"{root} has no readable {STATUS}; give a job's output, which is <output_root>/<name>")
        state, reason = fields["state"], fields.get("reason")
        if state in ("starting", "running") and not is_alive:
            head = f"the head, {fields['head']}," if "head" in fields else "the head"
            reason = f"it died without a word while {state}: {head} went down, or its supervisor was killed"
            state = "failed"
        elif is_alive and state != "running":
            state, reason = ("starting", None)  # the file is still the last start's, while its checkpoint is verified
        checkpoint = next(iter(saved_checkpoints(output)), None)
        return cls(state, reason, fields.get("step", 0), fields.get("steps"), read_metrics(output.metrics), checkpoint)
