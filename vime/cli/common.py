"""What the commands share."""

import argparse
from importlib.util import find_spec

_MODULES_OF_EXTRA = {
    "runtime": ("ray", "torch", "transformers", "aiohttp"),
    "import": ("tree_sitter", "tree_sitter_bash"),
}


class CommandError(Exception):
    """A user's mistake. It is printed without a traceback."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        dest="overrides",
        action="append",
        default=[],
        type=_override,
        metavar="KEY=VALUE",
        help="change a value, by its dotted key; the value is YAML (repeatable)",
    )


def _override(text: str) -> str:
    if "=" not in text:
        raise argparse.ArgumentTypeError(f"{text!r} has no `=`; write it as train.steps=10")
    return text


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def require_extra(extra: str) -> None:
    if missing := [name for name in _MODULES_OF_EXTRA[extra] if find_spec(name) is None]:
        raise CommandError(
            f"this command needs vime[{extra}] (missing: {', '.join(missing)}); "
            f"in a checkout of vime, run: pip install '.[{extra}]'"
        )
