"""Evaluates a script's statements."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from tree_sitter import Node

from vime.importers.shell.arithmetic import calculate
from vime.importers.shell.commands import SCRIPT_FOLDER, Commands, Trace
from vime.importers.shell.expansion import Expander
from vime.importers.shell.flow import Flow
from vime.importers.shell.programs import Operand, negate
from vime.importers.shell.source import ParsedScript
from vime.importers.shell.values import (
    USUAL_IFS,
    Budget,
    Scope,
    ScriptError,
    Status,
    Variable,
    hole,
    hole_for,
    is_known,
    to_shell,
)
from vime.importers.shell.words import Scanner, Word, unreadable

_SIMPLE = {
    *("command", "variable_assignment", "variable_assignments"),
    *("declaration_command", "unset_command", "test_command"),
}
# What may follow a simple statement. Anything else means that tree-sitter has cut it short.
_STATEMENT_END = re.compile(r"(?:[ \t]|\\\n)*(?:[\n;&|)`#]|\d*[<>])")
_MAX_DEPTH = 60


def follow(
    path: Path,
    text: str,
    arguments: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    is_enough: Callable[[Trace], bool] = lambda trace: True,
    has_npus: bool | None = None,
) -> Trace:
    """Traces what a script would run. If it exits early for a missing variable, it is run again with that set."""
    own_path = Variable((f"{SCRIPT_FOLDER}/{to_shell(path.resolve().name)}",))
    given = {name: to_shell(value) for name, value in (env or {}).items()}
    variables = {name: Variable((value,)) for name, value in given.items()}
    variables |= {"@": Variable(tuple(map(to_shell, arguments))), "IFS": Variable((USUAL_IFS,))}
    variables |= {"0": own_path, "BASH_SOURCE": own_path}
    source, budget = ParsedScript.parse(str(path), text), Budget()
    while True:
        scope = Scope(dict(variables), budget)
        scope.given, scope.has_npus = given, has_npus
        scope.history.update(dict.fromkeys(given.items()))
        trace = _Interpreter(scope, path.resolve().parent, source).follow()
        wanted = next(reversed(trace.assumed_unset), "@")
        if is_enough(trace) or not trace.last_exit or wanted in variables:
            return trace
        variables[wanted] = Variable((hole_for(wanted),))


def _statements(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.is_named and node.type != "comment"]


class _Interpreter:
    def __init__(self, scope: Scope, folder: Path, source: ParsedScript) -> None:
        self.scope, self.flow, self.expand = scope, Flow(scope), Expander(scope, self._capture)
        self.commands = Commands(self.flow, self.expand, folder, self.run_in, self.place)
        self.source, self.offset, self.depth = source, 0, 0

    def follow(self) -> Trace:
        try:
            self.flow.apart(partial(self.run, self.source.root))
        except (ScriptError, RecursionError) as error:
            cause = error if isinstance(error, ScriptError) else "it is nested too deeply; write it more plainly"
            raise ScriptError(f"{self.source.place(self.offset)}: {cause}") from None
        return self.commands.trace

    def place(self) -> str:
        self.scope.budget.spend(1, self.offset // 32)
        return self.source.place(self.offset)

    def run_in(self, source: ParsedScript, node: Node) -> Status:
        """Runs a statement of another source file. After an error, the position stays where it occurred."""
        outer, self.source = (self.source, self.offset), source
        try:
            status = self.run(node)
        except ScriptError:
            raise
        except Exception:
            self.source, self.offset = outer
            raise
        self.source, self.offset = outer
        return status

    def run(self, node: Node, end: int | None = None, stdin: str | None = None) -> Status:
        """Runs a statement. `end` is where its redirections end, and `stdin` is its here-document."""
        self.offset = node.start_byte
        self.scope.budget.spend(4 + node.child_count // 4)
        if self.depth > _MAX_DEPTH:
            raise ScriptError("it calls or sources itself without end, or is nested too deeply; remove that part")
        self.depth += 1
        try:
            if node.type in _SIMPLE:
                return self._simple(node.start_byte, end or node.end_byte, stdin)
            if node.type not in _HANDLERS or any(child.is_missing for child in node.children):
                raise unreadable()
            if node.type in ("list", "pipeline", "negated_command"):
                # tree-sitter hangs the last command's redirections on the whole chain.
                return self._chain(node, partial(self.run, _statements(node.children)[-1], end, stdin))
            if end and ">" in re.sub(r"2>&?", "", self.source.text[node.end_byte : end]):
                with self.flow.diverted():
                    return _HANDLERS[node.type](self, node)
            return _HANDLERS[node.type](self, node)
        finally:
            self.depth -= 1

    def _scan(self, start: int, end: int) -> Scanner:
        return Scanner(self.source, start, end, self.scope.budget)

    def _simple(self, start: int, end: int, stdin: str | None) -> Status:
        if not _STATEMENT_END.match(self.source.text, end):
            raise unreadable()
        if self.source.text.startswith("[[", start):
            return self._test(self._scan(start + 2, self.source.text.rfind("]]", start, end)).words(True))
        return self.commands.run(self._scan(start, end).words(), stdin)

    def _test(self, words: list[Word]) -> Status:
        self.scope.budget.spend(len(words) ** 2 // 8)
        operands: list[Operand] = []
        for word in words:
            is_pattern = bool(operands) and operands[-1].text in ("=", "==", "!=")
            text = word.operator or (self.expand.pattern if is_pattern else self.expand.text)(word.parts)
            operands.append(Operand(text, text))
        return self.commands.test(operands)

    def _block(self, nodes: Sequence[Node]) -> Status:
        status: Status = True
        for at, node in enumerate(nodes):
            if node.is_named and node.type != "comment":
                is_background = at + 1 < len(nodes) and nodes[at + 1].type == "&"
                status = self.flow.apart(partial(self.run, node)) if is_background else self.run(node)
        return status

    def _group(self, node: Node) -> Status:
        if node.type == "subshell":
            return self.flow.apart(lambda: self._block(node.children))
        if node.children and node.children[0].type == "((":
            return self._is_not_zero(self._arithmetic(node.start_byte + 2, node.end_byte - 2))
        return self._block(node.children)

    def _arithmetic(self, start: int, end: int) -> str:
        return self.expand.text(self._scan(start, end).parts(is_quoted=True))

    def _is_not_zero(self, expression: str) -> Status:
        number = calculate(expression, self.scope)
        return None if number is None else bool(number)

    def _chain(self, node: Node, run_last: Callable[[], Status] | None = None) -> Status:
        *before, last = _statements(node.children)
        run_last = run_last or partial(self.run, last)
        if any(child.type == "ERROR" for child in node.children):
            raise unreadable()
        if node.type == "negated_command":
            return negate(run_last())
        if node.type == "pipeline":
            with self.flow.diverted():
                for stage in before:
                    self.flow.apart(partial(self.run, stage))
            return self.flow.apart(run_last)
        if any(child.type == "&&" for child in node.children):
            return self.flow.choose(self.run(before[0]), run_last, lambda: False)
        return self.flow.choose(self.run(before[0]), lambda: True, run_last)

    def _redirected(self, node: Node) -> Status:
        body = node.child_by_field_name("body")
        document = next((child for child in node.children if child.type == "heredoc_redirect"), None)
        if body is None:
            self.flow.output.append(hole("a file's content"))
            return None
        if document is None:
            return self.run(body, node.end_byte)
        marker = next(child for child in document.children if child.type == "heredoc_start")
        start = self.source.text.find("\n", marker.end_byte) + 1
        end = max(start, self.source.text.rfind("\n", 0, document.children[-1].end_byte - 1) + 1)
        text = self.source.text[start:end]
        if not re.search(r"""['"\\]""", self.source.text[marker.start_byte : marker.end_byte]):
            text = self.expand.text(self._scan(start, end).parts(is_quoted=True, is_document=True))
        text = re.sub(r"(?m)^\t+", "", text) if document.children[0].type == "<<-" else text
        if not self.source.text[marker.end_byte : start].strip():
            return self.run(body, document.start_byte, text)
        with self.flow.diverted():  # into a file or a pipe
            self.run(body, document.start_byte, text)
        self.flow.output.append(hole("a command's output"))
        return None

    def _if(self, node: Node) -> Status:
        clauses = [child for child in node.children if child.type in ("elif_clause", "else_clause")]
        return self._clauses([[c for c in node.children if c not in clauses], *(c.children for c in clauses)])

    def _clauses(self, clauses: Sequence[Sequence[Node]]) -> Status:
        kinds = [node.type for node in clauses[0]] if clauses else []
        if "then" not in kinds:
            return self._block(clauses[0]) if clauses else True
        condition, body = clauses[0][: kinds.index("then")], clauses[0][kinds.index("then") :]
        return self.flow.choose(self._block(condition), lambda: self._block(body), lambda: self._clauses(clauses[1:]))

    def _case(self, node: Node) -> Status:
        keyword = next(child for child in node.children if child.type == "in")
        words = self._scan(node.children[0].end_byte, keyword.start_byte).words(True)
        if len(words) != 1 or any(child.type == "ERROR" for child in node.children):
            raise unreadable()
        items = [child for child in node.children if child.type == "case_item"]
        return self._case_items(self.expand.text(words[0].parts), items)

    def _case_items(self, subject: str, items: Sequence[Node]) -> Status:
        if not items:
            return True
        kinds = [child.type for child in items[0].children]
        if ")" not in kinds or {";&", ";;&"} & set(kinds):
            raise unreadable()
        closing, *body = items[0].children[kinds.index(")") :]
        words = self._scan(items[0].start_byte, closing.start_byte).words()
        patterns = [self.expand.pattern(word.parts) for word in words if not word.operator]
        is_match: Status = True if "*" in patterns else None
        if is_known(subject + "".join(patterns)):
            is_match = any(self.expand.matches(subject, pattern) for pattern in patterns)
        return self.flow.choose(is_match, lambda: self._block(body), lambda: self._case_items(subject, items[1:]))

    def _while(self, node: Node) -> Status:
        def condition() -> Status:
            status = self._block(node.children[:-1])
            return negate(status) if node.children[0].type == "until" else status

        return self.flow.repeat(condition, partial(self.run, node.children[-1]))

    def _c_style_for(self, node: Node) -> Status:
        opening, closing = (child for child in node.children if child.type in ("((", "))"))
        start, end = opening.end_byte, closing.start_byte
        cuts = [start - 1, *(at for at in range(start, end) if self.source.text[at] == ";"), end]
        if len(cuts) != 4:
            raise unreadable()

        def clause(number: int) -> Status:
            return self._is_not_zero(self._arithmetic(cuts[number] + 1, cuts[number + 1]).strip() or "1")

        clause(0)
        return self.flow.repeat(partial(clause, 1), partial(self.run, node.children[-1]), partial(clause, 2))

    def _for(self, node: Node) -> Status:
        name = self.source.text[node.children[1].start_byte : node.children[1].end_byte]
        values = list(self.scope.variables["@"].items)
        if node.children[2].type == "in":
            last = [node.children[2], *node.children_by_field_name("value")][-1]
            words = self._scan(node.children[2].end_byte, last.end_byte).words()
            values = [field for word in words for field in self.expand.fields(word.parts)]

        def visit(value: str) -> Status:
            self.scope.assign(name, value)
            return self.run(node.children[-1])

        if node.children[0].type == "for" and all(map(is_known, values)):
            return self.flow.each(partial(visit, value) for value in values)
        return self.flow.repeat(lambda: None, partial(visit, hole_for(name)))

    def _define(self, node: Node) -> Status:
        name, body = node.child_by_field_name("name"), node.child_by_field_name("body")
        if name is None or body is None:
            raise unreadable()
        self.commands.functions[self.source.text[name.start_byte : name.end_byte]] = (self.source, body)
        return True

    def _capture(self, node: Node) -> str:
        offset = self.offset
        with self.flow.diverted() as printed:
            self.commands.last_capture = self.flow.apart(lambda: self._block(node.children))
        self.offset = offset
        is_file = any(child.type == "file_redirect" for child in node.children)
        return hole("a file's content") if is_file else "".join(printed).rstrip("\n")


_HANDLERS: dict[str, Callable[[_Interpreter, Node], Status]] = {
    **dict.fromkeys(("program", "compound_statement", "subshell", "do_group"), _Interpreter._group),
    **dict.fromkeys(("list", "pipeline", "negated_command"), _Interpreter._chain),
    "redirected_statement": _Interpreter._redirected,
    "file_redirect": lambda shell, node: None,
    "if_statement": _Interpreter._if,
    "case_statement": _Interpreter._case,
    "while_statement": _Interpreter._while,
    "c_style_for_statement": _Interpreter._c_style_for,
    "for_statement": _Interpreter._for,
    "function_definition": _Interpreter._define,
}
