"""`vime report`."""

import argparse
import sys
from pathlib import Path

from vime.runtime.output.report.page import read_runs, render


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("outputs", nargs="+", type=Path, metavar="OUTPUT", help="a job's output folder")
    parser.add_argument(
        "-o",
        "--output",
        dest="file",
        type=Path,
        default=Path("report.html"),
        metavar="FILE",
        help="where the page goes (default: report.html)",
    )
    parser.add_argument(
        "--step", dest="steps", action="append", type=int, default=[], metavar="N", help="also show this step's groups"
    )
    parser.add_argument("--eval-prompt", type=int, metavar="N", help="follow this prompt of each set, counted from 1")


def run(args: argparse.Namespace) -> int:
    page = render(runs := read_runs(args.outputs), args.steps, args.eval_prompt)
    args.file.parent.mkdir(parents=True, exist_ok=True)
    # A sample may hold half of a surrogate pair, which UTF-8 cannot.
    args.file.write_text(page, encoding="utf-8", errors="backslashreplace")
    for problem in (problem for run in runs for problem in run.problems):
        print(f"warning: {problem}", file=sys.stderr)
    print(f"wrote {args.file}")
    return 0
