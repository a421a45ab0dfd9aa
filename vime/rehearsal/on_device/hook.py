"""The miniature's generate function. It keeps every sample, so that the CPU can train on the same."""

import random
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from vime.runtime.rollout.hook_args import HookArgs
from vime.runtime.sample import Sample

FUNCTION = f"{__name__}.generate"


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
    with open(args.samples_file, "a", encoding="utf-8") as file:
        file.write(drawn.model_dump_json() + "\n")
    return sample


def read_drawn(path: str) -> list[Drawn]:
    return [Drawn.model_validate_json(line) for line in Path(path).read_bytes().splitlines()]
