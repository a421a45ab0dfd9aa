"""`test`, `[` and `[[`. A question about a file, or about a hole, has no answer."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vime.importers.shell.values import INTEGER, Status, is_empty, is_known

_ORDERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_BINARY = {*_ORDERS, "=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef"}


class Operand(NamedTuple):
    text: str
    pattern: str | None = None  # in `[[`, where the right of `==` is one


def negate(status: Status) -> Status:
    return None if status is None else not status


def holds(operands: Sequence[Operand], matches: Callable[[str, str], bool]) -> Status:
    texts = [operand.text for operand in operands]
    if len(texts) == 3 and texts[1] in _BINARY:
        return _compare(texts[0], texts[1], operands[2], matches)
    if len(texts) < 2:
        return negate(is_empty("".join(texts)))
    if len(texts) == 2 and texts[0] in ("-z", "-n"):
        return is_empty(texts[1]) if texts[0] == "-z" else negate(is_empty(texts[1]))
    for symbols, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        depth = 0
        for at, text in enumerate(texts[:-1]):
            depth += (text == "(") - (text == ")")
            if at and not depth and text in symbols:
                sides = {holds(operands[:at], matches), holds(operands[at + 1 :], matches)}
                return decisive if decisive in sides else None if None in sides else not decisive
    if texts[0] == "!":
        return negate(holds(operands[1:], matches))
    return holds(operands[1:-1], matches) if (texts[0], texts[-1]) == ("(", ")") else None


def _compare(left: str, symbol: str, right: Operand, matches: Callable[[str, str], bool]) -> Status:
    if not is_known(left + right.text):
        return None
    if symbol in ("=", "==", "!="):
        is_equal = left == right.text if right.pattern is None else matches(left, right.pattern)
        return is_equal != (symbol == "!=")
    if symbol in _ORDERS and all(map(INTEGER.fullmatch, (left, right.text))):
        return bool(_ORDERS[symbol](int(left), int(right.text)))
    return None
