"""Defines a lint rule: a function that takes a job and yields problems. Its docstring is its documentation."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from vime.spec.findings import Severity
from vime.spec.models import Job

Runtime = Literal["bundled", "upstream"]


@dataclass(frozen=True)
class Problem:
    severity: Severity
    keys: tuple[str, ...]  # those that could be changed; the first that the spec writes is reported
    message: str
    hint: str
    tries: Mapping[str, Iterable[int]] = field(default_factory=dict)  # those that pass join the hint


Problems = Iterator[Problem]
RuleFunction = Callable[[Job], Problems]


def error(
    keys: str | Iterable[str], message: str, hint: str, tries: Mapping[str, Iterable[int]] | None = None
) -> Problem:
    return Problem("error", (keys,) if isinstance(keys, str) else tuple(keys), message, hint, tries or {})


def warning(keys: str | Iterable[str], message: str, hint: str) -> Problem:
    return Problem("warning", (keys,) if isinstance(keys, str) else tuple(keys), message, hint)


@dataclass(frozen=True)
class Page:
    """A rule's documentation: a summary, the reason, and `Fails:` and `Passes:` changes to the `ascend` starter."""

    name: str
    severities: tuple[Severity, ...]
    topic: str
    text: str

    @property
    def summary(self) -> str:
        return self.text.partition("\n")[0]

    @property
    def reason(self) -> str:
        return self.text.partition("\n")[2].partition("Fails:")[0].strip()

    def example(self, verdict: Literal["Fails", "Passes"]) -> list[str]:
        """Returns an example's changes as values for `--set`."""
        line = self.text.partition(f"{verdict}:")[2].partition("Passes:")[0]
        return [" ".join(change.split()) for change in line.split(";") if change.strip()]


@dataclass(frozen=True)
class Rule(Page):
    check: RuleFunction
    after: tuple["Rule", ...]  # it is skipped unless these pass, since it would only repeat them
    runtime: Runtime | None
    is_about_training: bool

    def applies_to(self, job: Job) -> bool:
        is_for_runtime = self.runtime is None or self.runtime == job.runtime
        return is_for_runtime and (not self.is_about_training or job.trains)


RULES: dict[str, Rule] = {}


def rule(
    *severities: Severity, after: Iterable[Rule] = (), runtime: Runtime | None = None, is_about_training: bool = False
) -> Callable[[RuleFunction], Rule]:
    """Registers a rule under its function's name. With `runtime`, it applies to that runtime only.

    A rule about training, as all on the trainer and the algorithm are, is skipped for a job that only evaluates.
    """

    def register(check: RuleFunction) -> Rule:
        name, topic = check.__name__.replace("_", "-"), check.__module__.rpartition(".")[2]
        text, needs_trainer = inspect.getdoc(check) or "", is_about_training or topic in ("trainer", "algorithm")
        RULES[name] = Rule(name, severities, topic, text, check, tuple(after), runtime, needs_trainer)
        return RULES[name]

    return register


def either(choices: Iterable[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
