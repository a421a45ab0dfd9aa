"""Imports verl's trainer: its backend, parallelism, token budget and optimizer."""

from vime.importers.options import import_fused_kernels, import_recompute, typed
from vime.importers.verl.overrides import ACTOR, MODEL, Overrides, hydra_list
from vime.spec.backends.backend_args import OTHER_KERNEL_SWITCHES, TRANSFORMER_ENGINE_KERNELS
from vime.spec.loading.placeholders import placeholder


def import_trainer(options: Overrides) -> None:
    """Imports the trainer's keys. `train.steps` must be in the draft already, for a warm-up given as a ratio."""
    default = "megatron" if "megatron" in options.config else "fsdp"
    engine = options.value("model_engine", "train.backend", default)
    if engine not in ("dp", "megatron", default):
        options.refuse("model_engine", "vime trains with FSDP or Megatron")
    strategy = options.value(f"{ACTOR}.strategy", "train.backend", engine)
    (_megatron if strategy == "megatron" else _fsdp)(options)
    _token_budget(options)
    _optimizer(options)


def _token_budget(options: Overrides) -> None:
    if options.peek(f"{ACTOR}.use_dynamic_bsz") is True:
        options.copy(f"{ACTOR}.ppo_max_token_len_per_gpu", "train.max_tokens_per_device", 16384)
    else:
        options.drop("it needs use_dynamic_bsz", "*.actor.ppo_max_token_len_per_gpu")


def _fsdp(options: Overrides) -> None:
    draft = options.draft
    draft.set("train.backend", "fsdp")
    options.copy(f"{ACTOR}.ulysses_sequence_parallel_size", "train.parallel.context", 1)
    options.copy(f"{ACTOR}.fsdp_config.param_offload", "train.offload.parameters", False)
    options.copy(f"{ACTOR}.fsdp_config.optimizer_offload", "train.offload.optimizer", False)
    if options.value(f"{MODEL}.enable_gradient_checkpointing", "train.recompute") is False:
        draft.set("train.recompute", "none")
    if options.peek(liger := f"{MODEL}.use_liger") is True:  # without it, verl still fuses on an NPU
        import_fused_kernels(options, {liger: True})
    options.drop("the trainer is FSDP", "*.megatron.*")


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
    options.copy(f"{ACTOR}.optim.override_optimizer_config.optimizer_cpu_offload", "train.offload.optimizer", False)
    if options.value(f"{megatron}.use_dist_checkpointing", "model.weights") is True:
        draft.set("model.weights", options.paths(f"{megatron}.dist_checkpointing_path", "model.weights")[0])
    else:
        options.drop("it needs use_dist_checkpointing", "*.dist_checkpointing_path")
    options.drop("the trainer is Megatron", "*.fsdp_config.* *.ulysses_* *.enable_gradient_checkpointing")


def _optimizer(options: Overrides) -> None:
    draft, optim = options.draft, f"{ACTOR}.optim"
    betas = hydra_list(options.text(f"{optim}.betas", "train.optimizer.betas") or "[0.9, 0.999]")
    draft.set("train.optimizer.betas", list(map(typed, betas)), options.if_default(f"{optim}.betas"))
    for name in (f"{optim}.clip_grad", f"{ACTOR}.grad_clip"):
        options.copy(name, "train.optimizer.clip_grad")
    for name in ("lr_scheduler_type", "warmup_style", "lr_decay_style"):
        options.copy(f"{optim}.{name}", "train.optimizer.schedule")
    key = "train.optimizer.warmup_steps"
    warmup = options.value(f"{optim}.lr_warmup_steps", key, -1)
    ratio = options.value(f"{optim}.lr_warmup_steps_ratio", key, 0)
    if warmup not in (-1, 0):
        draft.set(key, warmup)
    elif ratio:
        steps = draft.settings.get("train.steps")
        is_known = type(steps) is int and isinstance(ratio, int | float)
        draft.set(key, int(ratio * steps) if is_known else placeholder(f"{ratio} of the job's steps"))
    if "train.optimizer.schedule" not in draft.settings:
        options.drop("the learning rate is constant", "*.optim.lr_decay_steps")
