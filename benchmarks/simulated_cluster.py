"""The real loop, scheduler and router on a simulated cluster with long-tailed responses, in virtual time."""

import asyncio
import heapq
import json
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.figures import Figure
from benchmarks.in_process import LOG_PROB, StandInTrainer, VirtualTimeLoop, run_in_process, with_reward
from benchmarks.runs import ADDITION
from vime.runtime.driver.inputs import Inputs
from vime.runtime.engines.pool import Completion, EnginePool
from vime.runtime.output.metrics import read_metrics
from vime.runtime.output.paths import Output
from vime.runtime.system.hooks import Hook
from vime.runtime.transports.endpoint import Endpoint
from vime.spec.job_file import JobFile
from vime.spec.loading.loader import load

NUM_ENGINES, MAX_REQUESTS = 16, 128
STEP_SECONDS, SECONDS_PER_REQUEST = 0.020, 0.00025  # of one decoding step
PROMPTS, SAMPLES = 512, 8
MEDIAN_TOKENS, MAX_TOKENS = 2000, 16_384
TRAIN_SECONDS = 300
STEADY_STEPS = {0: 4, 1: 4, 4: 20}  # by train.overlap


def measure(folder: Path) -> Iterator[Figure]:
    limit = engines_limit()
    seconds = {
        overlap: steady_step(folder / str(overlap), overlap, count)[0] for overlap, count in STEADY_STEPS.items()
    }
    basis = f"{seconds[4]:.0f} s, {limit:.0f} s"
    yield Figure.at_most("A steady step with `overlap: 4` over the engines' limit", seconds[4] / limit, 1.1, basis)
    yield Figure("A steady step without overlap, and with `overlap: 1`", f"{seconds[0]:.0f} s, {seconds[1]:.0f} s")


def engines_limit() -> float:
    """The seconds that full engines need for one step's samples."""
    mean_tokens = fmean(map(_length, range(200_000)))
    return PROMPTS * SAMPLES * mean_tokens / (NUM_ENGINES * MAX_REQUESTS) * _step_seconds(MAX_REQUESTS)


def steady_step(folder: Path, overlap: int, num_steady: int, flat_share: float = 0) -> tuple[float, float]:
    """The mean seconds of a step while the pipeline neither fills nor drains, and the share of requests not needed.

    With a `flat_share`, the job has dynamic sampling.
    """
    folder.mkdir(parents=True)
    rows = ({"prompt": f"What is {n} + {n}?", "label": 2 * n} for n in range(8 * PROMPTS))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    margin = overlap + 1
    changes = {
        "output_root": folder,
        "data.path": folder / "rows.jsonl",
        "rollout.prompts_per_step": PROMPTS,
        "rollout.samples_per_prompt": SAMPLES,
        "train.steps": num_steady + 2 * margin,
        "train.overlap": overlap,
        "algorithm.dynamic_sampling": bool(flat_share),
        "checkpoint": "false",
        "save_rollouts": "false",
    }
    compiled = JobFile.of(load(ADDITION, [f"{key}={value}" for key, value in changes.items()]).job)
    is_flat = [random.Random(row).random() < flat_share for row in range(8 * PROMPTS)]
    reward = Hook("a made-up reward", lambda _, sample: is_flat[sample.label // 2] or sample.index % 2, True)
    inputs, cluster = with_reward(Inputs.load(compiled.job), reward), _Cluster()
    ends: list[float] = []
    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        trainer, listeners = StandInTrainer(TRAIN_SECONDS), [lambda *_: ends.append(runner.get_loop().time())]
        runner.run(run_in_process(compiled, inputs, trainer, cluster, listeners=listeners))
    lines = read_metrics(Output.of(compiled.job).metrics)
    needed = sum(PROMPTS * SAMPLES / (1 - line.get("filtered_groups", 0)) for line in lines)
    return (ends[margin - 1 + num_steady] - ends[margin - 1]) / num_steady, 1 - needed / cluster.num_requests


def _length(seed: int) -> int:
    return min(math.ceil(random.Random(seed).lognormvariate(math.log(MEDIAN_TOKENS), 1)), MAX_TOKENS)


def _step_seconds(num_requests: int) -> float:
    return STEP_SECONDS + SECONDS_PER_REQUEST * num_requests


@dataclass
class _Engine:
    """Continuous batching: every running request gains one token in each decoding step."""

    slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MAX_REQUESTS))
    running: list[tuple[float, int, asyncio.Event]] = field(default_factory=list)  # by the step at which each ends
    num_steps: float = 0
    counted_at: float = 0
    timer: asyncio.TimerHandle | None = None
    arrivals: Iterator[int] = field(default_factory=count)

    async def decode(self, num_tokens: int) -> None:
        async with self.slots:
            self._advance()
            request = (self.num_steps + num_tokens, next(self.arrivals), done := asyncio.Event())
            heapq.heappush(self.running, request)
            self._plan()
            try:
                await done.wait()
            finally:
                if not done.is_set():  # cancelled
                    self._advance()
                    self.running.remove(request)
                    heapq.heapify(self.running)
                    self._plan()

    def _advance(self) -> None:
        now = asyncio.get_running_loop().time()
        self.num_steps += (now - self.counted_at) / _step_seconds(len(self.running))
        self.counted_at = now

    def _plan(self) -> None:
        if self.timer:
            self.timer.cancel()
        if self.running:
            seconds = (self.running[0][0] - self.num_steps) * _step_seconds(len(self.running))
            self.timer = asyncio.get_running_loop().call_later(seconds, self._finish_one)

    def _finish_one(self) -> None:
        self._advance()
        heapq.heappop(self.running)[2].set()
        self._plan()


class _Cluster(EnginePool):
    def __init__(self) -> None:
        super().__init__([Endpoint(f"engine {index}", "", 0, "") for index in range(NUM_ENGINES)], MAX_REQUESTS)
        self.engines = {endpoint.name: _Engine() for endpoint in self.endpoints}
        self.num_requests = 0

    async def generate_on(self, engine: Endpoint, prompt: list[int], sampling: Mapping[str, Any]) -> Completion:
        """Only the time follows the response's length. One token stands for all of them."""
        self.num_requests += "top_p" in sampling  # the check at the start has none
        await self.engines[engine.name].decode(_length(sampling["seed"]))
        return Completion([5], [LOG_PROB], is_truncated=False)

    async def _post(self, engine: Endpoint, route: str, body: Any) -> None:
        """A weight update takes no time."""
