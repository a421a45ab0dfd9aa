"""How much of their time worker processes spend in a slow reward function, their start included."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import aclosing
from pathlib import Path
from typing import Any

from benchmarks.figures import Figure
from vime.runtime.rewards.build import Scorers
from vime.runtime.rollout.hook_args import ArgsWithoutEngines
from vime.runtime.sample import Sample
from vime.spec.loading.loader import load

CALLS, SECONDS, PROCESSES = 256, 0.5, 32


def score(args: Any, sample: Sample) -> float:
    time.sleep(SECONDS)
    return 1.0


def measure(folder: Path) -> Iterator[Figure]:
    start = time.monotonic()
    asyncio.run(_score_all())
    work = f"Seconds for {CALLS} reward calls of {SECONDS} s, on {PROCESSES} processes"
    yield Figure.at_most(work, time.monotonic() - start, 6, f"the calls alone take {CALLS * SECONDS / PROCESSES:g}")


async def _score_all() -> None:
    job = load("specs/addition.yaml", [f"reward={{function: {__name__}.score, processes: {PROCESSES}}}"]).job
    async with aclosing(Scorers(args := ArgsWithoutEngines(job))) as scorers:
        sample = Sample(tokens=list(range(8192)), response="word " * 8192)
        await asyncio.gather(*(scorers.of(job.reward).score("a row", args, sample) for _ in range(CALLS)))
