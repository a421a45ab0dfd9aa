"""Takes an output back to a checkpoint. What came after it moves to previous/, and nothing is deleted."""

import re
import shutil
from pathlib import Path

from vime.runtime.output.checkpoints.store import MODEL_SETTINGS
from vime.runtime.output.metrics import read_metrics
from vime.runtime.output.paths import Output
from vime.runtime.output.tracking import STATE_FILE
from vime.runtime.system.results import checkpoints_by_step, move, new_aside_folder


def rewind(output: Output, step: int) -> Path | None:
    """Moves the results after `step` aside. Returns their new folder, or None if there were none."""
    later = [folder for number, folder in checkpoints_by_step(output.root).items() if number > step]
    if not (later or any(line["step"] > step for line in read_metrics(output.metrics))):
        return None
    # Without its state, W&B or SwanLab gets a new run, since neither can forget steps.
    whole = [output.model, output.root / MODEL_SETTINGS, output.root / STATE_FILE]
    aside = new_aside_folder(output.root)
    for path in filter(Path.exists, [output.metrics, output.job_file]):
        shutil.copy2(path, aside)
    # In this order, an interrupted rewind leaves a run that resumes from one of its own checkpoints.
    for path in filter(
        Path.exists,
        [*whole, *_after(output.root, step), *later, *_after(output.samples, step), *_after(output.rollouts, step)],
    ):
        (target := aside / path.relative_to(output.root)).parent.mkdir(exist_ok=True)
        move(path, target)
    return aside


def set_later_rollouts_aside(output: Output, step: int) -> None:
    """Moves the rollouts after `step` to superseded/ at a resume, so that no query mixes two runs of one step."""
    for path in _after(output.rollouts, step):
        (folder := output.rollouts / "superseded").mkdir(exist_ok=True)
        path.replace(folder / path.name)


def _after(folder: Path, step: int) -> list[Path]:
    """The entries that are named after a later step, such as step-7.jsonl or model-step-7."""
    steps = ((path, re.search(r"step-(\d+)(?:\.\w+|-\d+)?$", path.name)) for path in folder.glob("*"))
    return [path for path, found in steps if found and int(found[1]) > step]
