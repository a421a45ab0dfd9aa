"""Fills in the templates, and quotes a user's text for bash and Markdown so that it stays text."""

import json
import re
from functools import cache
from typing import Any

import jinja2

from vime import __version__
from vime.spec.job_file import JobFile

# Commas are safe too, but in an array shellcheck takes them for separators.
_PLAIN = re.compile(r"[\w@%+=:./-]+", re.ASCII)
# What single quotes cannot hold, what an editor might mangle, and what shellcheck takes for a mistake in them.
_NEEDS_ESCAPES = re.compile(r"""['"`$\\~\u2018\u2019\u201c\u201d\u2033\u2036]""")
_ESCAPES = {"'": r"\'", "\\": r"\\", "\n": r"\n", "\t": r"\t"}


def fill(template: str, compiled: JobFile, **values: Any) -> str:
    """Renders templates/TEMPLATE.j2 with these values, and those that every template has."""
    job, layout = compiled.job, compiled.layout
    common = {"job": job, "layout": layout, "ports": layout.ports, "version": __version__}
    common |= {"entry_script": "docker.sh" if job.container else "launch.sh", "is_upstream": job.runtime == "upstream"}
    common["supervisor"] = 'python3 "$job_dir/supervise.py"' if job.runtime == "upstream" else "vime supervisor"
    return _templates().get_template(f"{template}.j2").render(common | values)


def shell(value: object) -> str:
    """Quotes a value as one bash word on one line, in which nothing is expanded."""
    text = str(value)
    if _PLAIN.fullmatch(text):
        return text
    if text.isprintable() and not _NEEDS_ESCAPES.search(text):
        return f"'{text}'"
    return f"$'{''.join(map(_escape, text))}'"


def _escape(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    if character.isprintable() and (character.isascii() or not _NEEDS_ESCAPES.match(character)):
        return character
    # Bytes, since bash's \u depends on the locale.
    return "".join(f"\\x{byte:02x}" for byte in character.encode(errors="surrogateescape"))


def code(value: object) -> str:
    """Formats a value as a Markdown code span."""
    text = str(value) if str(value).isprintable() else json.dumps(str(value), ensure_ascii=False)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("vime.compile"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        optimized=False,  # folding constants takes longer than it saves
    )
    templates.filters |= {"sh": shell, "code": code}
    return templates
