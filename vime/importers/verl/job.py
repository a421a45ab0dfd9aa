"""Imports a verl command as a whole, with its model, engines, output and tracking."""

import posixpath
from typing import Any

from vime.importers.draft import Draft, job_name
from vime.importers.environment import add_secret, describe_cluster
from vime.importers.launch import TrainingCommand
from vime.importers.model_flags import import_verl_overrides
from vime.importers.options import import_top_k, typed
from vime.importers.verl.algorithm import import_algorithm
from vime.importers.verl.cases import CASES
from vime.importers.verl.data import import_data, import_eval
from vime.importers.verl.loop import import_loop
from vime.importers.verl.overrides import ACTOR, MODEL, ROLLOUT, Overrides, hydra_list
from vime.importers.verl.tools import import_tools
from vime.importers.verl.trainer import import_trainer
from vime.spec.backends.engine_args import DERIVED_ENGINE_ARGS
from vime.spec.loading.placeholders import has_placeholder, placeholder

_COPIED: list[tuple[str, str, Any]] = [
    ("data.prompt_key", "data.prompt_key", "prompt"),
    ("data.shuffle", "data.shuffle", True),
    ("data.max_prompt_length", "data.max_prompt_tokens", 512),
    ("data.max_response_length", "rollout.max_response_tokens", 512),
    (f"{ROLLOUT}.temperature", "rollout.temperature", 1),
    (f"{ROLLOUT}.top_p", "rollout.top_p", 1),
    (f"{ROLLOUT}.tensor_model_parallel_size", "rollout.devices_per_engine", 2),
    (f"{ROLLOUT}.gpu_memory_utilization", "rollout.memory_fraction", 0.5),
    (f"{ROLLOUT}.max_model_len", "rollout.max_context_tokens", None),
    (f"{ROLLOUT}.enforce_eager", "rollout.eager", None),
    (f"{ACTOR}.optim.lr", "train.optimizer.lr", 1e-6),
    (f"{ACTOR}.optim.weight_decay", "train.optimizer.weight_decay", 0.01),
]
_ENGINE_ARGUMENTS = ("max_num_seqs", "max_num_batched_tokens", "enable_chunked_prefill", "enable_prefix_caching")


def import_verl(draft: Draft, launch: TrainingCommand, hardware: str | None) -> None:
    options = Overrides(draft, launch)
    for name, key, default in _COPIED:
        options.copy(name, key, default)
    devices, per_node = import_loop(options, launch)
    parts = (import_trainer, _model, import_data, _engine, import_tools, import_algorithm, import_eval)
    for part in (*parts, _output, _tracking):
        part(options)
    describe_cluster(draft, launch, devices, per_node, hardware)
    options.settle(CASES)


def _model(options: Overrides) -> None:
    options.draft.set("model.path", options.paths(f"{MODEL}.path", "model.path")[0].rstrip("/"))
    trainer, engines = f"{MODEL}.override_config.", f"{ROLLOUT}.engine_kwargs.vllm.hf_overrides."
    import_verl_overrides(options, f"{trainer}model_config.", trainer, engines)
    if options.words(name := f"{MODEL}.custom_chat_template", "model.chat_template"):  # the text, and not a path
        options.draft.set("model.chat_template", placeholder(f"the path of a file with the text of {name}"))


def _engine(options: Overrides) -> None:
    draft, key, prefix = options.draft, "rollout.engine_args", f"{ROLLOUT}.engine_kwargs.vllm."
    import_top_k(options, f"{ROLLOUT}.top_k", "rollout.top_k")
    draft.set(
        "rollout.expert_parallel", options.value(f"{ROLLOUT}.expert_parallel_size", "rollout.expert_parallel", 1) != 1
    )
    arguments = {
        name: options.value(f"{ROLLOUT}.{name}", key) for name in _ENGINE_ARGUMENTS if f"{ROLLOUT}.{name}" in options
    }
    for override in options.unread():
        name, *inner = override.removeprefix(prefix).split(".")
        if override.startswith(prefix) and name not in DERIVED_ENGINE_ARGS and len(inner) < 2:
            text = options.text(override, key) or ""
            value = list(map(typed, hydra_list(text))) if text.startswith("[") else typed(text)
            others = arguments[name] if isinstance(arguments.get(name), dict) else {}
            arguments[name] = others | {inner[0]: value} if inner else value
    draft.set(key, arguments)


def _output(options: Overrides) -> None:
    draft = options.draft
    if (name := options.text("trainer.experiment_name", "name")) and not has_placeholder(name):
        draft.set("name", job_name(name))
    folder = posixpath.dirname((options.text("trainer.default_local_dir", "output_root") or "").rstrip("/"))
    draft.set_output_root(folder)
    if (every := options.value("trainer.save_freq", "checkpoint.every", -1)) in (-1, 0):
        draft.set("checkpoint", False, "the script saves nothing")
        options.drop("nothing is saved", "trainer.max_actor_ckpt_to_keep")
    else:
        draft.set("checkpoint.every", every)
        options.copy("trainer.max_actor_ckpt_to_keep", "checkpoint.keep", "all")


def _tracking(options: Overrides) -> None:
    draft = options.draft
    for logger in hydra_list(options.text("trainer.logger", "tracking") or "wandb"):
        if logger == "tensorboard":
            draft.set("tracking.tensorboard", {})
        elif logger in ("wandb", "swanlab"):
            project = options.text("trainer.project_name", "tracking") or "verl_examples"
            draft.set(f"tracking.{logger}", {"project": project}, options.if_default("trainer.logger"))
            add_secret(draft, f"{logger.upper()}_API_KEY")
        elif logger != "console":
            draft.account(f"the logger {logger}", "dropped", "vime writes metrics.jsonl, and has no such tracker")
