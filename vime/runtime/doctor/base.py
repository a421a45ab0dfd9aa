"""A check's input (`Site`) and its results (`Problem`)."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from vime.runtime.system.environment import NODE_ADDRESS_VARIABLE, SCRATCH_VARIABLE
from vime.runtime.system.network import resolve
from vime.spec.findings import Severity
from vime.spec.job_file import JobFile
from vime.spec.models import Job
from vime.spec.models.cluster import is_host_name
from vime.spec.planning.environment import CONTAINER_JOB_FOLDER
from vime.spec.planning.layout import NodeLayout


class Problem(NamedTuple):
    severity: Severity
    text: str  # the cause, then the fix


Problems = Iterator[Problem]


def error(cause: str, fix: str) -> Problem:
    """A problem with which the job cannot work. It blocks the launch, so a doubtful case must be a warning."""
    return Problem("error", f"{cause}; {fix}")


def warning(cause: str, fix: str) -> Problem:
    return Problem("warning", f"{cause}; {fix}")


def lint_problem(severity: Severity, key: str, message: str, hint: str, rule: str) -> Problem:
    """A rule's finding, which lint could not make from the spec alone."""
    return Problem(severity, f"{key}: {message}; {hint} [{rule}]")


@dataclass(frozen=True)
class Site:
    """One node of a job, on this machine."""

    compiled: JobFile
    node: NodeLayout

    @property
    def job(self) -> Job:
        return self.compiled.job

    @property
    def is_head(self) -> bool:
        return self.node.name == self.compiled.layout.head.name

    @property
    def is_launching(self) -> bool:
        """Whether the supervisor runs doctor, rather than a user."""
        return SCRATCH_VARIABLE in os.environ

    @property
    def is_outside_container(self) -> bool:
        """Whether the job will run in a container that this process is not in. It may be in another."""
        is_inside = self.is_launching or os.path.isdir(CONTAINER_JOB_FOLDER)
        return bool(self.job.container) and not is_inside

    @property
    def address(self) -> str | None:
        """Its IPv4 address, if that is known here. A launch has resolved a host name already."""
        host = self.node.address
        if host and not (self.is_launching and is_host_name(host)):
            return resolve(host)
        return os.environ.get(NODE_ADDRESS_VARIABLE)

    @cached_property
    def training_devices(self) -> set[int]:
        return {slot.device for slot in self.compiled.layout.trainer if slot.node == self.node.name}

    @cached_property
    def engine_devices(self) -> set[int]:
        return set(self.compiled.layout.engine_devices(self.node.name))


def listed(items: Sequence[object], most: int = 4) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more
