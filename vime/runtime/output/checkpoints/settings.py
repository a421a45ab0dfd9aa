"""The settings that decide what a job learns, and how they differ from those of a checkpoint."""

import json
from typing import Any

from vime.runtime.data.files import data_files
from vime.runtime.output.checkpoints.fingerprints import (
    MISSING,
    files_fingerprint,
    is_same_content,
    model_fingerprint,
    text_fingerprint,
)
from vime.runtime.system.errors import JobError
from vime.runtime.system.results import differences
from vime.spec.models import Job
from vime.spec.models.base import Section, as_tuple
from vime.spec.models.defaults import with_defaults, with_values
from vime.spec.models.rewards import CustomReward, Reward

CONTEXT = "rollout.max_context_tokens"

_LEARNING_KEYS: dict[str, Any] = {
    "seed": True,
    "model": {"dtype", "config_overrides"},
    "data": {"prompt_key", "label_key", "prompt_suffix", "chat_template", "shuffle", "max_prompt_tokens"},
    "rollout": {
        *("prompts_per_step", "samples_per_prompt", "max_response_tokens", "max_context_tokens"),
        *("temperature", "top_p", "top_k", "stop", "generate", "generate_args", "tools", "max_turns", "agent"),
    },
    "train": {"backend", "samples_per_update", "optimizer", "lora", "overlap", "backend_args"},
    "algorithm": True,
}
# These only decide whether a job can go on, or how fast.
_LIMITS = {
    "algorithm": {"dynamic_sampling": {"max_rounds"}},
    "rollout": {"agent": {"timeout", "on_error", "processes"}},
}
_MODEL_KEYS = ("model.path", "model.weights", "model.reference")


def learning_settings(job: Job) -> dict[str, Any]:
    """The settings that a resume compares, by dotted key, with a fingerprint for each file."""
    model = job.model
    paths = [model.path, model.weights, *[model.reference] * bool(job.algorithm.kl_loss_coef)]
    by_path = {path: model_fingerprint(path) for path in set(paths)}
    files = {key: by_path[path] for key, path in zip(_MODEL_KEYS, paths, strict=False)}
    files |= {f"{key}.path": _data_fingerprint(source.path) for key, source in job.sources.items()}
    if model.chat_template:
        files["model.chat_template"] = files_fingerprint([model.chat_template])
    return _values(job) | files


def basis_of(job: Job, metric: str) -> str:
    """A fingerprint of what a score is measured on. Its values compare only while that stays the same."""
    kind, _, rest = metric.partition("/")
    measured = [job.eval.sets[rest.partition("/")[0]]] if kind == "eval" and job.eval else job.sources.values()
    parts = (
        (_data_fingerprint(rows.path), _learnt(rows.reward), rows.model_dump(exclude={"path", "reward"}))
        for rows in measured
    )
    return text_fingerprint("".join(sorted(json.dumps(part, sort_keys=True) for part in parts)))


def changed_settings(saved: dict[str, Any], now: dict[str, Any], job: Job) -> list[str]:
    """A line for each difference. `now` is `learning_settings(job)`."""
    saved = _defaults_of_later_keys(saved, job) | saved
    unchanged = [key for key in _MODEL_KEYS if key in saved and key in now and is_same_content(saved[key], now[key])]
    # A single-turn episode never reaches the default limit, which moves with eval.max_response_tokens.
    if not job.rollout.is_multi_turn and has_default_context(job):
        unchanged.append(CONTEXT)
    return differences(saved | {key: now[key] for key in unchanged}, now)


def resume_effects(old: Job, new: Job) -> dict[str, str]:
    """By key, what a resume would make of a change of spec. Files are not read, so their content is left open."""
    refused = [line.partition(": ")[0] for line in changed_settings(_values(old), _values(new), new)]
    if new.train.optimizer.schedule != "constant":
        refused += ["train.steps", "train.epochs"]
    files = [*_MODEL_KEYS[: 2 + bool(new.algorithm.kl_loss_coef)], "model.chat_template"]
    files += [f"{key}.path" for key in {*old.sources, *new.sources}]
    refusal = "a running job will refuse to resume"
    effects = dict.fromkeys(refused, refusal) | dict.fromkeys(files, f"{refusal} if the files differ")
    return effects | {"output_root": "the job will not find its earlier results"}


def has_default_context(job: Job) -> bool:
    default = with_defaults(with_values(job, {CONTEXT: None})).rollout.max_context_tokens
    return job.rollout.max_context_tokens == default


def flattened(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested maps to dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in section.items():
        flat |= flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def _data_fingerprint(paths: str | tuple[str, ...]) -> str:
    try:
        return files_fingerprint(data_files(paths))
    except JobError as error:
        return f"{MISSING} {', '.join(as_tuple(paths))} ({error})"


def _values(job: Job) -> dict[str, Any]:
    sections = job.model_dump(mode="json", include=_LEARNING_KEYS, exclude=_LIMITS)
    sources = {
        f"data.sources.{name}": source.model_dump(exclude={"path", "reward"}) | {"reward": _learnt(source.reward)}
        for name, source in job.data.mixed.items()
    }
    return flattened(sections | sources | {"reward": _learnt(job.reward)})


def _learnt(reward: Reward) -> Any:
    """What decides a reward's values. A URL only says where the scorer is today, and a limit only when it fails."""
    if not isinstance(reward, CustomReward):
        return reward
    if reward.sum:
        weights = {name: (reward.weights or {}).get(name, 1.0) for name in reward.sum}
        return {"sum": {name: _learnt(part) for name, part in reward.sum.items()}, "weights": weights}
    if reward.by:
        cases = {value: _learnt(case) for value, case in (reward.cases or {}).items()}
        return {"by": reward.by, "cases": cases, "otherwise": reward.otherwise and _learnt(reward.otherwise)}
    return {"function": reward.function}


def _defaults_of_later_keys(saved: dict[str, Any], job: Job) -> dict[str, Any]:
    """The defaults of keys that are newer than the checkpoint. A new key's default keeps the old behaviour."""
    now = {key: value for key, value in _values(job).items() if not key.startswith(("reward.", "data.sources."))}
    later = {key: value for key, value in _defaults(job, saved).items() if _under(key, now) and not _under(key, saved)}
    as_saved = _values(with_defaults(with_values(job, later)))
    return {name: value for key in later for name, value in _under(key, as_saved).items()}


def _defaults(section: Section, saved: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The section's defaults, by dotted key. A default that depends on other keys is None.

    A section that `saved` lacks counts as one key, since its default may be to be off.
    """
    defaults: dict[str, Any] = {}
    for name, field in type(section).model_fields.items():
        is_saved = any(key.startswith(f"{prefix}{name}.") for key in saved)
        if is_saved and isinstance(value := getattr(section, name), Section):
            defaults |= _defaults(value, saved, f"{prefix}{name}.")
        elif not field.is_required():
            defaults[prefix + name] = field.get_default(call_default_factory=True)
    return defaults


def _under(key: str, settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if f"{name}.".startswith(f"{key}.")}
