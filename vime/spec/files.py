"""Reading the small text files that a spec is made of."""

import codecs
import os

from vime.spec.findings import Position, refusal

MAX_BYTES = 1 << 20


def read_text(path: str, named_at: Position) -> str:
    """The text of `path`. If it cannot be opened, the finding points to where it was named."""
    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = "it is a folder" if os.path.isdir(path) else getattr(error, "strerror", error)
        hint = "give a file's path; in a spec, it counts from the file that names it"
        raise refusal(named_at, "unreadable-file", f"cannot read {path}: {cause}", hint) from None
    if len(raw) > MAX_BYTES:
        raise refusal(Position(path), "spec-too-large", f"{path} is larger than 1 MiB", "is it a spec?")
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        position = Position(path, raw.count(b"\n", 0, error.start) + 1)
        raise refusal(position, "unreadable-file", f"{path} is not UTF-8 text", "save it as UTF-8") from None
