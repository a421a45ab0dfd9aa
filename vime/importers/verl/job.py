"""Imports a verl command as a whole, with its model, output and tracking."""

import posixpath
from typing import Any

from vime.importers.cluster import import_cluster
from vime.importers.draft import Draft, job_name
from vime.importers.environment import add_secret
from vime.importers.launch import TrainingCommand
from vime.importers.model import import_verl_overrides
from vime.importers.names import shape_by_name
from vime.importers.verl.algorithm import import_algorithm
from vime.importers.verl.cases import CASES
from vime.importers.verl.data import import_data, import_eval
from vime.importers.verl.engines import import_engines
from vime.importers.verl.loop import import_loop
from vime.importers.verl.overrides import ACTOR, MODEL, ROLLOUT, Overrides, hydra_list
from vime.importers.verl.tools import import_tools
from vime.importers.verl.trainer import import_trainer
from vime.spec.loading.placeholders import has_placeholder, placeholder

_COPIED: list[tuple[str, str, Any]] = [
    ("data.prompt_key", "data.prompt_key", "prompt"),
    ("data.shuffle", "data.shuffle", True),
    ("data.max_prompt_length", "data.max_prompt_tokens", 512),
    ("data.max_response_length", "rollout.max_response_tokens", 512),
    (f"{ACTOR}.optim.lr", "train.optimizer.lr", 1e-6),
    (f"{ACTOR}.optim.weight_decay", "train.optimizer.weight_decay", 0.01),
    (f"{ROLLOUT}.temperature", "rollout.temperature", 1),
    (f"{ROLLOUT}.top_p", "rollout.top_p", 1),
    (f"{ROLLOUT}.gpu_memory_utilization", "rollout.memory_fraction", 0.5),
    (f"{ROLLOUT}.enforce_eager", "rollout.eager", None),
    # Each of these replaces a value from above.
    (f"{ROLLOUT}.response_length", "rollout.max_response_tokens", None),
    (f"{ROLLOUT}.max_model_len", "rollout.max_context_tokens", None),
    (f"{ROLLOUT}.engine_kwargs.vllm.max_model_len", "rollout.max_context_tokens", None),
]
_BIAS_RATE = "moe_router_bias_update_rate"


def import_verl(draft: Draft, launch: TrainingCommand, hardware: str | None) -> None:
    options = Overrides(draft, launch)
    for name, key, default in _COPIED:
        options.copy(name, key, default)
    devices, per_node = import_loop(options, launch)
    for part in (_model, import_trainer, _router_bias, import_data, import_engines, import_tools):
        part(options)
    for part in (import_algorithm, import_eval, _output, _tracking):
        part(options)
    import_cluster(draft, launch, devices, per_node, hardware)
    for name in options.env:
        options.mark_mapped(f"ray_kwargs.ray_init.runtime_env.env_vars.{name}", "env")
    launch.env.update(options.env)
    options.settle(CASES)


def _model(options: Overrides) -> None:
    options.draft.set("model.path", options.paths(f"{MODEL}.path", "model.path")[0].rstrip("/"))
    for name in (f"{MODEL}.trust_remote_code", "data.trust_remote_code"):
        options.copy(name, "model.trust_remote_code")
    trainer, engines = f"{MODEL}.override_config.", f"{ROLLOUT}.engine_kwargs.vllm.hf_overrides."
    import_verl_overrides(options, f"{trainer}model_config.", trainer, engines)
    if options.words(name := f"{MODEL}.custom_chat_template", "model.chat_template"):  # the text, and not a path
        options.draft.set("model.chat_template", placeholder(f"the path of a file with the text of {name}"))


def _router_bias(options: Overrides) -> None:
    shape, rate = shape_by_name(options.draft), f"{ACTOR}.megatron.override_transformer_config.{_BIAS_RATE}"
    is_megatron = "train.backend" not in options.draft.settings
    if is_megatron and shape and shape.model_type == "deepseek_v3" and rate not in options:
        options.draft.notes.append(f"Unless {_BIAS_RATE} is 0, Megatron moves the routers' bias. vime keeps it fixed.")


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
