"""From scored samples to a step's updates: how good each response was, and what each token weighs."""

from dataclasses import dataclass

import numpy as np

from vime.runtime.algorithm.batch import Floats, PromptGroup, Response
from vime.runtime.sample import Episode, Group, Sample

STD_EPSILON = 1e-6


@dataclass
class Update:
    groups: list[PromptGroup]
    responses: list[tuple[Response, Sample]]


def advantages(rewards: list[float]) -> list[float]:
    """Of one prompt's samples, relative to each other."""
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)  # exactly: the mean of equal numbers can be off by a rounding error
    values = np.array(rewards, np.float64)
    return list(map(float, (values - values.mean()) / (values.std(ddof=1) + STD_EPSILON)))


def rewards_of(group: Group) -> list[float]:
    return [sample.reward or 0.0 for episode in group for sample in episode]


def loss_mask(sample: Sample) -> Floats:
    if sample.remove_sample or sample.loss_mask is None:
        return np.full(sample.response_length, not sample.remove_sample, np.float32)
    return np.array(sample.loss_mask, np.float32)


def plan_updates(groups: list[Group], samples_per_update: int, loss_average: str) -> list[Update]:
    """An episode counts as one sample, however many samples it holds."""
    episodes: list[tuple[Episode, list[float]]] = []
    for group in groups:
        values = iter(advantages(rewards_of(group)))
        episodes += [(episode, [next(values) for _ in episode]) for episode in group]
    starts = range(0, len(episodes), samples_per_update)
    return [_update(episodes[start : start + samples_per_update], loss_average) for start in starts]


def _update(episodes: list[tuple[Episode, list[float]]], loss_average: str) -> Update:
    masks = [[loss_mask(sample) for sample in episode] for episode, _ in episodes]
    counts = [sum(int(mask.sum()) for mask in episode_masks) for episode_masks in masks]
    total = sum(counts)
    by_prompt: dict[bytes, PromptGroup] = {}
    responses = []
    for (episode, values), episode_masks, count in zip(episodes, masks, counts, strict=True):
        divisor = max(total if loss_average == "token" else count * len(episodes), 1)
        for sample, advantage, mask in zip(episode, values, episode_masks, strict=True):
            if sample.response_length:
                prompt, tokens = np.split(np.array(sample.tokens, np.int64), [sample.prompt_length])
                response = Response(tokens, advantage, mask / np.float32(divisor))
                by_prompt.setdefault(prompt.tobytes(), PromptGroup(prompt, [])).responses.append(response)
                responses.append((response, sample))
    return Update(list(by_prompt.values()), responses)
