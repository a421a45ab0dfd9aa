"""Scores responses from files with a job's reward, without a run."""

import asyncio
import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import chdir
from dataclasses import dataclass, replace
from itertools import groupby

from vime.runtime.data.rows import Row, read_rows_or_errors
from vime.runtime.rewards.base import Score
from vime.runtime.rewards.build import Scorers
from vime.runtime.rewards.choice import leaves_for
from vime.runtime.rewards.scorers import SCORERS
from vime.runtime.rewards.service import REQUESTS_IN_FLIGHT
from vime.runtime.rollout.hook_args import ArgsWithoutEngines
from vime.runtime.rollout.saved_sample import compact, is_rollout, sample_of
from vime.runtime.sample import Sample
from vime.runtime.system.errors import JobError
from vime.runtime.system.hooks import add_python_path
from vime.spec.models import Job
from vime.spec.models.rewards import Reward
from vime.spec.planning.paths import with_absolute_paths


@dataclass(frozen=True)
class Rescored:
    origin: str
    score: Score
    saved_reward: float | None  # the one that the row has in its file
    seen: str  # what the reward has found in the response, if its value has changed
    is_copy: bool = False  # of the score of another branch of its episode

    @property
    def has_changed(self) -> bool:
        return self.saved_reward is not None and not math.isclose(self.score.reward, self.saved_reward)


Outcome = Rescored | JobError


def read_responses(path: str) -> list[Row | JobError]:
    """Reads a file's rows, with an error in place of each bad one. Raises only if there is no row at all."""
    rows: list[Row | JobError] = []
    try:
        rows.extend(row if isinstance(row, JobError) else compact(row) for row in read_rows_or_errors(path))
    except JobError as error:
        if not rows:
            raise
        rows.append(error)
    return rows


class FileScorer:
    def __init__(self, job: Job) -> None:
        """Gives the reward the variables and the import path that it has in the job."""
        job, self._folder = with_absolute_paths(job), os.getcwd()  # a function may change it
        os.environ.update(job.env)
        add_python_path([*job.python_path, *filter(None, job.env.get("PYTHONPATH", "").split(os.pathsep))])
        self.job, self.args = job, ArgsWithoutEngines(job)
        self.scorers = Scorers(self.args)
        self.scorers.of(job.reward)
        self._slots = asyncio.Semaphore(REQUESTS_IN_FLIGHT)
        self._num_failed, self._answered = Counter[str](), set[str]()  # by a row's URLs

    async def score(self, paths: list[str]) -> list[list[Outcome]]:
        """For each file, one outcome for each row, in order. Call it once: it closes the rewards."""
        try:
            with chdir(self._folder):
                for path in paths:  # so that a wrong name is found before an hour of scoring
                    next(read_rows_or_errors(path))
            return [await self._score_file(path) for path in paths]
        finally:
            await self.scorers.aclose()

    async def _score_file(self, path: str) -> list[Outcome]:
        with chdir(self._folder):
            rows = read_responses(path)
        places = list(_scored_places(rows))
        scoring = {at: asyncio.ensure_future(self._outcome(at, rows[at])) for at in dict.fromkeys(places)}
        await asyncio.gather(*scoring.values())
        return [_for_row(scoring[at].result(), is_scored=at == own) for own, at in enumerate(places)]

    async def _outcome(self, index: int, row: Row | JobError) -> Outcome:
        try:
            async with self._slots:
                return row if isinstance(row, JobError) else await self._score(index, row)
        except JobError as error:
            return error

    async def _score(self, index: int, row: Row) -> Rescored:
        sample = sample_of(row, index, self.args)
        reward = self._reward_of(sample.source, bool(row.get("is_evaluation")))
        scorer, leaves = self.scorers.of(reward), list(leaves_for(reward, sample.row, row.origin))
        for name in (leaf for leaf in leaves if isinstance(leaf, str)):
            if problem := "it has no 'label'" if sample.label is None else SCORERS[name].label_problem(sample.label):
                raise JobError(f"{row.origin} cannot be scored by {name}: {problem}")
        # Each further row would wait a minute for a URL that has never answered.
        urls = " ".join(url for leaf in leaves if (url := getattr(leaf, "url", None)))
        if urls and urls not in self._answered and self._num_failed[urls] >= REQUESTS_IN_FLIGHT:
            raise JobError(f"{row.origin} was not sent, since {scorer.name} failed on all earlier rows")
        try:
            score = await scorer.score(row.origin, self.args, sample)
        except JobError:
            self._num_failed[urls] += 1
            raise
        if score.error:
            self._num_failed[urls] += 1
        else:
            self._answered.add(urls)
        saved = _saved_reward(row)
        return Rescored(row.origin, score, saved, "" if saved in (None, score.reward) else _seen(leaves, sample))

    def _reward_of(self, source: str, is_evaluation: bool) -> Reward:
        """The reward of the data source or the evaluation set of that name, or else the job's."""
        own = (self.job.eval.sets if self.job.eval else {}) if is_evaluation else self.job.data.mixed
        return own[source].reward if source in own else self.job.reward


def _scored_places(rows: list[Row | JobError]) -> Iterator[int]:
    """For each row, the one to score: itself, or the branch of its conversation that has the last reply."""

    def episode_of(at: int) -> object:
        if isinstance(row := rows[at], JobError) or not (is_rollout(row) and row.get("conversation")):
            return at
        return tuple(row.get(name) for name in ("step", "is_evaluation", "source", "index"))

    for _, episode in groupby(range(len(rows)), episode_of):
        first = rows[(places := list(episode))[0]]
        if isinstance(first, Row) and first.get("counts.branches") == len(places) > 1:
            yield from [places[first.get("counts.last_branch")]] * len(places)
        else:
            yield from places


def _for_row(outcome: Outcome, is_scored: bool) -> Outcome:
    return outcome if is_scored or isinstance(outcome, JobError) else replace(outcome, is_copy=True)


def _saved_reward(row: Row) -> float | None:
    try:
        saved = float(row.columns["reward"])  # in CSV it is text
    except (KeyError, TypeError, ValueError):
        return None
    return saved if math.isfinite(saved) else None


def _seen(leaves: list[Reward], sample: Sample) -> str:
    if len(leaves) > 1 or not isinstance(leaves[0], str):
        return f"the response ends with {sample.response[-40:]!r}"
    if (answer := (built_in := SCORERS[leaves[0]]).find_answer(sample.response)) is None:
        return "no answer"
    return f"answer {answer[:60]!r}, label {built_in.read_label(sample.label)[:60]!r}"
