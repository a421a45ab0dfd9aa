"""What a run tells as it goes: the terminal, job.log, status.json, metrics.jsonl and samples."""

import json
import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from tqdm import tqdm

from vime.runtime.errors import JobError
from vime.runtime.metrics import Metrics, append_metrics
from vime.runtime.output import Output
from vime.runtime.sample import Group, samples_of
from vime.runtime.supervisor import records

PROMPTS_KEPT = 2
SAMPLES_KEPT = 4

Listener = Callable[[Metrics, list[Group]], None]

log = logging.getLogger(__name__)
step_log = logging.getLogger("vime.steps")  # on a terminal, the progress bar stands in for it


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.name != step_log.name or not sys.stderr.isatty():
            prefix = "vime: warning: " if record.levelno >= logging.WARNING else "vime: "
            with suppress(OSError):  # a terminal or a pipe that has gone must not end the job
                tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def start_logging(output: Output) -> None:
    """Debug records, such as a hook's traceback, go to job.log only."""
    file = logging.FileHandler(output.logs / "job.log", encoding="utf-8", errors="backslashreplace")
    file.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("vime")
    logger.handlers = [file, _AboveTheBar(logging.INFO)]
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    logging.raiseExceptions = False  # a full disk is reported by the write that matters


class Journal:
    def __init__(
        self, output: Output, attempt: str, steps_done: int, num_steps: int, listeners: Sequence[Listener] = ()
    ) -> None:
        self.output, self.attempt, self.num_steps, self.listeners = output, attempt, num_steps, listeners
        self.require_ownership()
        records.update_status(output.root, state="running", step=steps_done, steps=num_steps)
        bar_format = "step {n}/{total} {bar} {remaining} left{postfix}"
        self.bar = tqdm(initial=steps_done, total=num_steps, bar_format=bar_format, disable=None, dynamic_ncols=True)

    def require_ownership(self) -> None:
        if not records.owns(self.output.root, self.attempt):
            raise JobError(f"a later start has taken over {self.output.root}, so this one writes no more")

    def record(self, metrics: Metrics, groups: list[Group]) -> None:
        self.require_ownership()
        step = metrics["step"]
        if groups:
            self._keep_samples(step, groups)
        append_metrics(self.output.metrics, metrics)
        records.update_status(self.output.root, step=step)
        if step:
            step_log.info(
                "step {step}/{num_steps}  reward {reward:z.3f}  loss {loss:z.4f}  grad_norm {grad_norm:.3g}  "
                "logprob_gap {logprob_gap:.1e}  {step_seconds:.1f} s".format(num_steps=self.num_steps, **metrics)
            )
            self.bar.set_postfix_str(f"reward {metrics['reward']:z.2f}", refresh=False)
            self.bar.update(step - self.bar.n)
        if scores := [f"{name} {value:z.3f}" for name, value in metrics.items() if name.startswith("eval/")]:
            log.info(f"step {step}  {'  '.join(scores)}")
        for listener in self.listeners:
            listener(metrics, groups)

    def _keep_samples(self, step: int, groups: list[Group]) -> None:
        lines = [
            {"prompt": s.prompt, "response": s.response, "label": s.label, "reward": s.reward, "status": s.status.value}
            for group in groups[:PROMPTS_KEPT]
            for s in samples_of(group)[:SAMPLES_KEPT]
        ]
        self.output.samples.mkdir(exist_ok=True)
        text = "".join(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines)
        records.write_whole(self.output.samples / f"step-{step}.jsonl", text)

    def close(self) -> None:
        self.bar.close()
