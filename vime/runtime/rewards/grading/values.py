"""Compares expressions by value, with math-verify's parser and its symbolic check.

Its own tolerances are absolute, so they would equate all small values. Here every number is an exact rational,
and math-verify is only asked whether a difference is zero.
"""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import latex2sympy
from math_verify import verify

from vime.runtime.rewards.grading.notation import BRACED, as_number, spelling
from vime.runtime.rewards.grading.units import is_inside_function, is_word

ROUNDED_DIGITS = 6  # a decimal stands for a longer value if it has this many decimal places and significant digits
MAX_DIGITS = 300  # how far a difference is evaluated, to tell it from zero

Expression = Any  # SymPy has no type annotations

_GREEK = "alpha|beta|[gG]amma|[dD]elta|epsilon|zeta|eta|[tT]heta|kappa|[lL]ambda|mu|nu|xi|rho|[sS]igma|tau|[pP]hi|chi"
_LETTER = rf"\\(?:var)?(?:{_GREEK}|[pP]si|[oO]mega|ell|hbar)(?![a-zA-Z])|\\text\{{[a-zA-Z]\}}|[a-zA-Z]"
_DERIVATIVE = r"\\frac\{ ?d ?\w+ ?\}\{ ?d ?\w+ ?\}"
_ACCENTED = rf"\\(?:d?dot|bar|hat|vec|tilde|overline|overrightarrow) ?{BRACED}|\\(?:tri)?angle ?\w+"
_MARKS = r"(?:'|\^\{(?: ?\\prime)+\})*(?:\(\d+\))?"  # as in y' and I(0)
_ATOM = re.compile(
    r"(?P<mixed>(?P<whole>\d+) ?\\frac\{ ?(?P<top>\d+) ?\}\{ ?(?P<bottom>\d+) ?\})|(?P<number>\d*\.?\d+)|"
    rf"(?P<variable>(?![fgh] ?\()(?:{_DERIVATIVE}|{_ACCENTED}|{_LETTER})(?: ?_ ?{BRACED})?{_MARKS})|"
    r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+|\\."
)
_CONSTANTS = {"e": sympy.E, "i": sympy.I}
# The parser would drop or misread these, without an error.
_UNREADABLE = re.compile(r"\\text\{\w\w|\d ?_|\d \d|\\(?:cdots|gcd|lcm|int|\$)|[^ -~]|[;'\"=<>]")


@lru_cache(maxsize=4096)
def expression(text: str) -> Expression | None:
    """The value of a normalized text, or None if it is not one expression."""
    if (number := as_number(text)) is not None:
        return sympy.Rational(*number.as_integer_ratio())
    outside_subscripts = re.sub(rf"(?<!\d)_ ?{BRACED}|\\(?:begin|end)\{{\w+\}}|(?<=[a-zA-Z])'+", "", text)
    runs = re.findall(r"(?<![\\a-zA-Z])[a-zA-Z]+", outside_subscripts)
    if _UNREADABLE.search(outside_subscripts) or any(map(is_word, runs)):
        return None
    shape, atoms = _shape(re.sub(r"\\(sin|cos|tan|cot|sec|csc) ?\^\{-1\}", r"\\arc\1", text))
    if (parsed := _parse(shape)) is None:
        return None
    value = parsed.xreplace({sympy.Symbol(f"v{at}"): atom for at, atom in enumerate(atoms)}).doit()
    if isinstance(value, sympy.MatrixExpr):
        value = value.as_explicit()
    odd_roots = [root for root in value.atoms(sympy.Pow) if root.base == -1 and getattr(root.exp, "q", 0) % 2]
    value = value.xreplace({root: root.base**root.exp.p for root in odd_roots})  # the cube root of -8 is -2
    return None if value.has(sympy.nan, sympy.zoo) else value


