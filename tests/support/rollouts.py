"""Rollouts without Ray, on a real engine or on one whose replies a test writes."""

import asyncio
import json
from contextlib import aclosing
from dataclasses import replace

from benchmarks.in_process import with_reward
from tests.support.specs import make_job
from vime.runtime.driver.inputs import Inputs
from vime.runtime.engines.pool import Completion, EnginePool
from vime.runtime.rollout.session import Task
from vime.runtime.system.hooks import Hook
from vime.runtime.transports.endpoint import Endpoint

ROWS = [{"prompt": f"{n}+1=", "label": n + 1} for n in range(4)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def job_on(model, folder, changes=None, rows=ROWS):
    keys = {"model.path": model, "data.path": write_rows(folder / "rows.jsonl", rows), "output_root": folder}
    return make_job(keys | (changes or {}))


class ScriptedEngines(EnginePool):
    """For replies that no tiny model would write. `reply` is given the prompt's text."""

    def __init__(self, tokenizer, reply):
        super().__init__([Endpoint("the scripted engine", "", 0, "")])
        self.tokenizer, self.reply = tokenizer, reply

    async def generate_on(self, engine, prompt, sampling):
        await asyncio.sleep(0)
        tokens = [
            *self.tokenizer.encode(self.reply(self.tokenizer.decode(prompt))),
            self.tokenizer.eos_token_id,
        ]
        kept = tokens[: sampling["max_tokens"]]
        return Completion(kept, [-1.0] * len(kept), kept != tokens)


async def sample_groups(job, engines, generate=None, reward=None, name="step 1", is_evaluation=False):
    """A group for each of the job's rows. `engines` is a pool, a list of endpoints, or a ScriptedEngines' reply."""
    inputs = Inputs.load(job)
    if callable(engines):
        engines = ScriptedEngines(inputs.tokenizer, engines)
    pool = engines if isinstance(engines, EnginePool) else EnginePool(engines)
    inputs = replace(inputs, generate=Hook("the generate function hook", generate)) if generate else inputs
    inputs = with_reward(inputs, Hook("the reward function score", reward)) if reward else inputs
    task = Task(name, next(iter(job.eval.sets.values())) if is_evaluation else job.rollout)
    runner, size = inputs.episodes_on(pool), task.settings.samples_per_prompt
    prompts = [prompt for data in inputs.source.datasets for prompt in data for _ in range(size)]
    async with pool, aclosing(inputs):
        results = await asyncio.gather(*(runner.run(task, prompt, index) for index, prompt in enumerate(prompts)))
    runner.progress.report()
    return [[episode for episode, _ in results[start : start + size]] for start in range(0, len(results), size)]


def roll_out(*args, **kwargs):
    return asyncio.run(sample_groups(*args, **kwargs))


def samples_of(groups):
    return [sample for group in groups for episode in group for sample in episode]
