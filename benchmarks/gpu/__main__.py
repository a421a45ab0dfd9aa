"""Prints a table, with each case run in a new process: python -m benchmarks.gpu {memory,precision} [CASE...]"""

import argparse
import tempfile
from collections.abc import Iterable
from pathlib import Path

from benchmarks.figures import in_new_process
from benchmarks.gpu import memory, precision

TABLES = {"memory": memory, "precision": precision}


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu")
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    arguments = parser.parse_args()
    table = TABLES[arguments.table]
    if unknown := set(arguments.cases) - set(table.CASES):
        parser.error(f"there is no case {min(unknown)}; choose from {', '.join(table.CASES)}")
    print_row(table.COLUMNS)
    print_row("---" for _ in table.COLUMNS)
    for case in arguments.cases or table.CASES:
        with tempfile.TemporaryDirectory() as folder:
            print_row([case, *in_new_process(table.measure, Path(folder), *table.CASES[case])])


if __name__ == "__main__":
    main()
