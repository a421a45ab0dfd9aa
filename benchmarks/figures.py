"""What a benchmark reports, and the table that they make together."""

import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, Self, TypeVar

from vime.runtime.devices.cpu.memory import take_peak_memory

T = TypeVar("T")


class Figure(NamedTuple):
    work: str
    measured: str
    target: str = ""

    @classmethod
    def at_least(cls, work: str, ratio: float, target: float, basis: str) -> Self:
        return cls(work, f"**{ratio:.2f}** ({basis})", f"at least {target:g}: {_verdict(ratio >= target)}")

    @classmethod
    def at_most(cls, work: str, ratio: float, target: float, basis: str) -> Self:
        return cls(work, f"**{ratio:.3g}** ({basis})", f"at most {target:g}: {_verdict(ratio <= target)}")


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def table(figures: Iterable[Figure]) -> str:
    rows = [("Work", "Measured", "Target"), ("---",) * 3, *figures]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def watch_memory() -> Callable[[], int]:
    """The function that it returns gives this process's peak since now, above its size now."""
    take_peak_memory()
    before = take_peak_memory()
    return lambda: take_peak_memory() - before


def in_new_process(function: Callable[..., T], *args: Any) -> T:
    """So that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()
