"""The miniature, which is the small spec derived from a job, and the summary table of its rehearsal."""

import copy
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vime.spec.loading.tree import put
from vime.spec.models import Job
from vime.spec.models.defaults import value_at

TextByTopic = dict[str, str]


@dataclass
class Table:
    exercised: TextByTopic = field(default_factory=dict)
    shrunk: TextByTopic = field(default_factory=dict)
    replaced: TextByTopic = field(default_factory=dict)
    unknown: TextByTopic = field(default_factory=dict)
    episode: str = ""  # a picture of one conversation

    def render(self, width: int) -> str:
        sections = {
            "Exercised": self.exercised,
            "Shrunk": self.shrunk,
            "Replaced": self.replaced,
            "Not known from this rehearsal": self.unknown,
        }
        indent = 4 + max(len(topic) for rows in sections.values() for topic in rows)
        wrapper = textwrap.TextWrapper(
            max(width, indent + 40), subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
        )
        blocks = (
            "\n".join([title, *(wrapper.fill(f"  {topic}".ljust(indent) + text) for topic, text in rows.items())])
            for title, rows in sections.items()
            if rows
        )
        return "\n\n".join(filter(None, [self.episode, *blocks]))


@dataclass
class Miniature:
    job: Job  # the job to shrink: the real one, without what this machine cannot run
    folder: Path  # holds all that the rehearsal writes
    changes: dict[str, Any] = field(default_factory=dict)  # by dotted key; None restores a default
    table: Table = field(default_factory=Table)
    real: Job = field(init=False)

    def __post_init__(self) -> None:
        self.real = self.job

    def value(self, key: str) -> Any:
        return self.changes[key] if key in self.changes else value_at(self.job, key)

    def make_room_for_prompts(self, tokens: int) -> None:
        """Raises the prompt limit, so that a limit chosen for the real prompts does not drop the stand-ins."""
        if (more := tokens - self.value("data.max_prompt_tokens")) > 0:
            for key in ("data.max_prompt_tokens", "rollout.max_context_tokens"):
                self.changes[key] = self.value(key) + more

    def spec(self, more: dict[str, Any]) -> dict[str, Any]:
        """Builds the spec. Unchanged keys keep the job's values, so keys that are added to vime are rehearsed too."""
        spec = self.job.model_dump(mode="json", exclude_none=True)
        for key, value in (self.changes | more).items():
            put(spec, key, copy.deepcopy(value))
        return spec
