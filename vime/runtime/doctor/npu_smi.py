"""Reads the tables of `npu-smi info`, which has no format for programs."""

import re
from dataclasses import dataclass, field


@dataclass
class Chip:
    """A device. An A2 card has one, and an A3 card two."""

    card: int
    index: int  # on its card
    name: str
    health: str
    used_mib: int
    total_mib: int
    processes: list[int] = field(default_factory=list)


# Two lines. The last pair of numbers is the HBM's.
_CHIP = re.compile(
    r"^\| *(\d+) +(\w*[A-Za-z][\w-]*) *\| *([A-Za-z]+) *\|.*\n"
    r"\| *(\d+)(?: +\d+)? *\| *(?:[\w:]+\.\d|NA) *\|.* (\d+) */ *(\d+) *\|",
    re.MULTILINE,
)
_PROCESS = re.compile(r"^\| *(\d+) +(\d+) *\| *(\d+) *\|", re.MULTILINE)
_ROW = re.compile(r"^\| *\d", re.MULTILINE)


def read_chips(text: str) -> list[Chip]:
    """In CANN's order, so that a visible id is a place in this list. Empty unless every row is understood."""
    devices, _, processes = text.partition("Process id")
    chips = {
        (int(card), int(index)): Chip(int(card), int(index), name, health, int(used), int(total))
        for card, name, health, index, used, total in _CHIP.findall(devices)
    }
    if 2 * len(chips) != len(_ROW.findall(devices)):
        return []
    for card, index, pid in _PROCESS.findall(processes):
        if chip := chips.get((int(card), int(index))):
            chip.processes.append(int(pid))
    return [chips[place] for place in sorted(chips)]


def read_driver_version(text: str) -> str | None:
    """npu-smi comes with the driver, and has its version."""
    match = re.search(r"Version: *(\d+\.\d+[\w.]*)", text)
    return match[1] if match else None
