"""Runs the lint rules, which check several keys together. They read only the job, not its source text."""

import importlib
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from vime.spec.findings import MAX_FINDINGS, Severity
from vime.spec.loading.validation import UNDECIDED
from vime.spec.models import Job
from vime.spec.models.defaults import with_values
from vime.spec.rules.base import RULES, Page, Problem, Rule, either
from vime.spec.rules.structure import STRUCTURE

__all__ = ["PAGES", "RULES", "TOPICS", "Page", "Rule", "Violation", "check", "passes"]

# Each topic is a module. They run in this order, and a key gets only the first error.
TOPICS = {
    "structure": "The file",
    "credentials": "Credentials",
    "cluster": "Nodes and ports",
    "models": "The model",
    "settings": "Settings that cannot be honoured",
    "agents": "Tools and agents",
    "placement": "Placement",
    "platform": "Platforms and Kubernetes",
    "trainer": "The trainer's layout",
    "lora": "LoRA",
    "engines": "Engines",
    "batches": "Batches and lengths",
    "algorithm": "The algorithm",
    "capacity": "Memory",
    "inputs": "Data, rewards and paths",
    "variables": "Environment",
    "upstream": "Upstream's train.py",
}
for _topic in TOPICS:
    importlib.import_module(f"{__name__}.{_topic}")
_IN_ORDER = sorted(RULES.values(), key=lambda rule: list(TOPICS).index(rule.topic))

PAGES: dict[str, Page] = {page.name: page for page in [*STRUCTURE, *_IN_ORDER]}

_MAX_CHOICES = 6


class Violation(NamedTuple):
    severity: Severity
    rule: str
    key: str
    message: str
    hint: str


def check(
    job: Job, is_written: Callable[[str], bool] = lambda key: True, *, has_holes: bool = False
) -> list[Violation]:
    """Runs every rule. Returns one violation for each mistake, without the warnings in `lint.ignore`."""
    ignored = job.lint.ignore if isinstance(getattr(job.lint, "ignore", None), tuple) else ()
    violations: list[Violation] = []
    blamed: set[str] = set()
    for rule, problems in _run(job, _IN_ORDER, has_holes):
        for problem in problems:
            key = next(filter(is_written, problem.keys), problem.keys[0])
            if key in blamed or (problem.severity == "warning" and rule.name in ignored):
                continue
            hint = problem.hint + ("" if has_holes else _values_that_pass(job, rule, problem))
            violations.append(Violation(problem.severity, rule.name, key, problem.message, hint))
            blamed.update(problem.keys if problem.severity == "error" else ())
    return violations


def passes(job: Job, *topics: str) -> bool:
    """Whether the rules of these topics find no error, assuming that the other topics pass."""
    return not _failed(job, topics, lambda problem: True)


def _run(job: Job, rules: Iterable[Rule], has_holes: bool = False) -> Iterator[tuple[Rule, list[Problem]]]:
    unsettled: set[str] = set()
    for rule in rules:
        if any(earlier.name in unsettled for earlier in rule.after):
            unsettled.add(rule.name)
            continue
        try:
            problems = list(islice(rule.check(job), MAX_FINDINGS)) if rule.applies_to(job) else []
        except UNDECIDED:
            if not has_holes:
                raise
            unsettled.add(rule.name)
            continue
        if any(problem.severity == "error" for problem in problems):
            unsettled.add(rule.name)
        yield rule, problems


def _failed(job: Job, topics: Iterable[str], counts: Callable[[Problem], bool]) -> set[str]:
    results = _run(job, (rule for rule in _IN_ORDER if rule.topic in topics))
    return {
        rule.name
        for rule, problems in results
        if any(problem.severity == "error" and counts(problem) for problem in problems)
    }


def _values_that_pass(job: Job, rule: Rule, problem: Problem) -> str:
    """Lists the values that fix a problem. Each is checked, so that a hint does not lead to another error."""
    if not problem.tries:
        return ""
    topics = (rule.topic, "placement")
    unrelated = _failed(job, topics, lambda other: set(other.keys).isdisjoint(problem.keys))
    options = []
    for key, values in problem.tries.items():
        passing = (v for v in values if _failed(_changed(job, key, v), topics, lambda _: True) <= unrelated)
        if found := sorted(islice(passing, _MAX_CHOICES)):
            options.append(f"{key} = {either(found)}")
    return f"; this passes with {', or with '.join(options)}" if options else ""


def _changed(job: Job, key: str, value: int) -> Job:
    changes: dict[str, object] = {key: value}
    if key == "train.parallel.tensor":
        changes["train.parallel.sequence"] = value > 1
    if key == "train.devices" and job.is_colocated:
        changes["rollout.devices"] = value
    return with_values(job, changes)
