"""Evaluates `test`, `[`, `[[` and a few programs such as `echo`. None is an unknown result, as for a file test."""

import operator
import posixpath
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vime.importers.shell.values import INTEGER, Status, is_empty, is_known
from vime.importers.shell.words import unescape

_MAX_SEQUENCE = 10_000

_ORDERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_BINARY = {*_ORDERS, "=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef"}


def _echo(arguments: list[str]) -> str | None:
    if arguments[:1] == ["-n"]:
        text = _echo(arguments[1:])
        return text and text.removesuffix("\n")
    return None if arguments and re.fullmatch("-[neE]+", arguments[0]) else " ".join(arguments) + "\n"


def printf(arguments: list[str]) -> str | None:
    if not arguments or not is_known(arguments[0]) or len(arguments[0]) * len(arguments) > 1 << 20:
        return None
    pieces, values, printed = re.split("(%.?)", arguments[0]), arguments[:0:-1], []
    while True:
        num_before = len(values)
        for at, piece in enumerate(pieces):
            if at % 2 == 0 or piece == "%%":
                printed.append("%" if at % 2 else unescape(piece))
                continue
            printed.append(values.pop() if values else "0" * (piece == "%d"))
            if piece != "%s" and not (piece == "%d" and INTEGER.fullmatch(printed[-1])):
                return None
        if len(values) in (0, num_before):
            return "".join(printed)


def _operands(arguments: list[str], *options: str) -> list[str]:
    return [word for word in arguments if word not in ("--", *options)]


def _dirname(arguments: list[str]) -> str | None:
    paths = _operands(arguments)
    if len(paths) != 1:
        return None
    folder, name = posixpath.split(paths[0].rstrip("/") or paths[0][:1])
    return f"{folder or '.'}\n" if is_known(name) else f"{paths[0]}/..\n"


def _basename(arguments: list[str]) -> str | None:
    path, *suffix = _operands(arguments) or ["-"]
    name = posixpath.basename(path.rstrip("/")) or path[:1]
    if path.startswith("-") or suffix[1:] or not is_known(name + "".join(suffix)):
        return None
    return f"{name.removesuffix(''.join(suffix)) or name}\n"


def _real_path(arguments: list[str]) -> str | None:
    """Evaluates realpath only for the script's own path, whose links were resolved when it was opened."""
    paths = _operands(arguments, "-f", "-e", "-m")
    return f"{paths[0]}\n" if len(paths) == 1 and not is_known(paths[0]) else None


def _seq(arguments: list[str]) -> str | None:
    if not 1 <= len(arguments) <= 3 or not all(map(INTEGER.fullmatch, arguments)):
        return None
    *before, last = map(int, arguments)
    first, step = [*before, 1, 1][:2]
    if not step or (last - first) // step > _MAX_SEQUENCE:
        return None
    return "".join(f"{number}\n" for number in range(first, last + (1 if step > 0 else -1), step))


PROGRAMS: dict[str, Callable[[list[str]], str | None]] = {
    "echo": _echo,
    "printf": printf,
    "dirname": _dirname,
    "basename": _basename,
    "readlink": _real_path,
    "realpath": _real_path,
    "seq": _seq,
}


class Operand(NamedTuple):
    text: str
    pattern: str | None = None  # in `[[`, where the right of `==` is one


def negate(status: Status) -> Status:
    return None if status is None else not status


def holds(operands: Sequence[Operand], matches: Callable[[str, str], bool]) -> Status:
    """Evaluates the condition of `test`, `[` or `[[`."""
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
