"""Keeps a credential's value out of everything that import prints."""

import re
from collections.abc import Iterable

from vime.importers.shell.values import is_known
from vime.spec.credentials import SECRET_NAME, URL_PASSWORD

_NAME = re.compile(rf"{SECRET_NAME}|(?:\w*_)?(?:WANDB|SWANLAB|AUTH|API|LICENSE)_?KEY|\w*CREDENTIALS?", re.IGNORECASE)
_NOT_SECRET = re.compile(r"(?:\w*_)?(?:BOS|EOS|PAD|STOP|MAX|MIN|PER|NUM|DROP)_TOKEN", re.IGNORECASE)
# As a name's value inside a longer text: JSON, a query string or a header.
_INLINE = re.compile(
    r"""\b([\w-]{0,40}(?:key|token|secret|password|passwd))["']?\s?[:=]\s?["']?([^\s"'&,}]+)|Bearer +([^\s"']+)""",
    re.ASCII | re.IGNORECASE,
)
_MAX_VALUES = 50


def is_credential(name: str) -> bool:
    """For a variable, a flag or a dotted key."""
    name = re.sub(r"\W", "_", name[-80:]).strip("_")
    return bool(_NAME.fullmatch(name)) and not _NOT_SECRET.fullmatch(name)


def without_credentials(text: str, named_values: Iterable[str], hide: str) -> str:
    """`hide` stands for those that are known by their name, and for those that show what they are."""

    def inline(match: re.Match[str]) -> str:
        is_hidden = match[3] or is_credential(match[1])
        return match[0].removesuffix(match[3] or match[2]) + hide if is_hidden else match[0]

    for value in named_values:
        text = text.replace(value, hide)
    return re.sub(URL_PASSWORD, hide, _INLINE.sub(inline, text))


def credentials_among(assignments: Iterable[tuple[str, str]]) -> list[str]:
    """Their values, the longest first. A very short value would also match what is no credential."""
    found = (value for name, value in assignments if len(value) > 5 and is_known(value) and is_credential(name))
    return sorted(dict.fromkeys(found), key=len, reverse=True)[:_MAX_VALUES]
