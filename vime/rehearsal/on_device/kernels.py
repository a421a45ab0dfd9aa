"""Compares each fused kernel with its plain form, and times both, at the real model's shapes.

That happens in a child process. After a kernel has failed or hung, a new child goes on with the next one.
"""

import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from vime.rehearsal.launch import Launch
from vime.rehearsal.on_device.fast_paths import FUSED_KERNELS
from vime.rehearsal.on_device.outcomes import Check, Outcome, Timing
from vime.runtime.devices import device_of
from vime.runtime.devices.fused_kernel import FusedKernel
from vime.runtime.system.environment import JOB_FILE, visible_id
from vime.runtime.system.errors import JobError
from vime.runtime.system.heartbeat import report_progress
from vime.runtime.system.processes import describe_exit, exit_at_once, log_tail
from vime.spec.job_file import JobFile
from vime.spec.models import Job
from vime.spec.models.architecture import Architecture
from vime.spec.planning import environment

_MAX_TOKENS = 8192  # the plain form in float32 must fit on the device too
_WARM_UPS, _REPEATS = 2, 7


class _Entry(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    name: str
    is_optional: bool
    is_done: bool = False
    error: float = 0
    allowed: float = 0
    plain_seconds: list[float] = []
    fused_seconds: list[float] = []


class _Progress(BaseModel):
    """The state that the parent and the child share through a file."""

    job: Job  # the real one, for the shapes that one of its ranks sees
    shape: Architecture
    entries: list[_Entry] = []

    @property
    def num_tokens(self) -> int:
        """An odd number of tokens, since kernels handle the remainder of their tiles separately."""
        return (min(self.job.train.max_tokens_per_device, _MAX_TOKENS) - 1) | 1

    def write(self, path: Path) -> None:
        path.write_text(self.model_dump_json(exclude_none=True), encoding="utf-8")


def try_kernels(job: Job, shape: Architecture, small: Launch) -> Iterator[tuple[str, Outcome]]:
    """Checks each kernel on the trainer's first device. Raises JobError for a failure outside any kernel."""
    path, log = small.folder.with_name("kernels.json"), small.folder.with_name("kernels.log")
    _Progress(job=job, shape=shape).write(path)
    compiled, num_reported = JobFile.of(small.job), 0
    shared = environment.shared_variables(small.job, compiled.layout.ports)
    node = compiled.layout.head.model_copy(update={"devices": tuple(map(visible_id, compiled.layout.head.devices))})
    env = {each.name: each.value for each in [*shared, *environment.node_variables(small.job, node)]}
    while True:
        try:
            code = small.run_module([__name__, str(small.folder / JOB_FILE), str(path)], log, env)
            failure = f"its process {describe_exit(code)}:\n{log_tail(log)}" if code else None
        except JobError as hang:
            failure = str(hang)
        progress = _Progress.model_validate_json(path.read_bytes())
        new, num_reported = progress.entries[num_reported:], len(progress.entries)
        yield from ((entry.name, _outcome(entry, progress.num_tokens, failure)) for entry in new)
        if not failure:
            return
        if all(entry.is_done for entry in new):
            raise JobError(failure)


def _outcome(entry: _Entry, num_tokens: int, failure: str | None) -> Outcome:
    outcome = Outcome((FUSED_KERNELS.name,) if entry.is_optional else ())
    if not entry.is_done:
        outcome.error = failure
        return outcome
    detail = f"relative to the plain form in float32, in a micro-batch of {num_tokens:,} tokens"
    outcome.checks = [Check("output and gradients", entry.error, entry.allowed, detail)]
    if entry.fused_seconds:
        work = f"a forward and backward pass of {entry.name}"
        outcome.timing = Timing(work, entry.plain_seconds, entry.fused_seconds)
    return outcome


def _check_the_rest(compiled: JobFile, path: Path) -> None:
    progress, slot = _Progress.model_validate_json(path.read_bytes()), compiled.layout.trainer[0]
    device = device_of(compiled, slot.node)
    device.activate(slot.device)
    kernels = device.fused_kernels(progress.job, progress.shape, progress.num_tokens)
    for kernel in islice(kernels, len(progress.entries), None):
        progress.entries.append(entry := _Entry(name=kernel.name, is_optional=kernel.is_optional))
        progress.write(path)
        report_progress(f"the kernel {kernel.name}")
        entry.error, entry.allowed = kernel.error()
        if kernel.is_timed:  # in turns, so that a change in the device's load slows both forms alike
            turns = [(_seconds(kernel, False), _seconds(kernel, True)) for _ in range(_WARM_UPS + _REPEATS)]
            entry.plain_seconds, entry.fused_seconds = map(list, zip(*turns[_WARM_UPS:], strict=True))
        entry.is_done = True
        progress.write(path)


def _seconds(kernel: FusedKernel, fused: bool) -> float:
    start = time.perf_counter()
    kernel.run(fused)
    return time.perf_counter() - start


if __name__ == "__main__":
    _check_the_rest(JobFile.read(sys.argv[1]), Path(sys.argv[2]))
    exit_at_once(0)
