"""Finds the answer in a response, and in a label. A label that holds none raises ValueError."""

import math
import re
from decimal import Decimal

DAPO_TAIL = 300  # characters

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
# A minus sign counts only where it cannot be a subtraction or a hyphen.
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?(?:{_DIGITS}|(?<![\w.])\.\d+)", re.ASCII)
_AFTER_HASHES = re.compile(rf"####[ *\\$]{{0,8}}(-?)\\?\$?((?:{_DIGITS}|\.\d+)(?:/\d+)?)", re.ASCII)
_ANSWER_LINE = re.compile(r"answer[ *]*[:：][\s*]*([^\n]+)", re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
# One word, unless it changes the value.
_UNIT = re.compile(r"(?:\\?%| (?!.*(?:illion|thousand|hundred|dozen|squared|cubed))[a-z]{4,})$")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)


def last_boxed(text: str) -> str | None:
    """A last box that was cut off is no answer, whatever came before it."""
    if not (boxes := list(_BOX.finditer(text))):
        return None
    start, depth = boxes[-1].end(), 0
    if not text.startswith("{", start):
        bare = re.match(r"[^\s$]+(?=\s*\$)", text[start:])  # $\boxed 5$
        return bare[0] if bare else None
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start + 1 : brace.start()].strip() or None
    return None


def boxed_after_thinking(response: str) -> str | None:
    marker = next((marker for marker in ("</think>", "###Response") if marker in response), None)
    return last_boxed(response.rpartition(marker)[2]) if marker else None


def answer_line(response: str) -> str | None:
    lines = _ANSWER_LINE.findall(response[-DAPO_TAIL:])
    return (last_boxed(lines[-1]) or lines[-1].strip().rstrip("*. ") or None) if lines else None


def after_hashes_or_boxed(response: str) -> str | None:
    """Whichever comes last, since `#### 2. Add them` may be a heading."""
    if not (found := list(_AFTER_HASHES.finditer(response := response.replace("−", "-")))):
        return last_boxed(response)
    return last_boxed(response[found[-1].end() :]) or "".join(found[-1].groups())


def last_number(text: str) -> str | None:
    numbers = _NUMBER.findall(text.replace("−", "-"))
    return numbers[-1] if numbers else None


def as_number(answer: str) -> Decimal | None:
    """If it is a plain number, and nothing else."""
    text = re.sub(r"\{,\}|,\\!", ",", answer.replace("−", "-")).strip()
    text = re.sub(r"(?<=\d)(?:\\,|\\ |\s)(?=\d{3}(?!\d))", ",", text)
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) else None


def without_unit(answer: str) -> str:
    """For those that math-verify keeps: 25\\% answers "what percent?" with 25."""
    return _UNIT.sub("", answer) if len(answer) < 100 else answer


def text_label(label: object) -> str:
    if isinstance(label, list):
        raise ValueError("is a list; add .0 to label_key to take its first item")
    if isinstance(label, dict):
        raise ValueError(f"is a map; add one of its keys to label_key, such as .{next(iter(label), 'key')}")
    if isinstance(label, float | Decimal):
        if not math.isfinite(label):
            raise ValueError("is not a finite number")
        # A column of numbers is often saved as floats, and 72.0 was 72.
        return str(int(label)) if label == int(label) else f"{Decimal(str(label)):f}"
    if not isinstance(label, str | int):
        raise ValueError("is neither text nor a number")
    if not (text := str(label).strip()):
        raise ValueError("is empty")
    return text


def math_label(label: object) -> str:
    """A worked solution stands for the answer that it ends with."""
    text = text_label(label)
    if "####" in text:
        text = text_label(text.rpartition("####")[2])
    if re.match(r"""\[\s*["']""", text):
        raise ValueError("is a list saved as text; add .0 to label_key to take its first item")
    if _BOX.search(text):
        return text_label(last_boxed(text) or "")
    if "\n" in text and len(re.findall(r"(?<![\\\w{])[a-zA-Z]{3,}\s", text)) > 8:
        raise ValueError("looks like a worked solution, but has no \\boxed{} or #### answer")
    return text


def number_label(label: object) -> str:
    if (number := as_number(math_label(label).removeprefix("\\").removeprefix("$"))) is None:
        raise ValueError("is not a plain number; `math` reads other answers")
    return f"{number:f}"


def last_number_label(label: object) -> str:
    text = text_label(label)
    if (number := last_number(text)) is None:
        raise ValueError("holds no number")
    if re.search(r"\d\s*/\s*\d+\W*$|\\[dt]?frac|\d[eE][-+]?\d+$|^-?\d+,\d{1,2}$", text.rpartition("####")[2]):
        raise ValueError(f"would be read as {number}; write it as a decimal, or use `math`")
    return number
