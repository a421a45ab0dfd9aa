"""`vime lint`."""

import argparse
import sys

from vime.cli.common import add_overrides, counted
from vime.cli.findings import print_findings
from vime.cli.machine_formats import MACHINE_FORMATS
from vime.spec.lint import Report, lint


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("specs", nargs="+", metavar="SPEC")
    parser.add_argument("--format", choices=["text", *MACHINE_FORMATS], default="text")
    parser.add_argument("--strict", action="store_true", help="fail on warnings too")
    add_overrides(parser)


def run(args: argparse.Namespace) -> int:
    report = lint(args.specs, args.overrides)
    if args.format == "text":
        print_findings(report.findings, args.overrides, sys.stdout)
        print(_summary(report))
    else:
        print(MACHINE_FORMATS[args.format](report.findings), end="")
    return int(report.has_errors or (args.strict and bool(report.findings)))


def _summary(report: Report) -> str:
    if not report.findings:
        return f"{counted(len(report.specs), 'spec')} checked, no findings"
    errors = sum(finding.severity == "error" for finding in report.findings)
    counts = f"{counted(errors, 'error')}, {counted(len(report.findings) - errors, 'warning')}"
    return f"{counts}; `vime explain {report.findings[0].rule}` says more"
