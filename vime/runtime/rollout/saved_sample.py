"""Builds the sample that a reward gets outside a run: from a row of rollouts/, or from a response and a label."""

import json
from array import array
from functools import cached_property
from typing import Any

from vime.runtime.data.chat import ChatFormat
from vime.runtime.data.rows import Row
from vime.runtime.rollout.hook_args import ArgsWithoutEngines
from vime.runtime.sample import Sample
from vime.runtime.system.errors import JobError

_JSON_COLUMNS = ("row", "messages", "metadata", "conversation", "counts")
_ARRAY_COLUMNS = ("tokens", "loss_mask")


class _UntokenizedSample(Sample):
    """A sample that is tokenized only if the reward reads its tokens, so most rewards need no tokenizer."""

    args: ArgsWithoutEngines

    @cached_property
    def prompt(self) -> str:  # type: ignore[override]
        chat = ChatFormat(self.args.job.data, self.args.tokenizer)
        return chat.render([chat.messages(self.messages, self.args.job.data.prompt_suffix)])[0]

    @cached_property
    def tokens(self) -> list[int]:  # type: ignore[override]
        return self._encode(self.prompt) + self._encode(self.response)

    @cached_property
    def response_length(self) -> int:  # type: ignore[override]
        return len(self._encode(self.response))

    def __repr__(self) -> str:
        """Without the tokens, so that printing a sample needs no tokenizer."""
        return f"Sample(index={self.index}, response={self.response!r}, label={self.label!r}, ...)"

    def _encode(self, text: str) -> list[int]:
        return list(self.args.tokenizer.encode(text, add_special_tokens=False))


def is_rollout(row: Row) -> bool:
    return "label_is_json" in row.columns


def compact(row: Row) -> Row:
    """Keeps a rollout's tokens as arrays, since a whole file is in memory while it is scored."""
    for name in _ARRAY_COLUMNS if is_rollout(row) else ():
        if isinstance(row.columns.get(name), list):
            row.columns[name] = array("i", row.columns[name])
    return row


def sample_of(row: Row, index: int, args: ArgsWithoutEngines) -> Sample:
    if not isinstance(response := row.get("response"), str):
        found = "no 'response'" if response is None else f"the response {response!r:.80}"
        raise JobError(f'{row.origin} has {found}; give each row its text, as in {{"response": "...", "label": 7}}')
    status = next((status for status in Sample.Status if status.value == row.get("status")), Sample.Status.COMPLETED)
    label = row.get("label" if "label" in row.columns else args.job.data.label_key)
    sample = _UntokenizedSample(index, label=label, response=response, metadata=row.metadata, status=status)
    sample.args, sample.row, sample.source = args, row.columns, str(row.columns.get("source") or "data")
    del sample.tokens, sample.response_length
    if isinstance(prompt := row.get("prompt"), list):
        sample.messages = prompt
        del sample.prompt
    elif prompt is not None:
        sample.prompt = str(prompt)
    if is_rollout(row):
        vars(sample).update(_saved_fields(row))
    return sample


def _saved_fields(row: Row) -> dict[str, Any]:
    """The fields as they were in the run, as far as the file still has their columns."""
    columns = {name: value for name, value in row.columns.items() if value is not None}
    as_json = [*_JSON_COLUMNS, *["label"] * bool(columns.get("label_is_json"))]
    try:
        fields = {name: json.loads(columns[name]) for name in as_json if name in columns}
    except (TypeError, ValueError) as error:
        raise JobError(f"{row.origin} has label_is_json, so {', '.join(as_json)} must be JSON text: {error}") from None
    fields |= {name: list(columns[name]) for name in _ARRAY_COLUMNS if name in columns}
    return fields | {name: columns[name] for name in ("index", "group_index", "response_length") if name in columns}
