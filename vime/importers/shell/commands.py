"""Evaluates simple commands. Assignments and builtins take effect, and other programs are only recorded."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tree_sitter import Node

from vime.importers.shell.arithmetic import calculate
from vime.importers.shell.expansion import Expander
from vime.importers.shell.flow import Flow, Jump
from vime.importers.shell.probes import answer
from vime.importers.shell.programs import PROGRAMS, Operand, holds, printf
from vime.importers.shell.source import ParsedScript, read_script
from vime.importers.shell.values import NAME, USUAL_IFS, Status, Variable, from_shell, hole, hole_for, is_known
from vime.importers.shell.words import Assignment, Literal, Word, unreadable

SCRIPT_FOLDER = hole("the script's folder")
MAX_LEVELS_UP = 5  # a script may be started this far above its folder
# A model file that is not there gives MODEL_ARGS one word: this, and its name.
MISSING_MODEL_FLAG = "--model-file"

_DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")
# They set up CANN or Python, and no setting of a job.
_SETUP_SCRIPTS = re.compile(r"set_?env\.(ba)?sh|activate|conda\.sh|\.bashrc|\.?profile")


class Call(NamedTuple):
    words: tuple[str, ...]
    env: dict[str, str]
    place: str
    folder: str  # the working folder


@dataclass
class Trace:
    """The programs that a script would start, and what was assumed on the way."""

    assumed_unset: dict[str, None]
    assignments: dict[tuple[str, str], None]
    calls: list[Call] = field(default_factory=list)
    unread: dict[str, str] = field(default_factory=dict)  # by place: code that could have changed anything
    last_exit: str = ""
    has_probed: bool = False  # whether it asked for the hardware, and was answered


class Commands:
    def __init__(
        self,
        flow: Flow,
        expand: Expander,
        folder: Path,
        run_in: Callable[[ParsedScript, Node], Status],
        place: Callable[[], str],
    ) -> None:
        self.flow, self.scope, self.expand, self.folder = flow, flow.scope, expand, folder
        self.run_in, self.place = run_in, place
        self.trace = Trace(self.scope.assumed_unset, self.scope.history)
        self.functions: dict[str, tuple[ParsedScript, Node]] = {}
        self.last_capture: Status = True  # a bare assignment's status is that of its last `$(...)`
        self._shadowed: list[dict[str, Variable | None]] = []  # what each running function's locals hide

    def run(self, words: list[Word], stdin: str | None) -> Status:
        words, is_diverted = _without_redirections(words)
        prefix = []
        while words and words[0].assignment:
            prefix.append(words[0].assignment)
            words = words[1:]
        self.last_capture = True
        if words and isinstance(first := words[0].parts[0], Literal) and first.text in _DECLARATIONS:
            return self._declare(first.text, words[1:])
        fields = [field for word in words for field in self.expand.fields(word.parts)]
        if not fields:
            for assignment in prefix:
                self._assign(assignment)
            return self.last_capture
        with self._restoring(*(each.name for each in prefix)), self.flow.diverted() if is_diverted else nullcontext():
            for assignment in prefix:
                self._assign(assignment)
                self._export(assignment.name)
            return self._call(fields, stdin)

    def _call(self, words: list[str], stdin: str | None = None) -> Status:
        if not words:
            return True
        name, arguments = words[0], words[1:]
        if name in self.functions:
            return self._function(name, arguments)
        if name in _BUILTINS:
            return _BUILTINS[name](self, arguments)
        if name in ("exit", "return", "break", "continue"):
            return self._jump(name, arguments)
        if name == "printf" and arguments[:1] == ["-v"] and arguments[1:]:
            text = printf(arguments[2:])
            self.scope.assign(arguments[1], hole_for(arguments[1]) if text is None else text)
            return True
        printed = PROGRAMS[name](arguments) if name in PROGRAMS else stdin if words == ["cat"] else None
        if printed is not None:
            self.scope.budget.spend(1, len(printed) * 4)
            self.flow.output.append(printed)
            return True
        if (status := self._probe([*words, stdin or ""])) is not None:
            return status
        self.trace.calls.append(Call(tuple(words), self.scope.exported(), self.place(), self.scope.value("PWD")))
        # Only its name, since its arguments may hold a credential.
        self.flow.output.append(hole(f"the output of {posixpath.basename(name)}"))
        if script := _script_among(words):
            self.flow.apart(partial(self._child, script[0], script[1:]))
        return None

    def _probe(self, words: list[str]) -> Status:
        if found := answer(words, self.scope.has_npus):
            self.trace.has_probed |= not re.search("nvidia|rocm", " ".join(words))
            self.flow.output.append(found.output if words[0] != "test" else "")
        return found.status if found else None

    def test(self, operands: list[Operand]) -> Status:
        status = self._probe(["test", *(operand.text for operand in operands)])
        return holds(operands, self.expand.matches) if status is None else status

    def _assign(self, assignment: Assignment) -> None:
        name, old = assignment.name, self.scope.variables.get(assignment.name, Variable(()))
        if assignment.elements is not None:
            items = tuple(field for parts in assignment.elements for field in self.expand.fields(parts))
            if any(re.match(r"\[\w+\]=", item) for item in items):
                return self.scope.forget(name)
            kept = old.items if assignment.is_append else ()
            return self.scope.store(name, kept + items, is_opaque=assignment.is_append and old.is_opaque)
        value = self.expand.text(assignment.value)
        if assignment.subscript is None:
            return self.scope.assign(name, "".join(old.items[:1]) * assignment.is_append + value)
        at = self.expand.number(assignment.subscript)
        if at is None or not 0 <= at <= len(old.items) or old.is_opaque:
            return self.scope.forget(name)
        value = "".join(old.items[at : at + 1]) * assignment.is_append + value
        return self.scope.store(name, (*old.items[:at], value, *old.items[at + 1 :]))

    def _export(self, name: str, is_exported: bool = True) -> None:
        variable = self.scope.find(name) or Variable((hole_for(name),))
        self.scope.variables[name] = variable._replace(is_exported=is_exported)

    def _declare(self, command: str, words: list[Word]) -> Status:
        """Evaluates export, local and the like. As in bash, all words are expanded before the first takes effect."""
        before, options = self.scope.variables, ""
        declared: dict[str, Variable | None] = {}
        for word in words:
            self.scope.budget.spend(len(before) // 8)
            self.scope.variables = dict(before)
            if word.assignment:
                self._assign(word.assignment)
                declared[word.assignment.name] = self.scope.variables[word.assignment.name]
                continue
            for text in self.expand.fields(word.parts):
                name, equals, value = text.partition("=")
                if text.startswith("-"):
                    options += text
                elif not NAME.fullmatch(name):
                    self.trace.unread[self.place()] = f"what `{command}` sets here is known only at run time"
                else:
                    self.scope.history[name, value] = None
                    declared[name] = Variable((value,)) if equals else None
        self.scope.variables = before
        for name, variable in declared.items() if "f" not in options else ():
            is_local = bool(self._shadowed) and command in ("local", "declare", "typeset") and "g" not in options
            if is_local:
                self._shadowed[-1].setdefault(name, before.get(name))
            if command != "export" and set(options) & set("Ainlu"):
                self.scope.forget(name)
            elif variable or is_local:
                self.scope.store(name, variable.items if variable else (), bool(variable and variable.is_opaque))
            if command == "export" or "x" in options:
                self._export(name, "n" not in options)
        return True

    @contextmanager
    def _restoring(self, *names: str) -> Iterator[dict[str, Variable | None]]:
        hidden = {name: self.scope.variables.get(name) for name in names}
        try:
            yield hidden
        finally:
            for name, variable in hidden.items():
                if variable is None:
                    self.scope.variables.pop(name, None)
                else:
                    self.scope.variables[name] = variable

    def _function(self, name: str, arguments: list[str]) -> Status:
        with self._restoring("@") as hidden:
            self._shadowed.append(hidden)
            self.scope.variables["@"] = Variable(tuple(arguments))
            try:
                return self.flow.run_until("return", partial(self.run_in, *self.functions[name]))
            finally:
                self._shadowed.pop()

    def _jump(self, kind: str, arguments: list[str]) -> Status:
        if kind == "exit":
            self.trace.last_exit = self.place()
        if kind in ("break", "continue"):
            if arguments not in ([], ["1"]):
                raise unreadable()
            raise Jump(kind)
        raise Jump(kind, arguments[0] == "0" if arguments and is_known(arguments[0]) else None)

    def _find(self, path: str) -> tuple[str, Path] | None:
        """Returns a file's name in the script, and its path here. A launch may start in a folder above the script."""
        whole = self._absolute(path)
        names = [whole]
        if whole.startswith(hole("$PWD")):
            starts = (SCRIPT_FOLDER + "/.." * level for level in range(MAX_LEVELS_UP + 1))
            names = [start + whole.removeprefix(hole("$PWD")) for start in starts]
        for name in names:
            self.scope.budget.spend(20)
            rest = name.removeprefix(SCRIPT_FOLDER)
            here = os.path.normpath(f"{self.folder if rest != name else ''}{from_shell(rest, lambda _: '')}")
            if is_known(rest) and os.path.isfile(here):
                return name, Path(here)
        return None

    def _read(self, name: str, path: Path) -> Status:
        text = read_script(path)
        self.scope.budget.spend(50, len(text) * 8)
        source = ParsedScript.parse(str(path), text)
        with self._restoring("BASH_SOURCE"):
            self.scope.variables["BASH_SOURCE"] = Variable((name,))
            return self.flow.run_until("return", partial(self.run_in, source, source.root))

    def _source(self, arguments: list[str]) -> Status:
        path = "".join(arguments[:1])
        if _SETUP_SCRIPTS.fullmatch(posixpath.basename(path)):
            return None
        if found := self._find(path):
            with self._restoring(*["@"] * bool(arguments[1:])):
                if arguments[1:]:
                    self.scope.variables["@"] = Variable(tuple(arguments[1:]))
                return self._read(*found)
        if model := re.search(r"(?:^|/)models/([\w.+-]+)\.sh$", path, re.ASCII):
            self.scope.store("MODEL_ARGS", (MISSING_MODEL_FLAG, model[1]))
        else:
            name = posixpath.basename(from_shell(path, lambda _: "..."))
            self.trace.unread[self.place()] = f"the sourced file {name} is not here"
        return None

    def _child(self, path: str, arguments: list[str]) -> Status:
        """Evaluates another script, which inherits only the exported variables."""
        if not (found := self._find(path)):
            return None
        kept = {name: v for name, v in self.scope.variables.items() if v.is_exported or name == "PWD"}
        own = {"0": (found[0],), "@": tuple(arguments), "IFS": (USUAL_IFS,)}
        self.scope.variables = kept | {name: Variable(items) for name, items in own.items()}
        return self._read(*found)

    def _absolute(self, path: str) -> str:
        return path if path.startswith("/") or not is_known(path[:1]) else f"{self.scope.value('PWD')}/{path}"

    def _cd(self, arguments: list[str]) -> Status:
        paths = [word for word in arguments if word not in ("--", "-P", "-L")] or [self.scope.value("HOME")]
        path = hole("$OLDPWD") if paths[0] == "-" else self._absolute(paths[0])
        start, slash, rest = path.partition("/")
        rest = posixpath.normpath(rest) if is_known(rest) else rest
        self.scope.variables["PWD"] = Variable((start + (slash + rest if rest != "." else "") or "/",))
        return True

    def _pwd(self, _: list[str]) -> Status:
        self.flow.output.append(self.scope.value("PWD") + "\n")
        return True

    def _set(self, arguments: list[str]) -> Status:
        for at, word in enumerate(arguments):
            if word == "--" or not (word.startswith(("-", "+")) or arguments[at - 1].endswith("o")):
                self.scope.variables["@"] = Variable(tuple(arguments[at + (word == "--") :]))
                break
            if re.fullmatch(r"[-+]\w*a\w*|allexport", word):
                self.scope.exports_all = not arguments[at - (word == "allexport")].startswith("+")
        return True

    def _shift(self, arguments: list[str]) -> Status:
        old, count = self.scope.variables["@"], calculate("".join(arguments[:1]) or "1", self.scope)
        if count is None or old.is_opaque:
            self.scope.forget("@")
            return None
        if is_possible := 0 <= count <= len(old.items):
            self.scope.store("@", old.items[count:])
        return is_possible

    def _unset(self, arguments: list[str]) -> Status:
        for word in arguments if "-f" not in arguments else ():
            name, bracket, _ = word.partition("[")
            if NAME.fullmatch(name):
                unset = Variable((USUAL_IFS,) if name == "IFS" else ())
                self.scope.variables[name] = Variable((hole_for(name),), False, True) if bracket else unset
        return True

    def _read_input(self, arguments: list[str]) -> Status:
        for name in filter(NAME.fullmatch, [*arguments, "REPLY", "OPTARG"]):
            self.scope.forget(name)
        return None

    def _let(self, arguments: list[str]) -> Status:
        last = [None, *(calculate(argument, self.scope) for argument in arguments)][-1]
        return None if last is None else bool(last)

    def _test(self, arguments: list[str]) -> Status:
        self.scope.budget.spend(len(arguments) ** 2 // 8)
        return self.test([Operand(word) for word in arguments])

    def _eval(self, arguments: list[str]) -> Status:
        if arguments not in ([hole(f"the output of {name}")] for name in ("conda", "mamba", "micromamba")):
            self.trace.unread[self.place()] = "`eval` is not followed"
        return None

    def _exec(self, arguments: list[str]) -> Status:
        if arguments:
            raise Jump("exit", self._call(arguments))
        return True

    def _env(self, arguments: list[str]) -> Status:
        def run() -> Status:
            words = list(arguments)
            while words and NAME.fullmatch(words[0].partition("=")[0]) and "=" in words[0]:
                name, _, value = words.pop(0).partition("=")
                self.scope.assign(name, value)
                self._export(name)
            return self._call(words or ["printenv"])

        return self.flow.apart(run)


def _without_redirections(words: list[Word]) -> tuple[list[Word], bool]:
    """Removes redirections, and returns whether one of them redirects standard output."""
    operators = [word.operator for word in words]
    if any(operator and not re.search("[<>]", operator) for operator in operators):
        raise unreadable()
    kept = [word for word, before in zip(words, ["", *operators], strict=False) if not before and not word.operator]
    return kept, any(re.match("[1&]?>", operator) for operator in operators)


def _script_among(words: list[str]) -> list[str]:
    """Returns the script that a command starts, with its arguments. vime's own supervisor starts train.sh."""
    if words[2:3] == ["start"] and words[1].endswith("/supervise.py"):
        return [f"{posixpath.dirname(words[1])}/train.sh"]
    if posixpath.basename(words[0]) in ("bash", "sh"):
        words = words[1:]
        while words and re.fullmatch("-[exuv]+", words[0]):
            words = words[1:]
    return words if words and words[0].endswith(".sh") else []


_BUILTINS: dict[str, Callable[[Commands, list[str]], Status]] = {
    **dict.fromkeys((":", "true"), lambda commands, arguments: True),
    **dict.fromkeys(("source", "."), Commands._source),
    **dict.fromkeys(("cd", "pushd"), Commands._cd),
    **dict.fromkeys(("read", "mapfile", "readarray", "getopts"), Commands._read_input),
    **dict.fromkeys(("time", "nohup"), Commands._call),
    "false": lambda commands, arguments: False,
    "popd": lambda commands, arguments: commands._cd(["-"]),
    "[": lambda commands, arguments: commands._test(arguments[:-1]),
    "test": Commands._test,
    "pwd": Commands._pwd,
    "set": Commands._set,
    "shift": Commands._shift,
    "unset": Commands._unset,
    "let": Commands._let,
    "eval": Commands._eval,
    "exec": Commands._exec,
    "env": Commands._env,
}
