"""Scorers that are made of others: a sum, a choice by a column, and one that scores failures."""

import logging
from collections.abc import Callable
from typing import Any

from vime.runtime.rewards.base import Score, Scorer
from vime.runtime.rewards.choice import case_for
from vime.runtime.sample import Sample
from vime.runtime.system.errors import JobError
from vime.spec.models.rewards import CustomReward, Reward

ScorerOf = Callable[[Reward], Scorer]

log = logging.getLogger(__name__)


class _Combined(Scorer):
    def __init__(self, members: list[Scorer]) -> None:
        self.name = " or ".join(dict.fromkeys(member.name for member in members))
        self.may_block = any(member.may_block for member in members)


class Sum(_Combined):
    """A weighted sum of rewards. Each part is also reported, without its weight."""

    def __init__(self, reward: CustomReward, scorer_of: ScorerOf) -> None:
        self.parts = {name: scorer_of(part) for name, part in (reward.sum or {}).items()}
        self.weights = reward.weights or {}
        super().__init__(list(self.parts.values()))

    async def score(self, origin: str, args: Any, sample: Sample) -> Score:
        total, parts, error = 0.0, dict[str, float](), None
        for name, scorer in self.parts.items():
            score = await scorer.score(origin, args, sample)
            total += self.weights.get(name, 1) * score.reward
            parts |= {name: score.reward} | {f"{name}/{inner}": value for inner, value in score.parts.items()}
            error = error or score.error
        return Score(total, parts, error)


class ByColumn(_Combined):
    def __init__(self, reward: CustomReward, scorer_of: ScorerOf) -> None:
        cases = [*(reward.cases or {}).values(), *filter(None, [reward.otherwise])]
        self.reward, self.scorers = reward, {id(case): scorer_of(case) for case in cases}
        super().__init__(list(self.scorers.values()))

    async def score(self, origin: str, args: Any, sample: Sample) -> Score:
        return await self.scorers[id(case_for(self.reward, sample.row, origin))].score(origin, args, sample)


class Fallback:
    """`on_error`: gives a failure a fixed reward, until `limit` calls in a row have failed."""

    def __init__(self, name: str, reward: float, limit: float) -> None:
        self.name, self.reward, self.limit = name, reward, limit
        self.num_failed = self.num_in_a_row = 0

    def score(self, error: JobError) -> Score:
        self.num_failed, self.num_in_a_row = self.num_failed + 1, self.num_in_a_row + 1
        if self.num_in_a_row >= self.limit:
            raise JobError(
                f"{self.name} has failed on {self.num_in_a_row} samples in a row, so on_error would only hide "
                f"that it does not work. The last time, {error}"
            ) from None
        if self.num_failed.bit_count() == 1:  # 1, 2, 4...
            log.warning(f"{error}; it scores {self.reward:g} (failures so far: {self.num_failed})")
        return Score(self.reward, error=str(error))

    def note_success(self) -> None:
        self.num_in_a_row = 0


class OnError(_Combined):
    def __init__(self, scorer: Scorer, reward: float, limit: float) -> None:
        super().__init__([scorer])
        self.scorer, self.fallback = scorer, Fallback(self.name, reward, limit)

    async def score(self, origin: str, args: Any, sample: Sample) -> Score:
        try:
            score = await self.scorer.score(origin, args, sample)
        except JobError as error:
            return self.fallback.score(error)
        self.fallback.note_success()
        return score
