"""Finds the credentials in a script and masks them, so that neither the spec nor the report prints one."""

from collections.abc import Iterable

from vime.importers.shell.values import hole, is_known
from vime.spec.credentials import may_be_credential, replaced, suspicion_of
from vime.spec.loading.placeholders import CREDENTIAL

_MAX_VALUES = 50


def is_credential_name(name: str) -> bool:
    """Whether the name of a variable, flag or dotted key suggests a credential, whatever its value is."""
    return suspicion_of(name) in ("certain", "likely")


def without_credentials(text: str, named_values: Iterable[str]) -> str:
    """Masks the named values, and every credential that is recognised by its form."""
    mask = hole(CREDENTIAL)
    for value in named_values:
        text = text.replace(value, mask)
    return replaced(text, lambda secret: mask, _is_known_credential)


def credentials_among(assignments: Iterable[tuple[str, str]]) -> list[str]:
    """Returns the credentials' values, longest first. Very short ones are left out, as they match other text."""
    found = (value for name, value in assignments if len(value) > 5 and _is_known_credential(name, value))
    return sorted(dict.fromkeys(found), key=len, reverse=True)[:_MAX_VALUES]


def _is_known_credential(name: str, value: str) -> bool:
    return is_known(value) and may_be_credential(name, value)
