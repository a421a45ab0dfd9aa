"""Finds the usual signs of a run that has gone wrong, in its curves."""

from collections.abc import Iterator
from itertools import accumulate
from statistics import fmean, median
from typing import NamedTuple

from vime.runtime.output.report.charts import figure
from vime.runtime.output.report.results import Point, Results

LEAST_STEPS, LEAST_EVALUATIONS = 8, 5
COLLAPSED_SHARE = 0.25  # of the first steps' entropy
TRUNCATION_GROWTH = 0.15
# A change counts if it is this many standard errors, and for an evaluation also this share of its peak.
STANDARD_ERRORS, LEAST_FALL = 4.5, 0.05


class Symptom(NamedTuple):
    title: str
    step: int  # where to begin reading
    text: str


def symptoms(run: Results) -> list[Symptom]:
    found = [*_entropy_collapse(run.points("entropy")), *_growing_truncation(run.points("truncated"))]
    for name in run.eval_sets:
        found += _reward_against_evaluation(run.points("reward"), name, run.points(f"eval/{name}"))
    return found


def _entropy_collapse(points: list[Point]) -> Iterator[Symptom]:
    if len(points) < LEAST_STEPS:
        return
    means = _running_means(points)
    if (last := means[-1][1]) < (limit := COLLAPSED_SHARE * (first := means[0][1])):
        step = max(step for step, value in means if value >= limit)
        text = (
            f"Entropy fell from {figure(first)} to {figure(last)}, and has been below a quarter of its start since "
            f"step {step:,}. The model explores little. Unless the task is solved, raise algorithm.clip_high or "
            "algorithm.entropy_coef, or lower train.optimizer.lr."
        )
        yield Symptom("Entropy collapse", step, text)


def _growing_truncation(points: list[Point]) -> Iterator[Symptom]:
    if len(points) < LEAST_STEPS:
        return
    means = _running_means(points)
    least, last = min(value for _, value in means), means[-1][1]
    if last - least > max(TRUNCATION_GROWTH, _noise(points)):
        step = max(step for step, value in means if value <= (least + last) / 2)
        text = (
            f"Responses that are cut off grew from {least:.0%} to {last:.0%}, around step {step:,}. If they repeat "
            "themselves, set algorithm.overlong. If they are still reasoning, raise rollout.max_response_tokens."
        )
        yield Symptom("Growing truncation", step, text)


def _reward_against_evaluation(rewards: list[Point], name: str, scores: list[Point]) -> Iterator[Symptom]:
    if len(scores) < LEAST_EVALUATIONS or len(rewards) < LEAST_STEPS:
        return
    score_means, reward_means = _running_means(scores), _running_means(rewards)
    (step, peak), last = max(score_means, key=lambda point: point[1]), score_means[-1][1]
    then, now = min(reward_means, key=lambda point: abs(point[0] - step))[1], reward_means[-1][1]
    if peak - last > max(_noise(scores), LEAST_FALL * abs(peak)) and now - then > _noise(rewards):
        text = (
            f"Since step {step:,}, the reward rose from {figure(then)} to {figure(now)}, while {name} fell from "
            f"{figure(peak)} to {figure(last)}. The model may be exploiting the reward, or overfitting the data. "
            "Read the later samples; --from-step goes back to a checkpoint."
        )
        yield Symptom("Reward rises while evaluation falls", step, text)


def _window(points: list[Point]) -> int:
    return min(max(len(points) // 10, 2), 50)


def _running_means(points: list[Point]) -> list[Point]:
    """Each mean is placed at the middle step of its window."""
    size, sums = _window(points), list(accumulate((value for _, value in points), initial=0.0))
    return [(points[at + size // 2][0], (sums[at + size] - sums[at]) / size) for at in range(len(points) - size + 1)]


def _noise(points: list[Point]) -> float:
    """The difference of two running means that chance explains. Second differences leave a trend out."""
    values = [value for _, value in points]
    bends = [abs(a - 2 * b + c) for a, b, c in zip(values, values[1:], values[2:], strict=False)]
    # For normal noise, these are 1.65 and 1.95 deviations. The median alone is 0 for a score that seldom moves.
    deviation = (median(bends) / 1.65 + fmean(bends) / 1.95) / 2
    return float(STANDARD_ERRORS * deviation * (2 / _window(points)) ** 0.5)