def _shape(text: str) -> tuple[str, list[Expression]]:
    """Replaces each number and variable with a placeholder, and returns that text with their values.

    The parser would round decimals, fold case, and read 2(3) as 5 and n(n+1) as a call. It is also slow, and
    many answers have the same shape.
    """
    atoms: list[Expression] = []

    def placeholder(atom: re.Match[str]) -> str:
        if atom["mixed"]:
            whole, part = int(atom["whole"]), sympy.Rational(int(atom["top"]), int(atom["bottom"]))
            atoms.append(whole + part if part < 1 else whole * part)
        elif atom["number"]:
            atoms.append(sympy.Rational(*Decimal(atom[0]).as_integer_ratio()))
        elif atom["variable"]:
            name = re.sub(r"[{}^]|(?<=\\)var", "", spelling(atom[0]).replace(r"\prime", "'"))
            atoms.append(_CONSTANTS.get(name) or sympy.Symbol(name, real=True))
        else:
            return atom[0]
        return rf"\variable{{v{len(atoms) - 1}}}"

    return re.sub(" (?![a-z])", "", _ATOM.sub(placeholder, text)), atoms


@lru_cache(maxsize=4096)
def _parse(shape: str) -> Expression | None:
    try:
        parsed = latex2sympy(shape, convert_degrees=is_inside_function(shape), normalization_config=None)
    except Exception:  # the parser raises plain Exceptions
        return None
    return parsed if isinstance(parsed, sympy.Expr | sympy.MatrixBase) else None


def have_same_value(first: str, second: str) -> bool:
    one, other = expression(first), expression(second)
    if one is None or other is None:
        return False
    return are_identical(one, other) or _rounds_to(one, second) or _rounds_to(other, first)


def are_identical(one: Expression, other: Expression) -> bool:
    if one == other:
        return True
    if one.is_Matrix or other.is_Matrix:
        have_same_shape = one.is_Matrix and other.is_Matrix and one.shape == other.shape
        return have_same_shape and all(map(are_identical, one, other))
    difference = one - other
    variables = sorted(difference.free_symbols, key=str)
    point = {variable: sympy.Rational(13 + 6 * at, 11) for at, variable in enumerate(variables)}
    try:
        # Most wrong answers end here, at a small part of the cost of a symbolic check.
        if difference.xreplace(point).evalf(5, maxn=MAX_DIGITS, strict=True).is_zero is False:
            return False
    except sympy.PrecisionExhausted:
        if not variables and _have_same_digits(one, other):
            return True
    return bool(verify(sympy.S.Zero, difference, timeout_seconds=None))


def _have_same_digits(one: Expression, other: Expression) -> bool:
    """Compares digit by digit. Their difference would also have no digits if only a part of it were zero."""
    first, second = one.evalf(MAX_DIGITS // 2), other.evalf(MAX_DIGITS // 2)
    return bool(abs(first - second) * 10 ** (MAX_DIGITS // 3) < abs(first))


def _rounds_to(exact: Expression, text: str) -> bool:
    """Whether `text` is a long decimal for a value that it cannot hold whole, as 0.333333 is for 1/3."""
    if (number := as_number(text)) is None or exact.is_Matrix or not (exact.is_number and exact.is_real):
        return False
    _, digits, exponent = number.as_tuple()
    places = -int(exponent)
    if min(len("".join(map(str, digits)).rstrip("0")), places) < ROUNDED_DIGITS or (exact * 10**places).is_integer:
        return False
    tolerance = sympy.Rational(10) ** (min(number.adjusted() + 1, 0) - ROUNDED_DIGITS) / 2
    return bool(abs(exact - expression(text)) <= tolerance)


def constant_ratio(one: Expression, other: Expression) -> Expression | None:
    """The number that `other` must be multiplied by to give `one`, if both have variables and there is one."""
    if not one.free_symbols or one.free_symbols != other.free_symbols:
        return None
    ratio = sympy.simplify(one / other)
    return ratio if ratio.is_number and ratio.is_finite and not ratio.is_zero else None
