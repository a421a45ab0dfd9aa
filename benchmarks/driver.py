"""The driver's own time and memory in large steps. The engines and the ranks are stand-ins that compute nothing."""

import asyncio
import json
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from aiohttp import web

from benchmarks.figures import Figure, in_new_process, watch_memory
from benchmarks.in_process import LOG_PROB, StandInTrainer, run_in_process
from benchmarks.runs import ADDITION
from vime.runtime.driver.inputs import Inputs
from vime.runtime.engines.pool import EnginePool
from vime.runtime.engines.replies import GENERATE, encode_choice
from vime.runtime.output.metrics import read_metrics
from vime.runtime.output.paths import Output
from vime.runtime.system.network import free_port_block
from vime.runtime.system.processes import collect_rarely
from vime.runtime.transports.endpoint import Endpoint
from vime.spec.job_file import JobFile
from vime.spec.loading.loader import load

NUM_ENGINES, SAMPLES, RESPONSE_TOKENS = 16, 4096, 8192
TOKENS_PER_SECOND = 1e6  # of all engines together: 25 times the pace of the simulated cluster


class Cost(NamedTuple):
    microseconds: float  # of CPU time, for each token of the job
    num_bytes: float  # at the peak, for each token of one step


def measure(folder: Path) -> Iterator[Figure]:
    for num_samples, num_steps in (SAMPLES, 2), (10 * SAMPLES, 1):
        cost = asyncio.run(cost_of_job(folder / str(num_samples), num_samples, {"train.steps": num_steps}))
        work, basis = f"at {num_samples:,} samples", f"{num_samples * RESPONSE_TOKENS / 1e6:.0f} M tokens a step"
        yield Figure.at_most(f"Driver's bytes a token, {work}", cost.num_bytes, 24, basis)
        yield Figure.at_most(f"Driver's µs a token, {work}", cost.microseconds, 0.7, basis)
        if num_steps > 1:
            yield _rollouts_figure(Output(folder / str(num_samples) / "addition"))
    changes = {"train.steps": 2, "train.overlap": "true", "checkpoint": "{every: 1}"}
    cost = asyncio.run(cost_of_job(folder / "overlap", SAMPLES, changes))
    measured = f"{cost.num_bytes / 2:.1f} bytes for each token of its two steps, {cost.microseconds:.2f} µs"
    yield Figure(f"The driver at {SAMPLES:,} samples, with `overlap: true` and checkpoints", measured)


def _rollouts_figure(output: Output) -> Figure:
    last = read_metrics(output.metrics)[-1]
    waited, seconds = last["save_rollouts_seconds"], last["step_seconds"]
    basis = f"{waited:.2f} s of {seconds:.0f} s"
    return Figure.at_most("Percent of a step that waits for rollouts to be saved", 100 * waited / seconds, 1, basis)


async def cost_of_job(folder: Path, num_samples: int, changes: dict[str, Any]) -> Cost:
    folder.mkdir()
    rows = ({"prompt": f"What is {n} + {n}?", "label": 2 * n} for n in range(num_samples // 8))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {
        "output_root": folder,
        "data.path": folder / "rows.jsonl",
        "reward": "math",
        "cluster.devices_per_node": 9,
        "rollout.prompts_per_step": num_samples // 8,
        "rollout.max_response_tokens": RESPONSE_TOKENS,
        "algorithm.entropy_coef": 0.001,  # or these responses, which all score 0, would be skipped
        "train.devices": 8,
        "train.max_tokens_per_device": 16_384,
        "checkpoint": "false",
    }
    compiled = JobFile.of(load(ADDITION, [f"{key}={value}" for key, value in (settings | changes).items()]).job)
    port, runner = free_port_block(), web.AppRunner(_Engines().application)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", port, backlog=8192).start()
        seconds, num_bytes = await asyncio.to_thread(in_new_process, _drive, compiled, port)
    finally:
        await runner.cleanup()
    num_tokens = num_samples * RESPONSE_TOKENS
    return Cost(1e6 * seconds / num_tokens / changes["train.steps"], num_bytes / num_tokens)


def _drive(compiled: JobFile, port: int) -> tuple[float, int]:
    collect_rarely()  # as the driver does
    engines = EnginePool([Endpoint(f"engine {index}", "127.0.0.1", port, "") for index in range(NUM_ENGINES)])
    inputs = Inputs.load(compiled.job)
    growth, start = watch_memory(), time.process_time()
    asyncio.run(run_in_process(compiled, inputs, StandInTrainer(), engines))
    return time.process_time() - start, growth()


class _Engines:
    """One HTTP server for all engines. It replies with random tokens, at a steady pace."""

    def __init__(self) -> None:
        self.application, self.free_at = web.Application(), 0.0
        self.application.router.add_post(GENERATE, self.generate)
        self.application.router.add_post("/{route:.*}", self.acknowledge)
        self.responses = [random.Random(seed).choices(range(3, 49_000), k=RESPONSE_TOKENS) for seed in range(64)]

    async def generate(self, request: web.Request) -> web.Response:
        tokens = random.choice(self.responses)[: (await request.json())["sampling_params"]["max_tokens"]]
        self.free_at = max(self.free_at, time.monotonic()) + len(tokens) / TOKENS_PER_SECOND
        await asyncio.sleep(self.free_at - time.monotonic())
        return web.json_response({"choices": [encode_choice(tokens, [LOG_PROB] * len(tokens), "length")]})

    async def acknowledge(self, request: web.Request) -> web.Response:
        return web.Response()
