"""Gathers what the report says about a run beyond its curves: symptoms, samples and prompts."""

from collections.abc import Collection
from typing import NamedTuple, Self

from vime.runtime.output.report.prompts import Extremes, Followed, extremes, followed
from vime.runtime.output.report.results import Results
from vime.runtime.output.report.samples import Rollouts, ShownStep, shown_steps
from vime.runtime.output.report.symptoms import Symptom, symptoms

MAX_EVAL_SETS = 8


class Reading(NamedTuple):
    symptoms: list[Symptom]
    steps: dict[int, ShownStep]
    extremes: dict[str, Extremes]  # by a title
    followed: dict[str, Followed]  # by the evaluation set

    @classmethod
    def of(cls, run: Results, asked_steps: Collection[int], eval_prompt: int | None) -> Self:
        """Adds what it cannot read to the run's problems."""
        rollouts, last_step, found = Rollouts.of(run.output), run.lines[-1]["step"], symptoms(run)
        steps = shown_steps(run.output, rollouts, last_step, asked_steps, [symptom.step for symptom in found])
        sets = run.eval_sets[:MAX_EVAL_SETS]
        titles = {"Training": None} | {f"Evaluation: {name}": name for name in sets}
        tallied = {title: each for title, name in titles.items() if (each := extremes(rollouts, name, last_step))}
        prompts = {name: one for name in sets if (one := followed(rollouts, name, last_step, eval_prompt))}
        run.problems.extend(rollouts.problems)
        return cls(found, steps, tallied, prompts)
