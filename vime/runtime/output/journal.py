"""Records each step: on the terminal, and in job.log, status.json, metrics.jsonl and samples."""

import json
import logging
from collections.abc import Callable, Sequence

from vime.runtime.output.console import progress_bar, step_log
from vime.runtime.output.metrics import Metrics, append_metrics, evaluated_sets
from vime.runtime.output.paths import Output
from vime.runtime.sample import Group, samples_of
from vime.runtime.system import records, storage

PROMPTS_KEPT = 2
SAMPLES_KEPT = 4

Listener = Callable[[Metrics, list[Group]], None]

log = logging.getLogger(__name__)


class Journal:
    def __init__(
        self, output: Output, attempt: str, steps_done: int, num_steps: int, listeners: Sequence[Listener] = ()
    ) -> None:
        self.output, self.attempt, self.listeners = output, attempt, listeners
        self.require_ownership()
        records.update_status(output.root, state="running", step=steps_done, steps=num_steps)
        self.bar = progress_bar(steps_done, num_steps)

    def require_ownership(self) -> None:
        records.require_ownership(self.output.root, self.attempt)

    def record(self, metrics: Metrics, groups: list[Group], num_steps: int) -> None:
        self.require_ownership()
        step = metrics["step"]
        if groups:
            self._keep_samples(step, groups)
        append_metrics(self.output.metrics, metrics)
        records.update_status(self.output.root, step=step, steps=num_steps)
        if step:
            step_log.info(
                "step {step}/{num_steps}  reward {reward:z.3f}  loss {loss:z.4f}  grad_norm {grad_norm:.3g}  "
                "logprob_gap {logprob_gap:.1e}  {step_seconds:.1f} s".format(num_steps=num_steps, **metrics)
            )
            self.bar.set_postfix_str(f"reward {metrics['reward']:z.2f}", refresh=False)
            self.bar.total = num_steps
            self.bar.update(step - self.bar.n)
        if scores := [_score(metrics, f"eval/{name}") for name in evaluated_sets(metrics)]:
            log.info(f"step {step}  {'  '.join(scores)}")
        for listener in self.listeners:
            listener(metrics, groups)

    def _keep_samples(self, step: int, groups: list[Group]) -> None:
        lines = [
            {"prompt": s.prompt, "response": s.response, "label": s.label, "reward": s.reward, "status": s.status.value}
            for group in groups[:PROMPTS_KEPT]
            for s in samples_of(group)[:SAMPLES_KEPT]
        ]
        storage.retry_storage(self.output.samples, lambda: self.output.samples.mkdir(exist_ok=True))
        text = "".join(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines)
        storage.write_whole(self.output.samples / f"step-{step}.jsonl", text)

    def close(self) -> None:
        self.bar.close()


def _score(metrics: Metrics, name: str) -> str:
    rows = metrics.get(f"{name}/rows")  # a line of an earlier release has none
    return f"{name} {metrics[name]:z.3f}" + (f" ({rows:,} rows)" if rows else "")
