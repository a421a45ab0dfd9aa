"""Findings as text."""

import sys
from collections.abc import Sequence

from vime.cli.common import CommandError
from vime.spec.findings import Finding
from vime.spec.lint import lint
from vime.spec.loader import Spec


def as_text(findings: Sequence[Finding]) -> str:
    return "".join(f"{f.position}: {f.severity}[{f.rule}]: {f.message}\n  hint: {f.hint}\n" for f in findings)


def checked_specs(paths: Sequence[str], overrides: Sequence[str]) -> list[Spec]:
    """For commands that act on specs: prints the findings, and goes on only if none is an error."""
    report = lint(paths, overrides)
    sys.stderr.write(as_text(report.findings))
    if report.has_errors:
        raise CommandError("nothing was done, because of the errors above")
    return report.specs
