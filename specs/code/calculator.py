"""A tool. The model is shown its name, its docstring and its parameters' types."""

import operator
from typing import Literal

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(left: float, operation: Literal["+", "-", "*", "/"], right: float) -> str:
    """Computes one operation on two numbers.

    Args:
        left: The first number.
        operation: What to do with them.
        right: The second number.
    """
    return f"{_OPERATIONS[operation](left, right):.12g}"
