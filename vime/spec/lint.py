"""Loads specs and checks them."""

from collections.abc import Sequence
from dataclasses import dataclass

from vime.spec.findings import Finding, SpecError
from vime.spec.loader import Spec, load


@dataclass(frozen=True)
class Report:
    specs: list[Spec]  # those that could be loaded
    findings: list[Finding]

    @property
    def has_errors(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)


def lint(paths: Sequence[str], overrides: Sequence[str] = ()) -> Report:
    specs, findings = [], []
    for path in paths:
        try:
            specs.append(load(path, overrides))
        except SpecError as error:
            findings += error.findings
    return Report(specs, sorted(set(findings)))
