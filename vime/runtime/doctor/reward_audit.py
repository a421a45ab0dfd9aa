"""Scores made-up responses to a few real rows. It forbids connections for good, so it needs a process of its own."""

import contextlib
import copy
import os
import socket
import stat
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from vime.runtime.data.dataset import checked_label, name_of, rows_at
from vime.runtime.data.rows import Row
from vime.runtime.doctor.base import Problem, warning
from vime.runtime.rewards.build import Scorers
from vime.runtime.rewards.choice import leaves_for
from vime.runtime.rewards.scorers import SCORERS
from vime.runtime.rollout.hook_args import ArgsWithoutEngines, NeedsEngines
from vime.runtime.rollout.saved_sample import sample_of
from vime.runtime.system.errors import JobError
from vime.spec.models import Job
from vime.spec.models.base import as_tuple
from vime.spec.models.inputs import Rows

NUM_ROWS = 8
_LONGEST_ANSWER = 200  # characters. A longer label is not a response's answer, but tests or a worked solution

_CUT_OFF = "<think>\nLet me work through this carefully, step by step. First, I need to"
_THINKING = f"{_CUT_OFF} read the question.\n</think>\n\n"
# A function's format is not known, so the best of these counts.
_FORMATS = ("{}", "\\boxed{{{}}}", "#### {}", "Answer: {}", "<answer>{}</answer>", "<answer>\\boxed{{{}}}</answer>")
# The beginnings of Python's audit events by which a function could reach another host.
_OUTSIDE = (
    *("socket.connect", "socket.getaddrinfo", "socket.gethostby", "socket.send"),
    *("subprocess.", "os.system", "os.exec", "os.fork", "os.posix_spawn"),
)


class _Question(NamedTuple):
    row: Row
    label: Any
    answer: str


class Audit:
    def __init__(self, job: Job, section: str, rows: Rows) -> None:
        self.section, self.rows, self.args = section, rows, ArgsWithoutEngines(job)
        self.scorers = Scorers(self.args, calls_directly=True)
        self.has_reached_outside = False

    async def problems(self) -> list[Problem]:
        try:
            questions = list(self._questions())
            self.scorers.of(self.rows.reward)
        except JobError:  # the checks of the hooks and the data report it
            return []
        if _has_a_connection():  # the function's module has opened it, and sending on it is no audit event
            return []
        sys.addaudithook(self._refuse_outside)
        verdicts = [verdict for each in questions if (verdict := await self._judge(each)) is not None]
        if failures := [verdict for verdict in verdicts if isinstance(verdict, JobError)]:
            return [warning(f"{self.section}: {failures[0]}", "make it score any response, or set `on_error`")]
        if 2 * len(wrong := list(filter(None, verdicts))) <= len(verdicts):
            return []
        cause = f"on {len(wrong)} of {len(verdicts)} rows, the label's own answer does not score best: {wrong[0]}"
        fix = f"check {self.section}.label_key, and try the reward with `vime score` if it wants another format"
        return [warning(f"{self.section}: {cause}", fix)]

    def _questions(self) -> Iterator[_Question]:
        """Yields those of the first rows that have a short answer, and no URL in their reward."""
        for row in islice((row for path in as_tuple(self.rows.path) for row in rows_at(path)), NUM_ROWS):
            label = checked_label(row, self.section, self.rows)
            leaves = list(leaves_for(self.rows.reward, row.columns, row.origin))
            built_in = next((SCORERS[leaf] for leaf in leaves if isinstance(leaf, str)), None)
            given = row.get("reward_model.ground_truth") if label is None else label
            answer = built_in.read_label(label) if built_in else given if isinstance(given, str | int | float) else ""
            if 0 < len(str(answer)) <= _LONGEST_ANSWER and not any(getattr(leaf, "url", None) for leaf in leaves):
                yield _Question(row, label, str(answer))

    async def _judge(self, question: _Question) -> str | JobError | None:
        """Returns what is wrong, or an empty text. None if the reward cannot be tried here."""
        self.has_reached_outside = False
        responses = [start + each.format(question.answer) for each in _FORMATS for start in ("", _THINKING)]
        try:
            best = max([await self._score(question, response, "completed") for response in responses])
            empty = await self._score(question, "", "completed")
            cut_off = await self._score(question, _CUT_OFF, "truncated")
        except JobError as error:
            needs_a_run = isinstance(error.__context__, NeedsEngines | OSError)  # or a file that the run will write
            return None if self.has_reached_outside or needs_a_run else error
        if self.has_reached_outside:
            return None
        scores = f"scores {best:g}, an empty response {empty:g}, and a cut-off one {cut_off:g}"
        return "" if best > max(empty, cut_off) else f"in {question.row.origin}, {question.answer!r:.40} {scores}"

    async def _score(self, question: _Question, response: str, status: str) -> float:
        row, label, _ = copy.deepcopy(question)
        columns = {"prompt": row.get(self.rows.prompt_key), "label": label, "metadata": row.metadata}
        sample = sample_of(Row(row.origin, columns | {"response": response, "status": status}), 0, self.args)
        sample.row, sample.source = row.columns, name_of(self.section)
        sample.messages = sample.messages or [{"role": "user", "content": sample.prompt}]
        return (await self.scorers.of(self.rows.reward).score(row.origin, self.args, sample)).reward

    def _refuse_outside(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event.startswith(_OUTSIDE):
            self.has_reached_outside = True
            raise PermissionError(f"vime doctor does not allow {event}")


def _has_a_connection() -> bool:
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # it is closed by now, or not connected
            if stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                with socket.socket(fileno=os.dup(int(name))) as duplicate:
                    if duplicate.family in (socket.AF_INET, socket.AF_INET6) and duplicate.getpeername():
                        return True
    return False
