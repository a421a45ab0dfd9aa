"""What a rehearsal ends with: what it showed, and what it did not."""

import textwrap
from dataclasses import dataclass, field

Rows = dict[str, str]


@dataclass
class Table:
    exercised: Rows = field(default_factory=dict)
    shrunk: Rows = field(default_factory=dict)
    replaced: Rows = field(default_factory=dict)
    unknown: Rows = field(default_factory=dict)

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
        return "\n\n".join(blocks)
