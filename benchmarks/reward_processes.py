"""How much of their time worker processes spend in a slow reward function, their start included."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import aclosing
from pathlib import Path

from benchmarks.figures import Figure
from vime.runtime.rewards.build import Scorers
from vime.runtime.rollout.hook_args import ArgsWithoutEngines
from vime.runtime.sample import Sample
from vime.runtime.system.hooks import add_python_path
from vime.spec.loading.loader import load

CALLS, SECONDS, PROCESSES = 256, 0.5, 32
FUNCTION = f"import time\n\ndef score(args, sample):\n    time.sleep({SECONDS})\n    return 1\n"


def measure(folder: Path) -> Iterator[Figure]:
    (folder / "slow_reward.py").write_text(FUNCTION)
    add_python_path([str(folder)])
    start = time.monotonic()
    asyncio.run(_score_all())
    work = f"Seconds for {CALLS} reward calls of {SECONDS} s, on {PROCESSES} processes"
    yield Figure.at_most(work, time.monotonic() - start, 6, f"the calls alone take {CALLS * SECONDS / PROCESSES:g}")


async def _score_all() -> None:
    job = load("specs/addition.yaml", [f"reward={{function: slow_reward.score, processes: {PROCESSES}}}"]).job
    async with aclosing(Scorers(args := ArgsWithoutEngines(job))) as scorers:
        sample = Sample(tokens=list(range(8192)), response="word " * 8192)
        await asyncio.gather(*(scorers.of(job.reward).score("a row", args, sample) for _ in range(CALLS)))
