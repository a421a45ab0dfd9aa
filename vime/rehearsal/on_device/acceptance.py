"""The acceptance test of a node. Each check has its own processes, so one failure does not hide another."""

import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from vime.rehearsal.exercised import features
from vime.rehearsal.launch import Launch, Say
from vime.rehearsal.miniature import Table, TextByTopic
from vime.rehearsal.on_device import fast_paths, trials
from vime.rehearsal.on_device.derive import derive, derive_with_inputs
from vime.rehearsal.on_device.fast_paths import FAST_PATHS, FUSED_KERNELS, OVERLAP, FastPath, Line, with_switches
from vime.rehearsal.on_device.kernels import try_kernels
from vime.rehearsal.on_device.outcomes import Outcome, Timing
from vime.rehearsal.on_device.report import Report
from vime.rehearsal.proof import NO_LOG_PROBS
from vime.rehearsal.rehearse import run_miniature
from vime.rehearsal.tiny_model import real_shape
from vime.runtime.output.metrics import Metrics
from vime.runtime.system.errors import JobError
from vime.spec.models import Job
from vime.spec.planning.layout import nodes_of

_ABOUT_THE_MINIATURE = ("launch", "trainer", "engines", "learning rate", "answers")


@dataclass
class Acceptance:
    report: Report
    folder: Path
    calls_urls: bool
    say: Say
    replies: Path | None = None
    _plain_steps: list[Metrics] = field(default_factory=list)
    _keeps_log_probs: bool = False  # overlap needs a generate function that keeps them

    @property
    def job(self) -> Job:
        return self.report.job

    def perform(self, parts: Collection[str]) -> None:
        """Fills in the report. Raises a JobError if the job, as it is written, should not run on this node."""
        small = self._describe_miniature()
        self._keeps_log_probs = self.job.rollout.generate in (None, "multi_agent")
        for path in FAST_PATHS:
            if path.name in parts:
                self._check_fast_path(path, small)
        if "inputs" in parts:
            self._check_inputs()
        if "update" in parts:
            self._check_update()
        self.report.advice = self._advice()
        if reasons := self.report.reasons_not_to_run():
            raise JobError("; ".join(reasons))

    def _describe_miniature(self) -> Launch:
        (folder := self.folder / "miniature").mkdir()
        mini = derive(self.job, folder)
        small = Launch.compile(mini.spec({}), folder / "start")
        [node] = nodes_of(small.job)
        network = "loopback" if (node.address or "").startswith("127.") else "its own address"
        self.report.ran = features(small.job) | {
            "node": f"{node.name}, on {network}, with the devices {', '.join(map(str, node.devices))}",
            "model": f"{mini.table.shrunk['model'].rpartition(' -> ')[2]}, in {small.job.model.dtype}",
            "fast paths": f"the job has {', '.join(path.name for path in self._paths_on(self.job)) or 'none'}",
            "env": ", ".join(small.job.env) or "nothing set",
        }
        self.report.unknown |= mini.table.unknown | {"scale": "whether the real model fits, and how fast its step is"}
        return small

    def _paths_on(self, job: Job) -> list[FastPath]:
        """Lists the fast paths that the job uses. On a CPU, train.fused_kernels has no effect."""
        return [
            path for path in FAST_PATHS if path.is_on(job) and (path is not FUSED_KERNELS or job.hardware.is_ascend)
        ]

    def _check_fast_path(self, path: FastPath, small: Launch) -> None:
        why_not = fast_paths.lint_objection(self.job, path.on(self.job))
        if path is FUSED_KERNELS and not why_not:
            why_not = self._check_kernels(small)
        if not (why_not or self._has_baseline()):
            why_not = "the launch without any fast path failed"
        if why_not:
            self._record(path.name, Outcome((path.name,), why_not_tried=why_not))
            return
        plain = fast_paths.without_fast_paths(self.job)
        with self._checking(path.name, Outcome((path.name,))) as (outcome, folder):
            outcome.checks, steps = trials.try_steps(with_switches(plain, path.on(self.job)), folder, self.say)
            times = ([step[path.metric] for step in each] for each in (self._plain_steps, steps))
            outcome.timing = Timing(path.work, *times)
        if path is OVERLAP and self.job.rollout.backend == "vllm":
            with self._checking("pause", Outcome((path.name,))) as (outcome, folder):
                outcome.checks = trials.try_pause(plain, folder, self.say)

    def _check_kernels(self, small: Launch) -> str | None:
        """Checks each fused kernel. Returns why not to launch with them, or None."""
        if not self.job.hardware.is_ascend:
            return "a CPU has none"
        if not (shape := real_shape(self.job)):
            self.report.unknown["kernels"] = "their results at the real model's shapes; set model.architecture"
            shape = small.job.model.shape
        assert shape
        self.say("checking: each kernel")
        try:
            for name, outcome in try_kernels(self.job, shape, small):
                self._record(f"kernel {name}", outcome)
        except JobError as error:
            self._record("kernels", Outcome(error=str(error)))
            return "the kernels could not be checked"
        return "a kernel failed" if fast_paths.failed_checks(FUSED_KERNELS, self.report.outcomes) else None

    def _has_baseline(self) -> bool:
        if "plain" not in self.report.outcomes:
            with self._checking("plain", Outcome()) as (outcome, folder):
                plain = fast_paths.without_fast_paths(self.job)
                outcome.checks, self._plain_steps = trials.try_steps(plain, folder, self.say)
        return not self.report.outcomes["plain"].failure

    def _without_failed_paths(self) -> Job:
        failed = [path for path in FAST_PATHS if fast_paths.failed_checks(path, self.report.outcomes)]
        return with_switches(self.job, {path.key: not path.value for path in failed})

    def _check_inputs(self) -> None:
        job = self._without_failed_paths()
        with self._checking("inputs", Outcome(is_private=True)) as (outcome, folder):
            table = run_miniature(derive_with_inputs(job, folder, self.calls_urls, self.replies), self.say)
            outcome.notes = _about_inputs(table)
            self.report.unknown |= table.unknown
            self._keeps_log_probs = (
                table.exercised["logprob_gap"] != NO_LOG_PROBS and "generation" not in table.replaced
            )

    def _check_update(self) -> None:
        """Checks one update with the advice applied, since fast paths may fail together. On failure it tries fewer."""
        attempts = {
            "update": fast_paths.with_lines(self.job, self._advice()),
            "update as written": self._without_failed_paths(),
            "plain update": fast_paths.without_fast_paths(self.job),
        }
        failures: dict[frozenset[str], Outcome] = {}
        for name, job in attempts.items():
            if (paths := frozenset(path.name for path in self._paths_on(job))) in failures:
                continue
            with self._checking(name, Outcome()) as (outcome, folder):
                outcome.checks = trials.try_one_update(job, folder, self.say)
            if not outcome.failure:
                for others, failed in failures.items():
                    failed.fast_paths = tuple(others - paths)
                return
            if "plain" in self.report.outcomes and not self._has_baseline():
                return
            failures[paths] = outcome

    def _advice(self) -> list[Line]:
        ruled_out = frozenset() if self._keeps_log_probs else frozenset({OVERLAP})
        return fast_paths.advise(self.job, self.report.outcomes, ruled_out)

    @contextmanager
    def _checking(self, name: str, outcome: Outcome) -> Iterator[tuple[Outcome, Path]]:
        """Records a check's outcome. An exception in the block becomes its error."""
        self.say(f"checking: {name}")
        (folder := self.folder / name.replace(" ", "-")).mkdir()
        try:
            yield outcome, folder
        except (JobError, OSError) as error:
            outcome.error = str(error)
        except Exception:
            outcome.error = traceback.format_exc().rstrip()
        except KeyboardInterrupt:  # as a user ends a hang
            outcome.error = "it was interrupted"
            raise
        finally:
            self._record(name, outcome)
            if outcome.failure and not outcome.is_private:
                self.report.add_logs(name, folder)

    def _record(self, name: str, outcome: Outcome) -> None:
        self.report.outcomes[name] = outcome
        self.say(f"{name}: {outcome}" + (f": {outcome.failure}" if outcome.failure else ""))


def _about_inputs(table: Table) -> TextByTopic:
    rows = dict(table.exercised)
    for topic, text in table.replaced.items():
        rows[topic] = "; ".join(filter(None, [rows.get(topic), f"REPLACED: {text}"]))
    return {topic: text for topic, text in rows.items() if topic not in _ABOUT_THE_MINIATURE}
