"""The real driver in one process and in virtual time, on a trainer and engines that record what happens to them.

A model's weights are the list of the steps that it was trained on, and each token is the number of those steps.
"""

import asyncio
import json
from dataclasses import dataclass, field

from benchmarks.in_process import LOG_PROB, StandInTrainer, VirtualTimeLoop, run_in_process, with_reward
from tests.support.rollouts import job_on
from vime.runtime.driver.inputs import Inputs
from vime.runtime.engines.pool import Completion, EnginePool
from vime.runtime.output.metrics import read_metrics
from vime.runtime.output.paths import Output
from vime.runtime.system.errors import CrashError
from vime.runtime.system.hooks import Hook
from vime.runtime.transports.endpoint import Endpoint
from vime.spec.job_file import JobFile

FIRST_TOKEN = 10  # of weights that no step has changed
ROWS = [{"prompt": f"{n}+1=", "label": n} for n in range(40)]
KEYS = {
    "rollout.prompts_per_step": 2,
    "rollout.samples_per_prompt": 2,
    "rollout.max_response_tokens": 3,
    "data.shuffle": False,
    "train.steps": 6,
    "algorithm.entropy_coef": 0.1,  # so that every sample reaches the trainer
    "checkpoint": {"every": 2},
    "save_rollouts": False,  # its thread has a real clock
}


@dataclass
class Cluster:
    """One start of a job. `on` is awaited with each event, and may sleep, raise or ask for a stop."""

    on: object = None
    events: list = field(default_factory=list)
    stop: asyncio.Event = field(default_factory=asyncio.Event)
    weights: list = field(default_factory=list)  # the trainer's: for each step, its samples' (row, versions)
    task: asyncio.Task | None = None  # the job's, which is cancelled when an engine dies
    engine_version: int = -1
    is_generating: asyncio.Event = field(default_factory=asyncio.Event)

    async def happen(self, *event):
        self.events.append(event)
        if self.on:
            await self.on(self, *event)

    def named(self, *names):
        return [event for event in self.events if event[0] in names]


class Trainer(StandInTrainer):
    def __init__(self, cluster, tokenizer):
        super().__init__()
        self.cluster, self.tokenizer = cluster, tokenizer

    async def start(self, checkpoint):
        self.cluster.weights = json.loads((checkpoint / "weights.json").read_text()) if checkpoint else []

    async def update(self, shares, lr):
        await self.cluster.happen("train", len(self.cluster.weights) + 1)
        sequences = [sequence for share in shares for batch in share for sequence in batch]
        rows = [row_of(self.tokenizer, sequence.prompt) for sequence in sequences]
        versions = [(sequence.response - FIRST_TOKEN).tolist() for sequence in sequences]
        self.cluster.weights.append(sorted(map(list, zip(rows, versions, strict=True))))
        return await super().update(shares, lr)

    async def send_weights(self):
        await self.cluster.happen("send", len(self.cluster.weights))
        self.cluster.engine_version = len(self.cluster.weights)

    async def keep_on_device(self, what):
        await self.cluster.happen("keep", what)

    async def save(self, checkpoint):
        """It runs in the saver's thread."""
        (checkpoint / "half-written").touch()
        await self.cluster.happen("save", len(self.cluster.weights))
        (checkpoint / "weights.json").write_text(json.dumps(self.cluster.weights))
        return []

    async def write_model(self, folder):
        await self.cluster.happen("model", len(self.cluster.weights))
        (folder / "weights.json").write_text(json.dumps(self.cluster.weights))


class Engines(EnginePool):
    def __init__(self, cluster, tokenizer, capacity):
        super().__init__([Endpoint(f"engine {index}", "", 0, "") for index in range(2)], capacity)
        self.cluster, self.tokenizer = cluster, tokenizer

    async def generate_on(self, engine, prompt, sampling):
        tokens, is_probe = [], "top_p" not in sampling
        for _ in range(sampling["max_tokens"]):
            await self.cluster.happen("probe" if is_probe else "token", row_of(self.tokenizer, prompt))
            await self.cluster.is_generating.wait()
            tokens.append(FIRST_TOKEN + self.cluster.engine_version)
        return Completion(tokens, [LOG_PROB] * len(tokens), is_truncated=True)

    async def _post(self, engine, route, body):
        if engine is self.endpoints[0]:
            await self.cluster.happen("post", route)
        if route.startswith("/pause"):
            self.cluster.is_generating.clear()
        elif route == "/resume":
            self.cluster.is_generating.set()


def row_of(tokenizer, prompt):
    return int(tokenizer.decode(prompt).removeprefix("u:").partition("+")[0])


class LoopJob:
    def __init__(self, model, folder, changes=None, reward=lambda sample: sample.index % 2):
        """With no `reward`, the spec's own is used."""
        self.reward = reward
        self.compiled = JobFile.of(job_on(model, folder, KEYS | (changes or {}), ROWS))
        self.output, self.inputs = Output.of(self.compiled.job), Inputs.load(self.compiled.job)

    def start(self, on=None, flags=(), capacity=256):
        """Returns the verdict. Afterwards, `cluster` has the events."""
        self.cluster = cluster = Cluster(on)
        if not self.compiled.job.trains:  # engines start with the model's weights, and unpaused
            cluster.engine_version = 0
            cluster.is_generating.set()

        async def score(args, sample):
            await cluster.happen("score", sample.label, [token - FIRST_TOKEN for token in sample.tokens[-3:]])
            return self.reward(sample)

        inputs = with_reward(self.inputs, Hook("the reward", score)) if self.reward else self.inputs
        trainer, engines = Trainer(cluster, inputs.tokenizer), Engines(cluster, inputs.tokenizer, capacity)

        async def run():
            cluster.task = asyncio.current_task()
            return await run_in_process(self.compiled, inputs, trainer, engines, cluster.stop, flags=flags)

        with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
            return runner.run(run())

    @property
    def metrics(self):
        return read_metrics(self.output.metrics)

    @property
    def checkpoints(self):
        return sorted(int(path.name.removeprefix("step-")) for path in self.output.checkpoints.glob("step-*"))

    @property
    def model(self):
        return json.loads((self.output.model / "weights.json").read_text())


async def slow_trainer(cluster, name, *_):
    await asyncio.sleep({"train": 100, "token": 1}.get(name, 0))


def stopping_at(*event):
    async def on(cluster, *now):
        if now[: len(event)] == event:
            cluster.stop.set()
        await slow_trainer(cluster, *now)

    return on


def faulty(rng, after_events, is_stop):
    """Random delays, and a stop or a crash after that many events."""
    victim = rng.choice(["train", "send", "save", "score", "model"])

    async def on(cluster, name, *_):
        if len(cluster.events) > after_events and is_stop:
            cluster.stop.set()
        elif len(cluster.events) > after_events and name == victim:
            raise CrashError(f"a planted crash in {name}")
        if name != "save":  # whose thread has a real clock
            await asyncio.sleep(rng.lognormvariate(0, 2))

    return on


def learnt(run):
    return run.model, [
        {k: v for k, v in line.items() if not k.endswith(("_seconds", "_per_second"))} for line in run.metrics
    ]


def rows_by_step(weights):
    return [[row for row, _ in step] for step in weights]


def staleness_by_step(weights):
    return [done - min(min(versions) for _, versions in step) for done, step in enumerate(weights)]
