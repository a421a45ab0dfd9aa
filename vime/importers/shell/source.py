"""Reads a script, and parses it into statements with tree-sitter."""

import os
import re
import stat
import time
from dataclasses import dataclass
from functools import cache, reduce
from pathlib import Path

import tree_sitter_bash
from tree_sitter import Language, Node, Parser, Point

from vime.importers.shell.values import ScriptError

MAX_BYTES = 256 << 10
_PARSE_SECONDS = 0.5
# tree-sitter takes an escaped blank for a blank, and brackets in arithmetic for subshells. It is shown neither;
# words are read from the text, and not from its copy.
_OPERANDS = r"""[^()\n`'";\\]"""
_ARITHMETIC = reduce(lambda inner, _: rf"(?:{_OPERANDS}|(?<!\$)\({inner}\))*+", range(6), f"{_OPERANDS}*+")
_MISREAD = re.compile(rf"\\.|\$?\(\({_ARITHMETIC}\)\)")


@dataclass(frozen=True, eq=False)
class ParsedScript:
    name: str
    text: str  # a character for each byte, so that tree-sitter's offsets index it
    root: Node

    @classmethod
    def parse(cls, name: str, text: str) -> "ParsedScript":
        # The empty lines end a last command that has a backslash after it.
        text += "\n\n"
        raw = _MISREAD.sub(_masked, text).encode("latin-1")
        deadline = time.process_time() + _PARSE_SECONDS

        def read(offset: int, _: Point) -> bytes:
            # Recovery from errors can take quadratic time. An early end of the text stops it.
            return raw[offset : offset + 256] if time.process_time() < deadline else b""

        root = Parser(_bash()).parse(read).root_node
        if time.process_time() >= deadline:
            raise ScriptError(f"{name} takes too long to parse; check it with `bash -n`")
        return cls(name, text, root)

    def place(self, offset: int) -> str:
        line = self.text.count("\n", 0, offset) + 1
        return f"{self.name}:{line}"


def _masked(match: re.Match[str]) -> str:
    text = match[0]
    if text.startswith("(("):
        return f"(({'_' * (len(text) - 4)}))"
    return "_" * len(text) if text[0] == "$" or text[1] in " \t" else text


def read_script(path: Path) -> str:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # a pipe or a device might never end
            raise ScriptError(f"{path} is not a regular file; give a launch script")
        with open(path, "rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ScriptError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if len(raw) > MAX_BYTES or b"\0" in raw:
        raise ScriptError(f"{path} is not text of at most {MAX_BYTES >> 10} KiB; give a launch script")
    return raw.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").decode("latin-1")


@cache
def _bash() -> Language:
    return Language(tree_sitter_bash.language())
