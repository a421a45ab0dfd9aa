"""Follows the metric that `checkpoint.best` names, and says when a step has beaten all earlier ones."""

import logging
import math

from vime.runtime.driver.step import Step
from vime.runtime.output.checkpoints.manifest import Manifest
from vime.runtime.output.checkpoints.settings import basis_of
from vime.runtime.output.checkpoints.store import best_checkpoint
from vime.runtime.output.metrics import is_number
from vime.runtime.output.paths import Output
from vime.spec.models import Job

log = logging.getLogger(__name__)


class BestWatch:
    def __init__(self, job: Job, metric: str, start: Manifest, output: Output) -> None:
        self.metric, self.basis, self.since = metric, basis_of(job, metric), start.best_since
        self._highest, self._has_warned = -math.inf, False
        if start.best_basis not in ("", self.basis):
            self.since = start.step
            log.warning(f"{metric} is now measured on other data or settings, so checkpoint.best starts anew")
        elif best := best_checkpoint(output, metric):
            self._highest = best.value

    def is_new_high(self, step: Step) -> bool:
        if step.number <= self.since:
            return False
        if not is_number(value := step.metrics.get(self.metric, math.nan)):
            self._warn_if_never_reported(step)
            return False
        is_higher, self._highest = value > self._highest, max(value, self._highest)
        return bool(is_higher)

    def _warn_if_never_reported(self, step: Step) -> None:
        """Warns once if the metric names a part that the reward never reports. Lint cannot know those names."""
        owner, is_part, _ = self.metric.partition("reward/")
        was_measured = is_part and (owner.removesuffix("/") or "reward") in step.metrics
        if was_measured and self._highest == -math.inf and not self._has_warned:
            self._has_warned = True
            parts = ", ".join(name for name in step.metrics if name.startswith(f"{owner}reward/")) or "no part"
            log.warning(f"checkpoint.best is {self.metric}, but the reward has reported {parts}; correct the name")
