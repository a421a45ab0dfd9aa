"""Imports a command of train.py as a whole, with its model, output, tracking and devices."""

import operator
import posixpath
from typing import Any

from vime.importers.cluster import devices_on_a_node, import_cluster
from vime.importers.draft import Draft
from vime.importers.environment import add_secret
from vime.importers.launch import TrainingCommand
from vime.importers.masking import is_credential_name
from vime.importers.model import import_architecture, import_slime_overrides
from vime.importers.options import (
    Options,
    computed,
)
from vime.importers.slime.algorithm import import_algorithm
from vime.importers.slime.cases import CASES
from vime.importers.slime.data import import_data, import_reward
from vime.importers.slime.evaluation import import_eval
from vime.importers.slime.rollout import import_rollout
from vime.importers.slime.trainer import import_batches, import_trainer
from vime.spec.backends.upstream import (
    MEMORY_MARGIN,
    SOURCE_FOLDER,
    derived_flags,
    flag_words,
    known_flags,
)
from vime.spec.families.presets import preset_name
from vime.spec.loading.placeholders import placeholder

# Flags that map directly to a key, with train.py's default if it has one.
_COPIED: list[tuple[str, str, Any]] = [
    ("--input-key", "data.prompt_key", "input"),
    ("--label-key", "data.label_key", None),
    ("--rollout-temperature", "rollout.temperature", 1),
    ("--rollout-top-p", "rollout.top_p", 1),
    ("--rollout-num-gpus-per-engine", "rollout.devices_per_engine", 1),
    ("--tensor-model-parallel-size", "train.parallel.tensor", 1),
    ("--pipeline-model-parallel-size", "train.parallel.pipeline", 1),
    ("--context-parallel-size", "train.parallel.context", 1),
    ("--expert-model-parallel-size", "train.parallel.expert", 1),
    ("--decoder-first-pipeline-num-layers", "train.parallel.first_stage_layers", None),
    ("--decoder-last-pipeline-num-layers", "train.parallel.last_stage_layers", None),
    ("--lr", "train.optimizer.lr", 1e-6),
    ("--lr-decay-style", "train.optimizer.schedule", "linear"),
    ("--weight-decay", "train.optimizer.weight_decay", 0.01),
    ("--adam-eps", "train.optimizer.eps", 1e-8),
    ("--clip-grad", "train.optimizer.clip_grad", 1),
    ("--entropy-coef", "algorithm.entropy_coef", 0),
]


def import_slime(draft: Draft, launch: TrainingCommand, hardware: str | None) -> None:
    is_slime = any(word.startswith("--sglang-") for word in launch.arguments)
    options = Options(draft, _flags(draft, launch.arguments), "slime" if is_slime else "train.py")
    for flag, key, default in _COPIED:
        options.copy(flag, key, default)
    draft.set("train.overlap", launch.entry.endswith("_async.py"))
    for part in (_model, _output, import_data, import_reward, import_batches, import_rollout, import_trainer):
        part(options)
    import_eval(options, launch.nearby)
    import_algorithm(options)
    _tensorboard(options, launch)
    _wandb(options)
    _devices(options, launch, hardware)
    if draft.is_upstream:
        _pass_on(options, launch)
    options.settle(CASES)


def _flags(draft: Draft, words: list[str]) -> dict[str, list[str]]:
    """Groups the words by flag. If a flag is repeated, the last one wins."""
    flags: dict[str, list[str]] = {}
    loose: list[str] = []
    values = loose
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            flags[flag] = values = [value] if equals else []
        else:
            values.append(word)
    if loose:
        draft.account("the word after train.py", "unsupported", "it may be flags; give its variable with --env")
    return flags


def _path(options: Options, flag: str, key: str) -> str | None:
    path = options.text(flag, key)
    return path and (path.rstrip("/") or "/")


def _model(options: Options) -> None:
    draft = options.draft
    path = _path(options, "--hf-checkpoint", "model.path") or placeholder("the model's Hugging Face folder")
    draft.set("model.path", path)
    import_architecture(options, path)
    import_slime_overrides(options)
    if not draft.is_upstream:
        for flag in ("--trust-remote-code", "--sglang-trust-remote-code", "--vllm-trust-remote-code"):
            draft.set("model.trust_remote_code", options.switch(flag, "model.trust_remote_code"))
        if preset_name(path).startswith("moonlight"):
            draft.set("model.trust_remote_code", True, "its tokenizer needs it, and train.py always allows it")
    load, reference = _path(options, "--load", "model.weights"), _path(options, "--ref-load", "model.weights")
    if load and load == _path(options, "--save", "output_root"):
        load = None
        draft.account("--load", "derived", "a job resumes from its own output, and not from the script's")
    weights = load or reference or path
    if weights != path:
        doubt = "train.py falls back on --ref-load if this holds no checkpoint" if load and reference else ""
        draft.set("model.weights", weights, doubt)
    if "--use-kl-loss" in options and options.peek("--kl-loss-coef", 0) != 0:
        draft.set("model.reference", reference if reference != weights else None)
        options.mark_mapped("--ref-load", "model.reference")
    elif load:
        options.drop("no reference is loaded without a KL term", "--ref-load")


