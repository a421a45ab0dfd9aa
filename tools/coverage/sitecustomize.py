"""Marks each statement of vime that runs, in every process. `make coverage` puts this folder on PYTHONPATH.

coverage.py writes at exit, and a job's ranks and engines end by SIGKILL. Here each mark goes straight into a
mapped file. Run as a program, this file prints the totals.
"""

import ast
import builtins
import hashlib
import marshal
import mmap
import os
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

ROOT = Path(__file__).resolve().parents[2]
SOURCE = f"{ROOT}/vime/"
DATA = ROOT / ".coverage-marks"
MAX_LINES = 4096


def data_file(path: str, suffix: str) -> Path:
    """Named by content too, so that an edited file starts afresh."""
    digest = hashlib.sha256(path.encode() + Path(path).read_bytes()).hexdigest()
    return DATA / f"{digest[:24]}.{suffix}"


def blocks(tree: ast.AST) -> list[list[ast.stmt]]:
    fields = (getattr(node, name, None) for node in ast.walk(tree) for name in ("body", "orelse", "finalbody"))
    return [field for field in fields if isinstance(field, list)]


def is_counted(statement: ast.stmt) -> bool:
    """Docstrings and `...` do nothing, and no mark may stand before an import from `__future__`."""
    if isinstance(statement, ast.ImportFrom):
        return statement.module != "__future__"
    return not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant))


class Marks(dict):
    def __missing__(self, file: str) -> mmap.mmap:
        with open(file, "a+b") as marks:
            marks.truncate(MAX_LINES)
            self[file] = mmap.mmap(marks.fileno(), MAX_LINES)
        return self[file]


def instrumented(path: str) -> CodeType:
    if (cached := data_file(path, sys.implementation.cache_tag)).exists():
        return marshal.loads(cached.read_bytes())
    tree, marks = ast.parse(Path(path).read_bytes()), str(data_file(path, "marks"))
    for block in blocks(tree):
        for index, statement in reversed(list(enumerate(block))):
            if is_counted(statement):
                mark = ast.parse(f"_marks_[{marks!r}][{statement.lineno}] = 1").body[0]
                block.insert(index, ast.increment_lineno(mark, statement.lineno - 1))
    code = compile(tree, path, "exec", dont_inherit=True)
    (partial := cached.with_name(f"{cached.name}.{os.getpid()}")).write_bytes(marshal.dumps(code))
    partial.replace(cached)
    return code


def install() -> None:
    DATA.mkdir(exist_ok=True)
    builtins._marks_, plain = Marks(), SourceFileLoader.get_code
    SourceFileLoader.get_code = lambda self, name: (
        instrumented(self.path) if self.path.startswith(SOURCE) else plain(self, name)
    )


def report() -> None:
    rows = []
    for path in Path(SOURCE).rglob("*.py"):
        lines = {s.lineno for block in blocks(ast.parse(path.read_bytes())) for s in block if is_counted(s)}
        file = data_file(str(path), "marks")
        marks = file.read_bytes() if file.exists() else bytes(MAX_LINES)
        rows.append((sorted(line for line in lines if not marks[line]), len(lines), path.relative_to(ROOT)))
    for missed, _, path in sorted(rows, key=lambda row: len(row[0])):
        if missed:
            print(f"{path}: {' '.join(map(str, missed))}")
    num_missed, total = sum(len(row[0]) for row in rows), sum(row[1] for row in rows)
    print(f"{num_missed:,} of {total:,} statements never ran: {num_missed / total:.1%}")


if __name__ == "__main__":
    report()
else:
    install()
