"""Loads, validates and stores the prompts of some data files."""

import logging
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from vime.runtime.data.chat import ChatFormat
from vime.runtime.data.files import data_files
from vime.runtime.data.rows import Row, read_rows
from vime.runtime.rewards.choice import leaves_for
from vime.runtime.rewards.scorers import SCORERS
from vime.runtime.sample import Messages, Sample
from vime.runtime.system.errors import JobError
from vime.runtime.system.heartbeat import report_progress
from vime.runtime.system.nested import to_json_text
from vime.spec.models import Job
from vime.spec.models.base import as_tuple
from vime.spec.models.inputs import Data, Rows
from vime.spec.models.rewards import Reward

BATCH_ROWS = 512

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    origin: str
    text: str
    tokens: list[int]
    label: Any
    metadata: dict[str, Any]
    messages: Messages
    row: dict[str, Any]
    source: str
    reward: Reward

    def context_of(self, sample: Sample) -> dict[str, str]:
        """What rollouts/ keeps of a sample's origin, as JSON. A group's samples share what no hook has changed."""
        own = {name: to_json_text(getattr(sample, name)) for name in ("messages", "metadata")}
        own |= {"conversation": to_json_text(sample.conversation)} if sample.conversation else {}
        return self._context | {name: text for name, text in own.items() if text != self._context.get(name)}

    @cached_property
    def _context(self) -> dict[str, str]:
        as_json = {name: to_json_text(getattr(self, name)) for name in ("row", "messages", "metadata")}
        return as_json | {"origin": self.origin}


class _Spool:
    """A list of records in a temporary file. It takes 8 bytes of memory for each, and the data files may change."""

    def __init__(self) -> None:
        self.file, self.ends = tempfile.TemporaryFile(), array("Q", [0])  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def extend(self, records: list[Any]) -> None:
        try:
            for record in records:
                self.ends.append(self.ends[-1] + self.file.write(pickle.dumps(record)))
            self.file.flush()
        except OSError as error:
            folder = tempfile.gettempdir()
            raise JobError(f"cannot keep the prompts in {folder}: {error.strerror}; set TMPDIR") from None

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, index: int) -> Any:
        start, end = self.ends[(at := range(len(self))[index]) : at + 2]
        return pickle.loads(os.pread(self.file.fileno(), end - start, start))


class Dataset:
    def __init__(self, job: Job, section: str, rows: Rows, tokenizer: Any, first_rows: int | None = None) -> None:
        """Checks each row, and its label against its reward. With `first_rows`, only that many of each path.

        `section` is the key of `rows` in the spec.
        """
        self.data, self.section, self.rows, self.chat = job.data, section, rows, ChatFormat(job.data, tokenizer)
        self._tools = job.rollout.tool_names
        self.name, self._kept = name_of(section), _Spool()
        self.num_dropped, self._first_dropped = 0, ""
        for path in as_tuple(rows.path):
            remaining = islice(rows_at(path), first_rows)
            while batch := list(islice(remaining, BATCH_ROWS)):
                report_progress(f"loading {batch[0].origin}")
                self._add(batch)
        if first_rows is None and self.num_dropped:
            dropped = (
                f"{section}: dropped {self.num_dropped:,} of {self.num_dropped + len(self):,} rows, which "
                f"are longer than data.max_prompt_tokens ({job.data.max_prompt_tokens}); {self._first_dropped}"
            )
            if not self:
                raise JobError(f"{dropped}. No row is left; raise that limit")
            log.warning(dropped)

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int) -> Prompt:
        row, messages, label = self._kept[index]
        (text,) = self.chat.render([messages])
        tokens = self.chat.encode(text)
        return Prompt(row.origin, text, tokens, label, row.metadata, messages, row.columns, self.name, self.rows.reward)

    def _add(self, rows: list[Row]) -> None:
        chats = [self._messages(row) for row in rows]
        try:
            lengths = self.chat.count_tokens(self.chat.render(chats))
        except (ValueError, TypeError):
            lengths = [self._count_alone(row, chat) for row, chat in zip(rows, chats, strict=True)]
        kept = []
        for row, messages, length in zip(rows, chats, lengths, strict=True):
            label = checked_label(row, self.section, self.rows)
            if not length:
                raise JobError(f"{row.origin}: the prompt has no tokens")
            if length <= self.data.max_prompt_tokens:
                kept.append((row, messages, label))
            else:
                self.num_dropped += 1
                self._first_dropped = self._first_dropped or f"the first is {row.origin}, with {length:,}"
        self._kept.extend(kept)

    def _messages(self, row: Row) -> Messages:
        row.require_text_only()
        if self._tools:
            row.chosen_tools(self._tools)
        prompt = row.column(self.rows.prompt_key, f"{self.section}.prompt_key")
        with _blaming(row):
            return self.chat.messages(prompt, self.rows.prompt_suffix)

    def _count_alone(self, row: Row, messages: Messages) -> int:
        """Counts one row's tokens, to find the row that made its batch fail."""
        with _blaming(row):
            (text,) = self.chat.render([messages])
            if any("\ud800" <= character <= "\udfff" for character in text):
                raise ValueError("has half of a surrogate pair, as when an emoji is cut in two")
        return len(self.chat.encode(text))


def name_of(section: str) -> str:
    """A source's or an evaluation set's name, from its key. That of `data.path` is data."""
    return section.split(".", 2)[-1]


def rows_at(path: str) -> Iterator[Row]:
    return (row for file in data_files(path) for row in read_rows(file))


def checked_label(row: Row, section: str, rows: Rows) -> Any:
    """Returns the row's label, which each built-in reward that will score the row must be able to read."""
    built_in = [leaf for leaf in leaves_for(rows.reward, row.columns, row.origin) if isinstance(leaf, str)]
    if not built_in and rows.label_key == Data.model_fields["label_key"].default:
        return row.get(rows.label_key)
    label = row.column(rows.label_key, f"{section}.label_key")
    for name in built_in:
        if problem := SCORERS[name].label_problem(label):
            raise JobError(f"{row.origin} cannot be scored by {name}: {problem}")
    return label


@contextmanager
def _blaming(row: Row) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise JobError(f"{row.origin}: the prompt {error}") from None
