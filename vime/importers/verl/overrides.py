"""Reads a verl command: which training loop it starts, and its Hydra overrides on top of its config files."""

import re
from typing import Literal, NamedTuple

from vime.importers.draft import Draft
from vime.importers.launch import TrainingCommand
from vime.importers.nearby import below, flat_map
from vime.importers.options import Options
from vime.importers.verl.config_files import ConfigFiles
from vime.spec.loading.placeholders import has_placeholder, placeholder

MODEL, ACTOR, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("model", "actor", "rollout"))
TRAINER_MODE = "trainer.v1.trainer_mode"

Loop = Literal["ppo", "dapo", "dapo_queue", "one_step_off", "fully_async", "separate_async"]
# By the end of the module's name: the loop and its config. Some are under `recipe` or `verl.experimental`.
_LOOPS: dict[str, tuple[Loop, str]] = {
    **{f"verl.trainer.main_ppo{suffix}": ("ppo", "ppo_trainer") for suffix in ("", "_sync", "_v0")},
    "dapo.main_dapo": ("dapo", "dapo_trainer"),
    "dapo.dapo_transfer_queue.main_dapo": ("dapo_queue", "dapo_transfer_queue_trainer"),
    ".one_step_off_policy.main_ppo": ("one_step_off", "one_step_off_ppo_trainer"),
    ".fully_async_policy.fully_async_main": ("fully_async", "fully_async_ppo_trainer"),
}
_HYDRA_FLAGS = {"-cn": "--config-name", "-cp": "--config-path", "-cd": "--config-dir"}
# Overrides whose value may be a whole map, as in {type:yarn,factor:4}.
_MAPS = re.compile(r"\.(override_\w*config|hf_overrides|apply_chat_template_kwargs|env_vars)\b")
# The defaults that config files refer to.
_REFERRED = {"data.train_batch_size": "1024", "data.max_prompt_length": "512", "data.max_response_length": "512"}
# Keys that only verl 0.3 and earlier had. Many forks began then.
_EARLY_KEYS = (
    *(f"{ACTOR}.fsdp_config.grad_offload", "critic.model.fsdp_config.grad_offload"),
    *("trainer.remove_previous_ckpt_in_save", "trainer.val_generations_to_log_to_wandb"),
)


class _Words(NamedTuple):
    values: dict[str, str]
    added: set[str]  # written with `+`, so the config does not have them
    flags: dict[str, str]  # Hydra's own


class Overrides(Options):
    """The overrides, with the loop, the configs and the version of verl that decide their defaults."""

    def __init__(self, draft: Draft, launch: TrainingCommand) -> None:
        known = next((known for end, known in _LOOPS.items() if launch.entry.endswith(end)), None)
        if known is None:
            draft.account(launch.entry, "unsupported", "its loop and its defaults are not those of verl's main_ppo")
        loop, config = known or ("ppo", "ppo_trainer")
        words = _read_words(draft, launch.arguments)
        files = ConfigFiles(draft, launch, words.flags.get("--config-path", "config"), words.flags.get("--config-dir"))
        files.read(words.flags.get("--config-name", config))
        values = _resolved(files.values | words.values, launch.env)
        self.nearby, self.configs = launch.nearby, files.unread
        self.env = below("ray_kwargs.ray_init.runtime_env.env_vars.", values)
        self.early_key = next((key for key in _EARLY_KEYS if key in values and key not in words.added), None)
        self.nulls = {name for name, value in values.items() if value == "null"}
        for name in filter(self.nulls.__contains__, values):
            draft.account(name, "derived", "null leaves it to the default")
        super().__init__(draft, {name: [value] for name, value in values.items() if name not in self.nulls}, "verl")
        self.has_v1_loop = loop == "ppo" and self.peek("trainer.use_v1") is not False and "_v0" not in launch.entry
        is_separate = self.has_v1_loop and self.peek(TRAINER_MODE) == "separate_async"
        self.loop: Loop = "separate_async" if is_separate else loop

    @property
    def is_async(self) -> bool:
        return self.loop not in ("ppo", "dapo", "dapo_queue")

    def is_on(self, name: str, key: str, default: bool = False) -> bool:
        """Reads a switch. One whose value is unknown is reported, and taken as its default."""
        value = self.value(name, key, default)
        if value in (True, False):
            return bool(value)
        self.refuse(name, "this is neither true nor false; a variable can be given with --env")
        return default

    def paths(self, name: str, key: str) -> list[str]:
        """Reads a list of paths. verl expands a leading `~` itself."""
        paths = hydra_list(self.text(name, key) or "") or [placeholder(f"the path that {name} would have")]
        return [placeholder("$HOME") + path[1:] if path.startswith("~/") else path for path in paths]

    def files(self, name: str, key: str) -> list[str]:
        """Reads a list of paths that cannot be hub ids. A relative one starts where the command runs."""
        return list(map(self.nearby.absolute, self.paths(name, key)))


def hydra_list(text: str) -> list[str]:
    items = text[1:-1].split(",") if text.startswith("[") and text.endswith("]") else [text]
    return [_unquoted(item) for item in items if item.strip()]


def _read_words(draft: Draft, arguments: list[str]) -> _Words:
    words, rest = _Words({}, set(), {}), iter(arguments)
    for word in rest:
        name, equals, value = word.partition("=")
        if (flag := _HYDRA_FLAGS.get(name, name)) in _HYDRA_FLAGS.values():
            words.flags[flag] = value if equals else next(rest, "")
            draft.account(name, "derived", "its settings are imported as overrides are")
        elif equals and re.fullmatch(r"\+{0,2}[\w.]+", name, re.ASCII):
            key = name.lstrip("+")
            words.values.update(_entries(key, _unquoted(value)))
            words.added.update([key] if key != name else [])
        elif word.strip():
            shown = name if has_placeholder(name) or name.startswith(("-", "~")) else "a loose word"
            draft.account(shown, "unsupported", "this is not read as an override; a variable can be given with --env")
    return words


def _entries(key: str, text: str) -> dict[str, str]:
    """Splits an override whose value is a map into one for each entry."""
    is_map = text.startswith("{") and _MAPS.search(key) and not has_placeholder(text)
    entries = flat_map(re.sub(r"([{,]\s*\w+):", r"\1: ", text)) if is_map else None
    return {key: text} if entries is None else {f"{key}.{name}": value for name, value in entries.items()}


def _resolved(values: dict[str, str], env: dict[str, str]) -> dict[str, str]:
    """Resolves `${key}`, `${oc.select:key,default}` and `${oc.env:NAME,default}`."""

    def replacement(match: re.Match[str]) -> str:
        resolver, name, default = match[1], match[2].strip(), match[3]
        value = env.get(name) if resolver == "oc.env:" else values.get(name, _REFERRED.get(name))
        value = _unquoted(default) if value is None and default is not None else value
        if value is None or len(value) > 256:
            return placeholder(f"${name}" if resolver == "oc.env:" else f"Hydra's {name}")
        return value

    for _ in range(3):  # a value may refer to one that refers to another
        pattern = r"\$\{(oc\.env:|oc\.select:)?([^{},]*)(?:,([^{}]*))?\}"
        values = {name: re.sub(pattern, replacement, value[:8192]) for name, value in values.items()}
    return {name: re.sub(r"\$\{.*\}", placeholder("Hydra's value"), value) for name, value in values.items()}


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
