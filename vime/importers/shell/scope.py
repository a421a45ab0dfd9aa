"""A script's variables. The arguments are the array `@`, and the working folder is `PWD`."""

import re

from vime.importers.shell.values import Budget, Variable, Variables, hole, hole_for

# Set in any shell that would run the script, so a default for one of them is never taken.
_ALWAYS_SET = re.compile(r"HOME|USER|PATH|PWD|HOSTNAME|S?RANDOM|SECONDS|E?UID|PPID|SHELL|SLURM\w+|[?$!_-]")


class Scope:
    def __init__(self, variables: Variables, budget: Budget) -> None:
        self.variables, self.budget = variables, budget
        self.exports_all = False
        self.assumed_unset: dict[str, None] = {}  # read before any assignment, and taken not to be inherited
        self.history: dict[tuple[str, str], None] = {}  # every assignment, for finding credentials

    def find(self, name: str) -> Variable | None:
        """None for one that the script has not set, and that the launching shell may or may not have."""
        if name.isdecimal() and name != "0":
            arguments = self.variables["@"]
            if arguments.is_opaque:
                return Variable((hole_for(name),))
            position = int(name[:9])
            return Variable(arguments.items[position - 1 : position]) if arguments.items else None
        if name == "#":
            arguments = self.variables["@"]
            return Variable((hole("$#") if arguments.is_opaque else str(len(arguments.items)),))
        if name in self.variables or not _ALWAYS_SET.fullmatch(name):
            return self.variables.get("@" if name == "*" else name)
        return Variable((hole_for(name),))

    def value(self, name: str) -> str:
        variable = self.find(name)
        return hole_for(name) if variable is None else "".join(variable.items[:1])

    def assign(self, name: str, value: str) -> None:
        old = self.variables.get(name, Variable(()))
        self.history[name, value] = None
        if old.is_opaque:
            self.forget(name)
        else:
            self.store(name, (value, *old.items[1:]))

    def store(self, name: str, items: tuple[str, ...], is_opaque: bool = False) -> None:
        self.budget.spend(1, len(items) + sum(map(len, items)) // 8)
        is_exported = self.exports_all or self.variables.get(name, Variable(())).is_exported
        self.variables[name] = Variable(items, is_exported, is_opaque)

    def forget(self, name: str) -> None:
        """Neither its items nor their number are known from here on."""
        self.store(name, (hole_for(name),), is_opaque=True)

    def exported(self) -> dict[str, str]:
        self.budget.spend(len(self.variables) // 8)
        return {name: v.items[0] for name, v in self.variables.items() if v.is_exported and len(v.items) == 1}
