"""Rewards that only compare text."""

import re
from decimal import Decimal

# A minus sign counts only where it cannot be a subtraction or a hyphen.
_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)", re.ASCII
)


def last_number(response: str, label: object) -> float:
    expected = Decimal(str(label)) if isinstance(label, float) else _last_number(str(label))
    if expected is None:
        raise ValueError(f"the label {label!r} holds no number")
    return float(_last_number(response) == expected)


def exact(response: str, label: object) -> float:
    return float(response.strip() == str(label).strip())


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text.replace("−", "-"))
    return Decimal(numbers[-1].replace(",", "")) if numbers else None
