"""The commands by which a script asks what hardware it is on, and their answers on a node with NPUs or without."""

import re
from typing import NamedTuple

from vime.importers.shell.values import hole

_PYTHON, _LOOKUP = r"(?:.* )?\S*python[\d.]* ", r"(?:(?:command -v|which|type|hash) )?(?:\S*/)?"


class Answer(NamedTuple):
    status: bool
    output: str = ""


_ABSENT, _LISTING = Answer(False), Answer(True, hole("the output of a probe for devices"))
# A pattern for the command with its here-document, then the answers with NPUs and without.
_PROBES = [
    (rf"{_PYTHON}-c import (?:torch[,;] ?(?:import )?)?torch_npu;?", Answer(True), _ABSENT),
    (
        rf"{_PYTHON}-c? from verl\.utils\.device import get_device_name\W+print\(get_device_name\(\)\)",
        Answer(True, "npu\n"),
        Answer(True, "cpu\n"),
    ),
    (r"(?:\S*python[\d.]* -m )?pip3? show (?:-q )?torch[-_]npu", _LISTING, _ABSENT),
    (rf"{_LOOKUP}npu-smi(?: info.*)?", _LISTING, _ABSENT),
    (rf"{_LOOKUP}(?:nvidia|rocm)-smi(?: .*)?", _ABSENT, _ABSENT),
    (r"(?:ls|test -[cdef]) (?:/dev/davinci(?:0|_manager)|/usr/local/Ascend/?)", _LISTING, _ABSENT),
]


def answer(words: list[str], has_npus: bool | None) -> Answer | None:
    """Returns the answer to a probe. None for any other command, or if the hardware is not known."""
    if has_npus is None or sum(map(len, words)) > 300:
        return None
    command = " ".join(" ".join(words).split())
    answers = (
        with_npus if has_npus else without for text, with_npus, without in _PROBES if re.fullmatch(text, command)
    )
    return next(answers, None)