def _output(options: Options) -> None:
    draft, save = options.draft, _path(options, "--save", "output_root")
    folder, name = posixpath.split(save or "")
    if name == "checkpoints" and posixpath.basename(folder) == draft.settings["name"]:
        draft.set("output_root", posixpath.dirname(folder))
    else:
        draft.set_output_root(folder)
    if save and "--save-interval" in options:
        options.copy("--save-interval", "checkpoint.every")
        draft.set("checkpoint.keep", "all", options.if_default())
    else:
        draft.set("checkpoint", False, "the script saves nothing")
        options.drop("it needs --save", "--save-interval")


def _tensorboard(options: Options, launch: TrainingCommand) -> None:
    draft, key = options.draft, "tracking.tensorboard"
    folder = launch.env.get("TENSORBOARD_DIR")
    default = posixpath.join(draft.settings.get("output_root", ""), draft.settings["name"], "tensorboard")
    if options.switch("--use-tensorboard", key):
        draft.set(key, {"path": folder} if folder and folder != default else {})
    if folder:
        draft.account("TENSORBOARD_DIR", "mapped", key)


def _wandb(options: Options) -> None:
    draft = options.draft
    if not options.switch("--use-wandb", "tracking.wandb") or options.peek("--wandb-mode") == "disabled":
        options.drop("Weights & Biases is off", "--*wandb*")
        return
    names = {"project": "project", "team": "entity", "group": "group", "mode": "mode"}
    draft.set(
        "tracking.wandb",
        {key: text for flag, key in names.items() if (text := options.text(f"--wandb-{flag}", "tracking.wandb"))},
    )
    draft.set("env.WANDB_BASE_URL", options.text("--wandb-host", "env"))
    options.mark_mapped("--wandb-key", "secrets")
    if options.peek("--wandb-mode") != "offline":
        add_secret(draft, "WANDB_API_KEY")


def _devices(options: Options, launch: TrainingCommand, hardware: str | None) -> None:
    draft = options.draft
    num_nodes = options.value("--actor-num-nodes", "train.devices", 1)
    each = options.value("--actor-num-gpus-per-node", "train.devices", 8)
    training = each if num_nodes == 1 else computed("the devices that train", operator.mul, num_nodes, each)
    per_node = options.value("--num-gpus-per-node", "cluster") or devices_on_a_node(launch) or 8
    if options.switch("--colocate", "placement"):
        draft.set("placement", "colocated")
        options.drop("colocated engines use the trainer's devices", "--rollout-num-gpus")
        if type(each) is not int and num_nodes == 1:
            import_cluster(draft, launch, 8, 8, hardware)
            draft.set("cluster.devices_per_node", each)
        else:
            import_cluster(draft, launch, training, each, hardware)
        return
    generating = options.require("--rollout-num-gpus", "rollout.devices")
    draft.set("train.devices", training)
    draft.set("rollout.devices", generating)
    if type(each) is int and type(per_node) is int:
        per_node = max(each, per_node)
    import_cluster(draft, launch, computed("the devices", operator.add, training, generating), per_node, hardware)


def _pass_on(options: Options, launch: TrainingCommand) -> None:
    """Puts the flags that have no spec key in upstream.args, since train.py itself will run."""
    draft, words = options.draft, []
    has_shape = any(entry == ("mapped", "model.architecture") for entry in draft.entries.values())
    compiled = {"--train-memory-margin-bytes": [str(MEMORY_MARGIN)]}
    if "--num-experts" in options or "--optimizer-cpu-offload" in options:
        compiled["--no-gradient-accumulation-fusion"] = []
    for flag in options.unread():
        is_derived = flag in derived_flags(has_shape) or compiled.get(flag) == options.values[flag]
        if not is_derived and flag in known_flags() and not is_credential_name(flag):
            words += flag_words(flag, options.words(flag, "upstream.args"))
    draft.set("upstream.args", words)
    if (folder := posixpath.dirname(launch.entry)).startswith("/") and folder != SOURCE_FOLDER:
        draft.notes.append(
            f"train.py is the image's, in {SOURCE_FOLDER}. upstream.path names another, such as {folder}."
        )
