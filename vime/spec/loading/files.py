"""Reads the small text files of a spec."""

import json
import os
import re

from vime.spec.findings import Position, spec_error

MAX_BYTES = 1 << 20

_LINE_BREAK = re.compile("\r\n|[\r\n\x85\u2028\u2029]")


def split_lines(text: str) -> list[str]:
    """Splits text at YAML's line breaks."""
    return _LINE_BREAK.split(text)


def beside(file: str, name: str) -> str:
    """Resolves `name` relative to the folder of `file`."""
    folder = os.path.dirname(file)
    path = os.path.join(folder, name)
    # `..` may only be folded where no link is involved.
    is_same = "\0" not in path and os.path.realpath(path) == os.path.realpath(os.path.normpath(path))
    return os.path.normpath(path) if is_same else path


def read_text(path: str, named_at: Position, key: str = "") -> str:
    """Reads a text file. If it cannot be opened, the finding points to `named_at`."""
    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = "it is a folder" if os.path.isdir(path) else getattr(error, "strerror", error)
        hint = "give a file's path" + (", relative to the file that names it" if key else "")
        if os.path.isdir(path) and not key:
            hint = f"name the specs in it: {os.path.join(path, '*.yaml')}"
        raise spec_error(named_at, "unreadable-file", f"cannot read {path}: {cause}", hint, key) from None
    if len(raw) > MAX_BYTES:
        hint = "check that this is the file you meant"
        raise spec_error(Position(path), "spec-too-large", f"{path} is larger than 1 MiB", hint, key)
    encoding = json.detect_encoding(raw)  # UTF-8, UTF-16 or UTF-32, which YAML tells apart as JSON does
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        position = Position(path, len(split_lines(raw[: error.start].decode(encoding, "replace"))))
        message = f"{path} is not UTF-8 text"
        raise spec_error(position, "unreadable-file", message, "save it as UTF-8", key) from None
