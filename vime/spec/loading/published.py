"""The settings of a job that are safe to publish in a tracker, a report or a model's folder."""

from collections.abc import Mapping
from typing import Any, get_args

from vime.spec.credentials import masked
from vime.spec.loading.tree import KeyPath
from vime.spec.loading.validation import choices_at, fields_at
from vime.spec.models import Job
from vime.spec.models.rewards import RewardName

HIDDEN = "<hidden>"

# The keys whose text is shown. Any other text is hidden, so a new key is private until it is listed here.
_PUBLIC_TEXT = {
    *("name", "path", "weights", "reference", "model_type", "chat_template"),
    *("prompt_key", "label_key", "prompt_suffix", "function", "generate", "tools", "stop", "by", "best"),
}
_SMALLEST_PIN = 100_000  # a whole number as long as this may be a password


def published_settings(job: Job | Mapping[str, Any]) -> dict[str, Any]:
    """Returns the job's settings as nested maps, with HIDDEN for each value that could be a credential.

    Lint cannot recognise every credential, and an older job.json may hold one. So a map of free-form arguments
    keeps only its names, its switches and its small numbers. A job may be given as the map that job.json holds.
    """
    settings = job.model_dump(mode="json") if isinstance(job, Job) else job
    return {name: _published(value, (name,)) for name, value in settings.items()}


def _published(value: Any, path: KeyPath) -> Any:
    if str(path[-1]) not in fields_at(path[:-1]) and not fields_at(path):
        return value if _is_harmless(value) else HIDDEN
    if isinstance(value, str) and value in get_args(RewardName) and "by" in fields_at(path):
        return value
    if isinstance(value, dict):
        return {masked(name): _published(inner, (*path, name)) for name, inner in value.items()}
    if isinstance(value, list):
        return [_published(item, (*path, at) if isinstance(item, dict) else path) for at, item in enumerate(value)]
    if isinstance(value, str) and value not in choices_at(path):
        return masked(value) if path[-1] in _PUBLIC_TEXT else HIDDEN
    return value


def _is_harmless(value: Any) -> bool:
    return value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < _SMALLEST_PIN)
