"""Guards against a run that learns nothing: each prompt's samples score alike, or no token is trained on."""

import logging
import math
from collections import Counter
from itertools import takewhile
from statistics import fmean

from vime.runtime.algorithm.functions import ADVANTAGE, FILTER, POLICY_LOSS
from vime.runtime.batching.sequence import ScoredGroup, is_filtered, samples_of_episodes, sequences_of
from vime.runtime.output.metrics import Metrics, is_number
from vime.runtime.rewards.scorers import SCORERS
from vime.runtime.sample import Group, Sample, samples_of
from vime.runtime.system.errors import JobError
from vime.spec.models import Job

FLAT_STEPS = UNTRAINED_STEPS = 3  # in a row
SHOWN_CHARACTERS, EXAMINED_GROUPS = 200, 32

log = logging.getLogger(__name__)


class FlatGroupsWatch:
    """Warns after FLAT_STEPS consecutive steps with no advantage, and again after a streak four times as long."""

    def __init__(self, job: Job) -> None:
        self.job, self.num_flat, self.next_warning = job, 0, FLAT_STEPS
        self.lowest, self.highest = math.inf, -math.inf  # of all rewards so far

    def record(self, metrics: Metrics, groups: list[Group]) -> None:
        # Step 0 has no groups, and a user's advantage or loss may learn from equal rewards.
        if not groups or {ADVANTAGE, POLICY_LOSS} & self.job.algorithm.functions.keys():
            return
        rewards = [sample.reward or 0.0 for group in groups for sample in samples_of(group)]
        self.lowest, self.highest = min(self.lowest, *rewards), max(self.highest, *rewards)
        if metrics["flat_groups"] < 1:
            self.num_flat = 0
            return
        self.num_flat += 1
        if self.num_flat == self.next_warning:
            self.next_warning *= 4
            shown, best = groups[0][0][0], self.highest if self.lowest < self.highest else None
            log.warning(
                f"for {self.num_flat} steps, all samples of each prompt have scored alike, so the rewards "
                f"teach nothing. Likely cause: {_cause_of_flat_groups(self.job, groups, best)}. A response that "
                f"scored {shown.reward:g} for the label {shown.label!r:.80} ends with "
                f"{shown.response[-SHOWN_CHARACTERS:]!r}"
            )


def why_not_filled(job: Job, step: int, groups: list[ScoredGroup]) -> str:
    """Explains why dynamic sampling has kept too few of a step's `groups`."""
    size, filtered = job.rollout.prompts_per_step, list(map(samples_of_episodes, filter(is_filtered, groups)))
    kept = f"it has kept {len(groups) - len(filtered)} of {len(groups)} prompts, and a step needs {size}"
    fix = f"raise algorithm.dynamic_sampling.max_rounds from {len(groups) // size}"
    if function := job.algorithm.functions.get(FILTER):
        advice = f"Check the group filter {function}, use other data, or {fix}"
    else:
        scores = Counter(group[0][0].reward for group in filtered).most_common(3)
        alike = " and ".join(f"{reward:g} for {count} prompts" for reward, count in scores)
        advice = f"Every sample scored {alike}. Likely cause: {_cause_of_flat_groups(job, filtered)}. Or {fix}"
    return f"dynamic sampling cannot fill step {step}: {kept}. {advice}"


def _cause_of_flat_groups(job: Job, groups: list[Group], best: float | None = None) -> str:
    """Guesses why all samples of each prompt score alike. `best` is the highest reward so far, if any was lower."""
    by_prompt = list(map(samples_of, groups[:EXAMINED_GROUPS]))
    samples = [sample for group in by_prompt for sample in group]
    reward, *others = (source.reward for source in job.sources.values())
    scorer = SCORERS.get(reward) if isinstance(reward, str) and all(other == reward for other in others) else None
    if all(len(group) == 1 for group in by_prompt):
        return "a prompt has only one sample; raise rollout.samples_per_prompt"
    if scorer and all(sample.reward for sample in samples):
        return "every answer is right; use harder data"
    if all(sample.reward == best for sample in samples):
        return "every response earns the highest reward so far; if they deserve it, stop or use harder data"
    if fmean(sample.status is Sample.Status.TRUNCATED for sample in samples) > 0.5:
        return "most responses are cut off; raise rollout.max_response_tokens"
    if scorer and fmean(scorer.find_answer(sample.response) is None for sample in samples) > 0.5:
        if not scorer.is_asked_for(samples[0].prompt):
            return f"the prompts do not ask for {scorer.wants}; add that with data.prompt_suffix"
        return f"most responses lack what {reward} reads, which is {scorer.wants}"
    if all(len({sample.response for sample in group}) == 1 for group in by_prompt):
        return "a prompt's responses are all the same; raise rollout.temperature"
    if scorer and not any(sample.reward for sample in samples):
        return "no answer is right; check that data.label_key holds the answers, or use easier data"
    if scorer:
        return "each prompt is either too easy or too hard for this model"
    return "the reward does not tell these responses apart; try it on a few by hand"


class PenaltyLimitWatch:
    """Warns once if an episode's turns together pass the limit at which the length penalty stops growing."""

    def __init__(self, job: Job) -> None:
        self.limit = job.rollout.max_response_tokens
        self.is_on = bool(job.rollout.generate and job.algorithm.overlong and job.algorithm.overlong.penalty)

    def record(self, groups: list[ScoredGroup]) -> None:
        if self.is_on and (longest := max(each.num_generated_tokens for each in sequences_of(groups))) > self.limit:
            self.is_on = False
            log.warning(
                f"a sample has {longest:,} tokens from the model over all its turns, and algorithm.overlong gives its "
                f"whole penalty from {self.limit:,} on; raise rollout.max_response_tokens to a whole episode's length"
            )


class UntrainedStepsWatch:
    """Fails the job after UNTRAINED_STEPS consecutive steps with no trained token, or after all of a shorter job."""

    def __init__(self, num_steps: int, earlier: list[Metrics]) -> None:
        self.limit = min(UNTRAINED_STEPS, num_steps)
        self.count = len(list(takewhile(_is_untrained, reversed(earlier))))

    def record(self, metrics: Metrics) -> None:
        self.count = self.count + 1 if _is_untrained(metrics) else 0
        if self.count >= self.limit:
            raise JobError(
                f"{self.count} steps in a row had no token to train on: each sample was removed, wholly masked or "
                "empty. Check what your hooks do with loss_mask, remove_sample and train=False. With "
                "algorithm.overlong.mask, every response may be cut off: raise rollout.max_response_tokens"
            )


def _is_untrained(metrics: Metrics) -> bool:
    """A step without trained tokens has no entropy."""
    return "entropy" in metrics and not is_number(metrics["entropy"])
