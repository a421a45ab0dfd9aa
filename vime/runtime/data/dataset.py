"""The prompts of some data files."""

import logging
from dataclasses import dataclass
from typing import Any

from vime.runtime.data.rows import Row, read_rows
from vime.runtime.errors import JobError
from vime.spec.models.base import as_tuple
from vime.spec.models.inputs import Data

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    origin: str
    text: str
    tokens: list[int]
    label: Any
    metadata: dict[str, Any]


class Dataset:
    def __init__(self, data: Data, tokenizer: Any, section: str = "data") -> None:
        """`section` is where the spec sets this data's keys, for messages."""
        self.data, self.tokenizer, self.section = data, tokenizer, section
        rows = [row for path in as_tuple(data.path) for row in read_rows(path)]
        self.rows = [row for row in rows if len(self._prompt(row).tokens) <= data.max_prompt_tokens]
        if dropped := len(rows) - len(self.rows):
            limit = f"data.max_prompt_tokens ({data.max_prompt_tokens})"
            log.warning(
                f"{section}: dropped {dropped:,} of {len(rows):,} rows, which are longer than {limit}"
            )
        if not self.rows:
            raise JobError(f"{section}: no row is left to use")

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Prompt:
        return self._prompt(self.rows[index])

    def _prompt(self, row: Row) -> Prompt:
        text = self._render(row)
        # A chat template writes the special tokens itself.
        tokens = self.tokenizer.encode(text, add_special_tokens=self.data.chat_template is False)
        if not tokens:
            raise JobError(f"{row.origin} has an empty prompt")
        label = row.column(self.data.label_key, f"{self.section}.label_key")
        return Prompt(row.origin, text, tokens, label, row.columns.get("metadata") or {})

    def _render(self, row: Row) -> str:
        prompt = row.column(self.data.prompt_key, f"{self.section}.prompt_key")
        template, suffix = self.data.chat_template, self.data.prompt_suffix
        if template is False:
            if not isinstance(prompt, str):
                raise JobError(f"{row.origin} holds messages, which need data.chat_template: true")
            return prompt + suffix
        if not self.tokenizer.chat_template:
            raise JobError("the model has no chat template; set data.chat_template: false")
        messages = (
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(map(dict, prompt))
        )
        next(message for message in reversed(messages) if message["role"] == "user")["content"] += suffix
        arguments = {"add_generation_prompt": True} | ({} if template is True else template)
        return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **arguments))
