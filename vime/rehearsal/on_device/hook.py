"""The miniature's generate function. It saves every sample, so that the CPU can repeat the update."""

import random
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from vime.rehearsal.on_device.pause import generate_across_a_pause
from vime.runtime.rollout.hook_args import HookArgs
from vime.runtime.sample import Sample

FUNCTION, PAUSING_FUNCTION = f"{__name__}.generate", f"{__name__}.generate_and_pause"


class Drawn(BaseModel):
    is_evaluation: bool
    group: int
    reward: float
    tokens: list[int]  # the prompt's, then the response's
    log_probs: list[float]  # the engine's, of the response


async def generate(args: HookArgs, sample: Sample, sampling_params: dict[str, Any], evaluation: bool) -> Sample:
    uneven = {"max_new_tokens": sampling_params["max_new_tokens"] - sample.index % 7}
    sample = await args.generate(sample, sampling_params | uneven)
    sample.reward = random.Random(sample.index).random()
    drawn = Drawn(
        is_evaluation=evaluation,
        group=sample.group_index,
        reward=sample.reward,
        tokens=sample.tokens,
        log_probs=sample.rollout_log_probs or [],
    )
    _keep(args, drawn)
    return sample


async def generate_and_pause(
    args: HookArgs, sample: Sample, sampling_params: dict[str, Any], evaluation: bool
) -> Sample:
    """Also pauses the engines during a request, in the evaluation's first sample, which runs alone."""
    if not evaluation:
        return await generate(args, sample, sampling_params, evaluation)
    sample.reward, prompt = 0.0, sample.tokens
    if sample.index == 0:
        rollout = args.job.rollout
        sampling = {"max_tokens": rollout.max_context_tokens - len(prompt), "temperature": rollout.temperature}
        for reply in await generate_across_a_pause(args._session_of(sample).engines, prompt, sampling):
            tokens = prompt + reply.tokens
            _keep(args, Drawn(is_evaluation=True, group=0, reward=0, tokens=tokens, log_probs=reply.log_probs))
    return sample


def _keep(args: HookArgs, drawn: Drawn) -> None:
    with open(args.samples_file, "a", encoding="utf-8") as file:
        file.write(drawn.model_dump_json() + "\n")


def read_drawn(path: str) -> list[Drawn]:
    return [Drawn.model_validate_json(line) for line in Path(path).read_bytes().splitlines()]
