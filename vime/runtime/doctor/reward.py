"""Audits a reward on a few real rows: the label's own answer should score above an empty or a cut-off response.

A function is called in a child process that may open no connection and start no program. One that tries is left alone.
A launch skips this check, so that a function which keeps records never sees these samples in a run.
"""

import asyncio
import multiprocessing
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from vime.runtime.doctor.base import Problem, Problems, Site, warning
from vime.runtime.doctor.software import missing_runtime
from vime.runtime.system.processes import describe_exit, exit_at_once
from vime.spec.models import Job
from vime.spec.models.inputs import Rows
from vime.spec.models.rewards import CustomReward, nested_rewards

if TYPE_CHECKING:
    from vime.runtime.doctor.reward_audit import Audit

AUDIT_SECONDS = 30


def check_reward(site: Site) -> Problems:
    job = site.job
    if not site.is_head or site.is_launching or job.runtime != "bundled" or missing_runtime():
        return
    for section, rows in job.all_rows.items():
        if isinstance(rows.reward, CustomReward) and not rows.reward.url:
            yield from _in_a_child(job, section, rows)


def _in_a_child(job: Job, section: str, rows: Rows) -> list[Problem]:
    from vime.runtime.doctor.reward_audit import Audit  # before the fork, so that the time limit is the reward's alone

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    (child := context.Process(target=_report, args=(sender, Audit(job, section, rows)))).start()
    sender.close()
    functions = [
        each for _, each in nested_rewards("", rows.reward) if isinstance(each, CustomReward) and each.function
    ]
    # The job itself survives a hang or a crash of such functions.
    is_guarded = all(each.timeout and isinstance(each.on_error, float) for each in functions)
    try:
        if not receiver.poll(AUDIT_SECONDS):
            cause = f"{section}: the reward did not score a few samples in {AUDIT_SECONDS} s"
            return [] if is_guarded else [warning(cause, "if it hangs, give it both `timeout` and `on_error`")]
        return list(receiver.recv())
    except EOFError:
        child.join()
        how = describe_exit(child.exitcode or 0)
        cause = f"{section}: the reward's process {how}"
        return [] if is_guarded else [warning(cause, "fix the function, or give it both `timeout` and `on_error`")]
    finally:
        child.kill()
        child.join()


def _report(sender: Connection, audit: "Audit") -> None:
    sender.send(asyncio.run(audit.problems()))
    exit_at_once(0)
