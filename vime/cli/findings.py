"""Findings for people, for programs and for CI."""

import json
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TextIO
from urllib.parse import quote

from vime import __version__
from vime.cli.common import CommandError
from vime.spec.credentials import masked
from vime.spec.files import read_text, split_lines
from vime.spec.findings import Finding, Position, SpecError
from vime.spec.lint import lint
from vime.spec.loader import Spec
from vime.spec.overrides import SET_FLAG
from vime.spec.rules import PAGES

_QUOTED_COLUMNS = 110
_COLOURS = {"error": "1;31", "warning": "1;33", "frame": "1;34", "message": "1"}


def as_text(findings: Sequence[Finding], overrides: Sequence[str] = (), colour: bool = False) -> str:
    def paint(kind: str, text: str) -> str:
        return f"\033[{_COLOURS[kind]}m{text}\033[0m" if colour else text

    lines_of = cache(lambda file: list(overrides) if file == SET_FLAG else _source_lines(file))
    blocks = []
    for found in findings:
        file, number, column = found.position
        margin = " " * len(str(number))
        label = paint(found.severity, f"{found.severity}[{found.rule}]")
        block = [
            f"{label}: {paint('message', _plain(found.message))}",
            f"{margin}{paint('frame', '-->')} {_plain(str(found.position))}",
        ]
        if (line := "".join(lines_of(file)[number - 1 : number])).strip():
            quoted, offset, width = _quote(line, line.find("=") + 1 if file == SET_FLAG else column - 1)
            block.append(f"{paint('frame', f'{number} |')} {quoted}")
            block.append(f"{margin} {paint('frame', '|')} {' ' * offset}{paint(found.severity, '^' * width)}")
        blocks.append("\n".join([*block, f"{margin} {paint('frame', '=')} hint: {_plain(found.hint)}", "", ""]))
    return "".join(blocks)


def _source_lines(file: str) -> list[str]:
    try:
        # A pipe has been read already, and opening it again would wait.
        return split_lines(read_text(file, Position(file))) if os.path.isfile(file) else []
    except SpecError:
        return []


def _plain(text: str) -> str:
    """A spec's text cannot steer the terminal."""
    return "".join(char if char.isprintable() or char in "\xa0\u3000" else repr(char)[1:-1] for char in text)


def _columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def _quote(line: str, start: int) -> tuple[str, int, int]:
    """The part of the line around `start`, without credentials, and where the carets go."""
    near = max(start - 2000, 0)
    line, start = masked(line[near : start + 2000].replace("\t", " ")), start - near
    first = max(start - _QUOTED_COLUMNS + 30, 0) if len(line) > _QUOTED_COLUMNS else 0
    before = "..." * bool(first) + _plain(line[first:start])
    rest = _plain(line[start : first + _QUOTED_COLUMNS])
    token = re.match(r""""[^"]*"|'[^']*'|(?:[^\s,:\]}]|:(?=\S))+""", rest)
    quoted = before + rest + "..." * (len(line) > first + _QUOTED_COLUMNS)
    return quoted.rstrip(), _columns(before), _columns(token[0]) if token else 1


def as_records(findings: Sequence[Finding]) -> list[dict[str, Any]]:
    fields = ("severity", "rule", "key", "message", "hint")
    return [found.position._asdict() | {name: getattr(found, name) for name in fields} for found in findings]


def as_json(findings: Sequence[Finding]) -> str:
    return json.dumps(as_records(findings), indent=2) + "\n"


def as_github(findings: Sequence[Finding]) -> str:
    """Workflow commands, which GitHub shows on a pull request's lines."""

    def escape(text: str, special: str = "%\r\n") -> str:
        return "".join(f"%{ord(char):02X}" if char in special else char for char in text)

    lines = []
    for found in findings:
        file, line, column = found.position
        name = escape(file, "%\r\n:,")
        place = "" if file == SET_FLAG else f"file={name},line={line},col={column},"
        message = escape(f"{found.message}\nhint: {found.hint}")
        lines.append(f"::{found.severity} {place}title={found.rule}::{message}\n")
    return "".join(lines)


def as_sarif(findings: Sequence[Finding]) -> str:
    rules = [
        {
            "id": page.name,
            "shortDescription": {"text": page.summary},
            "fullDescription": {"text": " ".join(page.reason.split())},
        }
        for page in PAGES.values()
    ]
    run = {
        "tool": {"driver": {"name": "vime", "version": __version__, "rules": rules}},
        "columnKind": "unicodeCodePoints",
        "results": [_sarif_result(found) for found in findings],
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _sarif_result(found: Finding) -> dict[str, Any]:
    file, line, column = found.position
    place = {
        "artifactLocation": {"uri": "file://" * os.path.isabs(file) + quote(os.fsencode(file))},
        "region": {"startLine": line, "startColumn": column},
    }
    return {
        "ruleId": found.rule,
        "level": found.severity,
        "message": {"text": f"{found.message}\nhint: {found.hint}"},
        "locations": [] if file == SET_FLAG else [{"physicalLocation": place}],
    }


MACHINE_FORMATS: dict[str, Callable[[Sequence[Finding]], str]] = {
    "json": as_json,
    "sarif": as_sarif,
    "github": as_github,
}


def write(text: str, stream: TextIO) -> None:
    """Whatever the terminal's encoding is."""
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))


def print_findings(findings: Sequence[Finding], overrides: Sequence[str], stream: TextIO) -> None:
    write(as_text(findings, overrides, colour=stream.isatty() and not os.environ.get("NO_COLOR")), stream)


def checked_specs(paths: Sequence[str], overrides: Sequence[str]) -> list[Spec]:
    """For commands that act on specs: prints the findings, and goes on only if none is an error."""
    report = lint(paths, overrides)
    print_findings(report.findings, overrides, sys.stderr)
    if report.has_errors:
        raise CommandError("nothing was done, because of the errors above")
    return report.specs
