"""Imports verl's trainer: its backend, parallelism and token budget."""

from vime.importers.options import import_fused_kernels, import_recompute
from vime.importers.verl.lora import import_lora
from vime.importers.verl.optimizer import OPTIMIZER_CONFIG, Engine, import_optimizer
from vime.importers.verl.overrides import ACTOR, MODEL, Overrides
from vime.spec.backends.backend_args import OTHER_KERNEL_SWITCHES, TRANSFORMER_ENGINE_KERNELS

# VeOmni and TorchTitan are FSDP, with keys and a schedule of their own.
_ENGINES: dict[str, Engine] = {
    **dict.fromkeys(("dp", "fsdp", "fsdp2", "fsdp_turbo"), "fsdp"),
    "veomni": "veomni",
    "torchtitan": "torchtitan",
    "megatron": "megatron",
}


def import_trainer(options: Overrides) -> None:
    """Imports the trainer's keys. `train.steps` must be in the draft already, for a warm-up given as a ratio."""
    engine: Engine = "megatron" if any("megatron" in name for name in options.configs) else "fsdp"
    for name in ("model_engine", f"{ACTOR}.strategy"):
        if (written := options.text(name, "train.backend")) and written not in _ENGINES:
            options.refuse(name, "vime trains with FSDP or Megatron")
        engine = _ENGINES.get(written or "", engine)
    if engine == "megatron":
        _megatron(options)
    else:
        _fsdp(options, f"{ACTOR}.fsdp_config" if engine == "fsdp" else f"{ACTOR}.{engine}")
    if engine == "torchtitan":
        _torchtitan(options)
    _token_budget(options)
    import_optimizer(options, engine)
    import_lora(options, engine == "megatron")


def _token_budget(options: Overrides) -> None:
    if options.peek(f"{ACTOR}.use_dynamic_bsz") is True:
        options.copy(f"{ACTOR}.ppo_max_token_len_per_gpu", "train.max_tokens_per_device", 16384)
    else:
        options.drop("it needs use_dynamic_bsz", "*.actor.ppo_max_token_len_per_gpu")


def _fsdp(options: Overrides, section: str) -> None:
    draft = options.draft
    draft.set("train.backend", "fsdp")
    ulysses = "ulysses_sequence_parallel_size"
    for name in (f"{section}.ulysses_parallel_size", f"{section}.{ulysses}", f"{ACTOR}.{ulysses}"):
        options.copy(name, "train.parallel.context", 1)  # the last that is above 1 holds
    options.copy(f"{section}.param_offload", "train.offload.parameters", False)
    options.copy(f"{section}.optimizer_offload", "train.offload.optimizer", False)
    if options.value(f"{MODEL}.enable_gradient_checkpointing", "train.recompute") is False:
        draft.set("train.recompute", "none")
    if options.peek(liger := f"{MODEL}.use_liger") is True:  # without it, verl still fuses on an NPU
        import_fused_kernels(options, {liger: True})
    options.drop("the trainer is FSDP", "*.megatron.*")


def _torchtitan(options: Overrides) -> None:
    section = f"{ACTOR}.torchtitan"
    options.copy(f"{section}.context_parallel_size", "train.parallel.context", 1)
    if options.value(f"{section}.activation_checkpoint", "train.recompute") == "none":
        options.draft.set("train.recompute", "none")
    for kind in ("data", "tensor", "pipeline", "expert"):
        options.drop("the trainer is FSDP", f"{section}.{kind}_parallel_*")


def _megatron(options: Overrides) -> None:
    draft, megatron = options.draft, f"{ACTOR}.megatron"
    config = f"{megatron}.override_transformer_config"
    tensor = options.copy(f"{megatron}.tensor_model_parallel_size", "train.parallel.tensor", 1)
    options.copy(f"{megatron}.pipeline_model_parallel_size", "train.parallel.pipeline", 1)
    options.copy(f"{megatron}.context_parallel_size", "train.parallel.context", 1)
    experts = options.copy(f"{megatron}.expert_model_parallel_size", "train.parallel.expert", 1)
    options.copy(
        f"{megatron}.expert_tensor_parallel_size", "train.parallel.expert_tensor", 1 if experts == 1 else tensor
    )
    if options.value(f"{megatron}.sequence_parallel", "train.parallel.sequence") is False:
        draft.set("train.parallel.sequence", False)
    for stage in ("first", "last"):
        options.copy(f"{config}.num_layers_in_{stage}_pipeline_stage", f"train.parallel.{stage}_stage_layers")
    import_recompute(options, f"{config}.recompute_granularity")
    switches = (*OTHER_KERNEL_SWITCHES, *TRANSFORMER_ENGINE_KERNELS, "bias_activation_fusion")
    wishes = {f"{config}.{name}": options.peek(f"{config}.{name}") for name in switches}
    import_fused_kernels(options, {name: wish for name, wish in wishes.items() if isinstance(wish, bool)})
    options.copy(f"{OPTIMIZER_CONFIG}.optimizer_cpu_offload", "train.offload.optimizer", False)
    if options.value(f"{megatron}.use_dist_checkpointing", "model.weights") is True:
        draft.set("model.weights", options.files(f"{megatron}.dist_checkpointing_path", "model.weights")[0])
    else:
        options.drop("it needs use_dist_checkpointing", "*.dist_checkpointing_path")
    options.drop("the trainer is Megatron", "*.fsdp_config.* *.ulysses_* *.enable_gradient_checkpointing")
