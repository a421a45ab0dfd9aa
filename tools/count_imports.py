"""Counts the scripts that `vime import` takes with nothing unsupported, and what blocks the others. It runs none.

Usage: count_imports.py CLONE..., for clones of slime, verl and verl-recipe. docs/import.md has the results.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vime.importers.script import import_script
from vime.spec import InputError

# Patterns for what import lists as unsupported. A script counts under the first that matches.
CAUSES = {
    "A training program that import does not know": r"found no command|its loop and|without end",
    "Images": r"without images",
    "A critic": r"no critic",
    "Distillation": r"no distillation",
    "Routing replay": r"no routing replay",
    "A model family that vime lacks": r"model family|not of a family",
    "FP8, INT4 or FP16": r"bfloat16;|in bfloat16|in FP8",
    "Tools as classes, or another rollout loop": r"docs/agents\.md|--rollout-function-path",
    "A reward model, or another scorer": r"no reward model|no such scorer",
    "Another estimator, loss or correction": r"vime has (grpo|vanilla)|rollout_correction|KL penalty|logprobs|-tis-",
    "Training draft heads": r"draft heads",
    "Master weights in bfloat16": r"master weights",
    "A staleness that is not a whole number of steps": r"counts whole steps",
    "Something else": r"",
}


class Script(NamedTuple):
    path: Path
    is_for_npus: bool

    @property
    def env(self) -> dict[str, str]:
        return {"DEVICE": "npu"} if self.is_for_npus else {}

    def cause(self) -> str | None:
        try:
            blocked = str(import_script(self.path, env=self.env).grouped("unsupported") or "")
        except InputError as error:
            blocked = str(error)
        return next(cause for cause, pattern in CAUSES.items() if re.search(pattern, blocked)) if blocked else None


def scripts_in(clone: Path) -> Iterator[Script]:
    for path in sorted(clone.rglob("*.sh")):
        text = path.read_text(errors="replace")
        if re.search("adv_estimator|advantage-estimator", text):
            is_named = re.search("npu|ascend", str(path.relative_to(clone)))
            yield Script(path, bool(is_named or re.search('device="?npu|ASCEND|HCCL', text)))


def main(clones: list[Path]) -> None:
    counts: Counter[tuple[str, bool]] = Counter()
    rows = [f"{clone.name}: {what}" for clone in clones for what in ("scripts", "nothing unsupported")]
    for clone in clones:
        for script in scripts_in(clone):
            for row in (f"{clone.name}: scripts", script.cause() or f"{clone.name}: nothing unsupported"):
                counts[row, script.is_for_npus] += 1
    print("| | All | For NPUs |\n|---|---|---|")
    for row in (*rows, *CAUSES):
        print(f"| {row} | {counts[row, False] + counts[row, True]} | {counts[row, True]} |")


if __name__ == "__main__":
    main([Path(argument).resolve() for argument in sys.argv[1:]])
