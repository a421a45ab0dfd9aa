"""Finds the launch script in a page of Markdown or copied text."""

import re
from pathlib import Path

from vime.importers.launch import ENTRY_POINT

_PAGE_SUFFIXES = (".md", ".markdown", ".mdx", ".txt", ".rst")
_FENCE = re.compile(r"([ \t]*)(`{3,}|~{3,})\s*([\w-]*)[^`]*")
_SHELL_LANGUAGES = ("", "bash", "sh", "shell", "zsh")
_COMMANDS = re.compile(r"(unset|export|source|echo|import|from|for|ray|pip3?|python3?|cd|local|mkdir|rm)\b")


def script_in(path: Path, text: str) -> str:
    """Returns the script in a file's text. A page's other lines are left empty, so that line numbers hold."""
    if path.suffix.lower() not in _PAGE_SUFFIXES:
        return text
    lines = text.split("\n")
    kept = _fenced(lines) or _unfenced(lines)
    return "\n".join(kept.get(number, "") for number in range(len(lines)))


def _is_launch(line: str) -> bool:
    words = line[:1000].replace('"', "").split()
    is_command = any(re.search(r"(^|/)python[\d.]*$", word) for word in words) and not words[0].startswith("#")
    return is_command and any(map(ENTRY_POINT.search, words))


def _fenced(lines: list[str]) -> dict[int, str]:
    """Returns by line number the shell blocks up to the first training command, from the last `#!` before it."""
    kept: dict[int, str] = {}
    opening, has_launch = None, False
    for number, line in enumerate(lines):
        fence = _FENCE.fullmatch(line[:200])
        if opening is None:
            opening = fence
        elif fence and fence[2].startswith(opening[2]) and not fence[3]:
            if has_launch:
                break
            opening = None
        elif opening[3].lower() in _SHELL_LANGUAGES:
            line = line.removeprefix(opening[1])
            if line.startswith("#!") and not has_launch:
                kept.clear()
            kept[number], has_launch = line, has_launch or _is_launch(line)
    return kept if has_launch else {}


def _unfenced(lines: list[str]) -> dict[int, str]:
    """Returns by line number the training command and the lines before it, back to a `#!` or to prose."""
    start = end = next((number for number, line in enumerate(lines) if _is_launch(line)), -1)
    if start < 0:
        return {}
    while start and not lines[start].startswith("#!") and not _is_prose(lines, start - 1):
        start -= 1
    while lines[end].endswith("\\") and end + 1 < len(lines):
        end += 1
    return {number: lines[number] for number in range(start, end + 1)}


def _is_prose(lines: list[str], number: int) -> bool:
    line = lines[number]
    if lines[number + 1].strip() or line[:1] in ("", " ", "\t") or re.search(r"""[=$|;&#"<>]| -""", line):
        return False
    return not _COMMANDS.match(line) and (len(line.split()) > 4 or bool(re.match(r"[A-Z][a-z]", line)))
