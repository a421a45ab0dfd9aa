"""Tries the data, hooks and engine arguments before the slow launch. It runs user code, so it has its own process."""

import asyncio
import os
import random
import sys
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from vime.rehearsal.conversation import ShownConversation, picture
from vime.rehearsal.hook import read_settings
from vime.runtime.data.dataset import Prompt
from vime.runtime.driver.inputs import Inputs
from vime.runtime.engines.pool import Completion, EnginePool
from vime.runtime.engines.vllm_plugin.serve import parse
from vime.runtime.output.tracking import require_trackers
from vime.runtime.rollout.agents.agent import AgentRunner
from vime.runtime.rollout.agents.hook import conversation_hook, runner_of
from vime.runtime.rollout.session import Task
from vime.runtime.system.errors import JobError
from vime.runtime.system.verdict import reporting_errors
from vime.runtime.transports.endpoint import Endpoint
from vime.spec.backends.engine_args import engine_arguments
from vime.spec.job_file import JobFile
from vime.spec.models import Job


class _RandomEngine(EnginePool):
    """Replies with random tokens, as an untrained model's engine does."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__([Endpoint("the stand-in engine", "", 0, "")])
        self.vocabulary = range(vocab_size)

    async def generate_on(self, engine: Endpoint, prompt: list[int], sampling: Mapping[str, Any]) -> Completion:
        response = random.Random(sampling["seed"]).choices(self.vocabulary, k=sampling["max_tokens"])
        return Completion(response, [-1.0] * len(response), is_truncated=True)


async def try_inputs(job: Job) -> None:
    inputs = Inputs.load(job)
    episodes = inputs.episodes_on(_RandomEngine(len(inputs.tokenizer)))
    rows = range(job.rollout.prompts_per_step)
    tasks = [(Task("step 1", job.rollout), [inputs.source.draw() for _ in rows if job.trains])]
    # A source with a small weight may have no row in the miniature's few steps.
    tasks += [(Task("step 1", job.rollout), [data[0]]) for data in inputs.source.datasets if job.data.sources]
    for name, settings in job.eval.sets.items() if job.eval else ():
        data = inputs.eval_sets[name]
        tasks.append((Task(name, settings), [data[row] for row in rows[: len(data)]]))
    async with aclosing(inputs):
        if job.rollout.has_conversations:
            await _show_episode(inputs, *next((task, prompts[0]) for task, prompts in tasks if prompts))
        for task, prompts in tasks:
            repeated = [prompt for prompt in prompts for _ in range(task.settings.samples_per_prompt)]
            await asyncio.gather(*(episodes.run(task, prompt, index) for index, prompt in enumerate(repeated)))


async def _show_episode(inputs: Inputs, task: Task, prompt: Prompt) -> None:
    settings, runner = read_settings(), runner_of(inputs.job)
    hook = conversation_hook(runner, partial(ShownConversation, settings.scripted_replies()))
    episodes = replace(inputs, generate=hook).episodes_on(_RandomEngine(len(inputs.tokenizer)))
    try:
        episode, _ = await episodes.run(task, prompt, 0)
    except JobError as error:
        hint = "\nIf it needs other replies than the scripted ones, give them with --replies FILE"
        raise JobError(f"{error}{'' if settings.replies else hint}") from None
    finally:
        await hook.close()
    unapplied = runner.server.unapplied if isinstance(runner, AgentRunner) else {}
    settings.picture.write_text(picture(episode, inputs.tokenizer, unapplied), "utf-8", "backslashreplace")


def try_engine_args(job: Job) -> None:
    arguments = engine_arguments(job)
    if job.rollout.backend == "vllm" and set(arguments) - {"max_num_seqs"}:  # importing vLLM takes a while
        parse(job.model.path, {name: value for name, value in arguments.items() if value is not None})


if __name__ == "__main__":
    with reporting_errors(Path(sys.argv[1])):
        checked = JobFile.read(sys.argv[1]).job
        require_trackers(checked)
        asyncio.new_event_loop().run_until_complete(try_inputs(checked))
        try_engine_args(checked)
    os._exit(0)  # a hook's threads must not keep it alive
