"""Checks that a job can start on this node. The checks write nothing and contact no other host."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from vime.runtime.doctor import devices, host, inputs, model, network, reward, software
from vime.runtime.doctor.base import Problem, Problems, Site, warning
from vime.runtime.system.errors import JobError
from vime.spec.findings import Severity

# Names checks whose errors are to count as warnings, so that a wrong one need not block a job.
IGNORE_VARIABLE = "VIME_DOCTOR_IGNORE"
CHECK_SECONDS = 120.0

CHECKS: dict[str, Callable[[Site], Problems]] = {
    "devices": devices.check_devices,
    "cann": software.check_cann,
    "packages": software.check_packages,
    "address": network.check_address,
    "ports": network.check_ports,
    "proxies": network.check_proxies,
    "variables": host.check_variables,
    "memory": host.check_memory,
    "output": host.check_output,
    "model": model.check_files,
    "shape": model.check_shape,
    "hooks": inputs.check_hooks,
    "reward": reward.check_reward,
    "data": inputs.check_data,  # last, since it may leave this process unable to import torch
}
_CHECKS_OF_PATHS = {"output", "model", "shape", "data"}


class Finding(NamedTuple):
    severity: Severity
    check: str
    text: str


def examine(site: Site) -> list[Finding]:
    """Runs the checks; errors come first. It imports the hooks and sets `env`, so give it a process of its own."""
    os.environ.update(site.job.env)
    ignored = set(os.environ.get(IGNORE_VARIABLE, "").replace(",", " ").split())
    findings = [
        Finding("warning", "variables", f"{IGNORE_VARIABLE} names no check {name}; use {', '.join(CHECKS)}")
        for name in sorted(ignored - CHECKS.keys())
    ]
    unsure = _unsure_outside_container(site)
    for name, check in CHECKS.items():
        for severity, text in dict.fromkeys(_problems(check, site)):
            if severity == "error" and name in unsure:
                severity, text = "warning", f"{text} (it may be otherwise in the container)"
            findings.append(Finding("warning" if name in ignored else severity, name, text))
    return sorted(findings, key=lambda finding: finding.severity)


def _problems(check: Callable[[Site], Problems], site: Site) -> Problems:
    try:
        with _time_limit():
            yield from check(site)
    except _OutOfTime:
        yield warning(f"this check did not end in {CHECK_SECONDS:g} s", "the job may hang on the same thing")
    except JobError as refusal:
        yield Problem("error", str(refusal))
    except Exception as fault:  # the job may well work where a check does not
        yield warning(f"this check failed to run ({type(fault).__name__}: {fault})", "please report that")


class _OutOfTime(BaseException):
    """A check has timed out. It is not an Exception, which the interrupted code might catch."""


@contextmanager
def _time_limit() -> Iterator[None]:
    """Limits a check's time: a hook's import may hang, and stall_timeout does not apply yet."""

    def interrupt(*_: object) -> None:
        raise _OutOfTime

    handler = signal.signal(signal.SIGALRM, interrupt)
    timer = signal.setitimer(signal.ITIMER_REAL, CHECK_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


def _unsure_outside_container(site: Site) -> set[str]:
    """The checks that may give another result in the container, which has its own packages and mounts."""
    if not (site.job.container and site.is_outside_container):
        return set()
    is_moved = any(len(set(mount.split(":")) - {"ro", "rw"}) > 1 for mount in site.job.container.mounts)
    return {"hooks", *(_CHECKS_OF_PATHS if is_moved else ())}
