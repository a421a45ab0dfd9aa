"""`vime score`."""

import argparse
import asyncio
import atexit
import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from vime.cli.common import add_overrides, counted, require_extra
from vime.cli.findings import print_findings
from vime.runtime.system.errors import JobError
from vime.spec import InputError
from vime.spec.lint import lint
from vime.spec.loading.tree import is_in_reward
from vime.spec.models import Job

if TYPE_CHECKING:
    from vime.runtime.rollout.score_files import Outcome


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", metavar="SPEC")
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="a run's rollouts/*.parquet, or rows with `response` and `label`"
    )
    parser.add_argument("--format", choices=["text", "json"], default="text")
    add_overrides(parser)


def run(args: argparse.Namespace) -> int:
    """Scores the files. Exits with 1 if any row could not be scored."""
    job = _job(args.spec, args.overrides)
    try:
        from vime.runtime.rollout.score_files import FileScorer
    except ModuleNotFoundError:  # not asked beforehand, since Ray and torch need not be there
        require_extra("runtime")
        raise
    with _prints_to_stderr():
        files = asyncio.run(FileScorer(job).score(args.files))
    outcomes = [outcome for file in files for outcome in file]
    if args.format == "json":
        print("[\n  " + ",\n  ".join(json.dumps(_as_object(each)) for each in outcomes) + "\n]")
    else:
        for path, file in zip(args.files, files, strict=True):
            _print_file(path, file)
        if len(files) > 1:
            print(_summary(f"all {len(files)} files", outcomes))
    return int(any(isinstance(each, JobError) for each in outcomes))


def _job(path: str, overrides: Sequence[str]) -> Job:
    """Loads the job. Only the reward's errors count, so that it can be tried before the rest is valid."""
    report = lint([path], overrides)
    findings = [found for found in report.findings if not report.specs or is_in_reward((*found.key.split("."), ""))]
    print_findings(findings, overrides, sys.stderr)
    if any(found.severity == "error" for found in findings):
        raise InputError("nothing was scored, because of the errors above")
    return report.specs[0].job


@contextlib.contextmanager
def _prints_to_stderr() -> Iterator[None]:
    """Redirects stdout to stderr, also for a reward's child processes and for what it prints at exit."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
        atexit.register(os.dup2, 2, 1)


def _as_object(outcome: "Outcome") -> dict[str, Any]:
    if isinstance(outcome, JobError):
        return {"error": str(outcome)}
    score = outcome.score
    return {"reward": score.reward, **score.parts, **({"reward_error": score.error} if score.error else {})}


def _print_file(path: str, outcomes: "list[Outcome]") -> None:
    for each in outcomes:
        if isinstance(each, JobError):
            print(f"error: {each}")
        elif each.has_changed and not each.is_copy:
            print(f"{each.origin}: {each.saved_reward:g} -> {each.score.reward:g} ({each.seen})")
    print(_summary(path, outcomes))


def _summary(name: str, outcomes: "list[Outcome]") -> str:
    outcomes = [each for each in outcomes if isinstance(each, JobError) or not each.is_copy]
    scored = [each for each in outcomes if not isinstance(each, JobError)]
    scores, saved = (
        [each.score for each in scored],
        [each.saved_reward for each in scored if each.saved_reward is not None],
    )
    phrases = []
    if scores:
        phrases.append(f"mean reward {fmean(score.reward for score in scores):z.3f} over {counted(len(scores), 'row')}")
    for part in sorted({part for score in scores for part in score.parts}):
        phrases.append(f"{part} {fmean(score.parts[part] for score in scores if part in score.parts):z.3f}")
    if saved:
        phrases.append(f"saved mean {fmean(saved):z.3f}, {sum(each.has_changed for each in scored):,} changed")
    if num_failed := sum(score.error is not None for score in scores):
        phrases.append(f"{counted(num_failed, 'row')} scored by on_error")
    if num_errors := len(outcomes) - len(scores):
        phrases.append(f"{counted(num_errors, 'row')} not scored")
    return f"{name}: {'; '.join(phrases)}"
