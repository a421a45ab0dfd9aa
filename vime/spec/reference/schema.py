"""The JSON Schema of a spec file, for editors."""

from typing import Any

from vime.spec.families.presets import PRESETS
from vime.spec.models import Job

_EXTENDS = {
    "description": "Files to build on, relative to this one. Maps merge; lists and `reward` replace.",
    "anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}],
}


def json_schema() -> dict[str, Any]:
    """Builds the schema. Only list items have required keys, since any file may leave a key to `extends`."""
    schema = Job.model_json_schema()
    properties = schema["properties"]
    for name in ("container", "checkpoint", "save_rollouts"):
        properties[name]["oneOf"][0] = {"type": "boolean"}
    schema["$defs"]["Model"]["properties"]["architecture"]["examples"] = list(PRESETS)
    schema["properties"] = {"extends": dict(_EXTENDS), **properties}
    for name, section in [("Job", schema), *schema["$defs"].items()]:
        if name != "Node":
            section.pop("required", None)
        section["properties"] = {key: _nullable(value) for key, value in section["properties"].items()}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "vime job"}


def _nullable(key: dict[str, Any]) -> dict[str, Any]:
    notes = {name: key.pop(name) for name in ("description", "default", "examples") if name in key}
    key.pop("title", None)
    if isinstance(key.get("additionalProperties"), dict):
        key["additionalProperties"] = _nullable(key["additionalProperties"])
    options = key["anyOf"] if set(key) == {"anyOf"} else key["oneOf"] if set(key) == {"oneOf"} else [key]
    return notes | {"anyOf": [*(option for option in options if option != {"type": "null"}), {"type": "null"}]}
