"""Says in a few lines how a job differs from the one that its folder was compiled from."""

import json
import re
from pathlib import Path
from typing import Any

from vime.spec.job_file import JobFile, JobFileError
from vime.spec.models import Job

MAX_LINES, MAX_CHARACTERS = 8, 60


def describe_changes(folder: Path, job: Job) -> list[str]:
    """Lists the changed keys, first those that affect a resume. Empty if the folder has no readable job."""
    from vime.runtime.output.checkpoints.settings import flattened, resume_effects

    try:
        old, new = JobFile.read(folder / "job.json"), JobFile.of(job)
    except JobFileError:
        return []
    before, after = (flattened(_by_node_name(each.job)) | {"vime": each.vime_version} for each in (old, new))
    keys = [key for key in {**after, **before} if before.get(key) != after.get(key)]
    effects = resume_effects(old.job, job)

    def effect_of(key: str) -> str:
        return next((text for name, text in effects.items() if _is_within(key, name) or _is_within(name, key)), "")

    lines = [
        "; ".join(filter(None, [f"{key} {_shown(before.get(key))} -> {_shown(after.get(key))}", effect_of(key)]))
        for key in sorted(keys, key=lambda key: not effect_of(key))
    ]
    return lines if len(lines) <= MAX_LINES else [*lines[: MAX_LINES - 1], f"and {len(lines) - MAX_LINES + 1} more"]


def _is_within(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"{section}.")


def _by_node_name(job: Job) -> dict[str, Any]:
    """The job's settings, with its nodes as a map, so that one changed node is one line."""
    settings, shared = job.model_dump(mode="json", exclude_none=True), list(job.cluster.devices)
    nodes = settings["cluster"].get("nodes", ())
    own = {node.pop("name"): {key: value for key, value in node.items() if value != shared} for node in nodes}
    settings["cluster"]["nodes"] = own
    return settings


def _shown(value: Any) -> str:
    if value is None:
        return "(none)"
    if isinstance(value, float):
        return re.sub(r"e(-?)\+?0*", r"e\1", repr(value))
    is_plain = isinstance(value, str) and re.fullmatch(r"[\w./:@*+-]+", value)
    text: str = value if is_plain else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= MAX_CHARACTERS else f"{text[: MAX_CHARACTERS // 2]}...{text[-MAX_CHARACTERS // 2 :]}"
