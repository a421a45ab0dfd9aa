"""Documents the errors that loading finds before any rule runs, and holds the rule on `lint.ignore`."""

from vime.spec.findings import nearest
from vime.spec.models import Job
from vime.spec.rules.base import RULES, Page, Problems, error, rule

_PAGES = {
    "unreadable-file": """A file cannot be opened, or is not text.

A spec is UTF-8, UTF-16 or UTF-32. `extends` and an `architecture` file are relative to the file that names
them. No other path is opened, because those belong to the nodes.

Fails: model.architecture=missing/config.json
Passes: model.architecture=qwen3-4b""",
    "yaml-syntax": """The file is not one YAML map.

The usual causes are a tab, a full-width colon, an unclosed quote or bracket, a second document, or an
empty file. Quote text that holds `: ` or starts with a symbol.

Fails: data.prompt_suffix=*boxed
Passes: data.prompt_suffix="*boxed\"""",
    "spec-too-large": """A spec is beyond one of the limits.

The limits are 1 MiB for a file, 32 levels of nesting, 100,000 values after aliases (long text counts once for
every 64 characters), 16 levels of `extends`, and 64 files in one `extends`. They keep a huge
generated file, or aliases that expand without end, from stalling CI.""",
    "extends-cycle": """A file extends itself, directly or through others.

If a.yaml extends b.yaml and b.yaml extends a.yaml, neither is the base. Move what they share into a
third file, and let both extend that.""",
    "duplicate-key": """A map has the same key twice.

Most YAML readers silently keep the last, so the first would look set and do nothing. Keep one.

Fails: rollout={top_p: 0.9, top_p: 1}
Passes: rollout={top_p: 0.9}""",
    "unknown-key": """A key is not part of the spec.

A misspelt key would leave its setting at the default. The hint names the nearest key, in any section.

Fails: rollout.temprature=0.7
Passes: rollout.temperature=0.7""",
    "missing-key": """A required key is absent.

Every job needs `name`, `cluster.hardware`, `model.path` and `reward`. A null counts as absent.

Fails: reward=null
Passes: reward=math""",
    "invalid-value": """A value has the wrong type, or is out of range.

The message says what the key takes. `vime schema` prints the same for editors.

Fails: rollout.top_p=95
Passes: rollout.top_p=0.95""",
    "placeholder": """A value is still to be filled in.

`vime import` writes `<FILL IN: ...>` for what a script knows only as it runs, such as `$HOME` or a node's
address. Replace that part with the value.

Fails: model.path="<FILL IN: $HOME>/Qwen3-4B"
Passes: model.path=/home/me/Qwen3-4B""",
    "duplicate-name": """Two specs that are linted together have one name.

They would share a folder under generated/ and under output_root. It happens when a spec is copied, or
extends a whole job: give each its own `name`.""",
}
STRUCTURE = [Page(name, ("error",), "structure", text) for name, text in _PAGES.items()]


@rule("error")
def invalid_ignore(job: Job) -> Problems:
    """`lint.ignore` names something that is not a warning.

    An error is a job that cannot work, so it cannot be ignored.

    Fails: lint.ignore=[idle-device]
    Passes: lint.ignore=[idle-devices]
    """
    for index, name in enumerate(job.lint.ignore):
        ignorable = [known.name for known in RULES.values() if "warning" in known.severities]
        if name in ignorable:
            continue
        if name in RULES or name in _PAGES:
            yield error(f"lint.ignore.{index}", f"{name} is an error, and cannot be ignored", "remove it")
        else:
            close = nearest(name, ignorable)
            hint = f"did you mean {close}?" if close else "`vime explain` lists the rules"
            yield error(f"lint.ignore.{index}", f"no rule is named {name[:60]!r}", hint)
