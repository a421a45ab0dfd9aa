"""Imports verl's trainer: its backend, parallelism, token budget and optimizer."""

import operator

from vime.importers.options import computed, import_fused_kernels, import_recompute, is_number, typed
from vime.importers.verl.loop import scheduler_steps
from vime.importers.verl.lora import import_lora
from vime.importers.verl.overrides import ACTOR, MODEL, Overrides, hydra_list
from vime.spec.backends.backend_args import OTHER_KERNEL_SWITCHES, TRANSFORMER_ENGINE_KERNELS
from vime.spec.loading.placeholders import placeholder

# VeOmni is FSDP with keys and a schedule of its own.
_ENGINES = {**dict.fromkeys(("dp", "fsdp", "fsdp2", "fsdp_turbo"), "fsdp"), "veomni": "veomni", "megatron": "megatron"}
_OPTIM, _OPTIMIZER = f"{ACTOR}.optim", f"{ACTOR}.optim.override_optimizer_config"
_SCHEDULES = {name: name for name in ("constant", "linear", "cosine")}


def import_trainer(options: Overrides) -> None:
    """Imports the trainer's keys. `train.steps` must be in the draft already, for a warm-up given as a ratio."""
    engine = "megatron" if any("megatron" in name for name in options.configs) else "fsdp"
    for name in ("model_engine", f"{ACTOR}.strategy"):
        if (written := options.text(name, "train.backend")) and written not in _ENGINES:
            options.refuse(name, "vime trains with FSDP or Megatron")
        engine = _ENGINES.get(written or "", engine)
    if engine == "megatron":
        _megatron(options)
    else:
        _fsdp(options, f"{ACTOR}.veomni" if engine == "veomni" else f"{ACTOR}.fsdp_config")
    _token_budget(options)
    _optimizer(options, engine == "megatron")
    _schedule(options, engine == "veomni")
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
    options.copy(f"{_OPTIMIZER}.optimizer_cpu_offload", "train.offload.optimizer", False)
    if options.value(f"{megatron}.use_dist_checkpointing", "model.weights") is True:
        draft.set("model.weights", options.files(f"{megatron}.dist_checkpointing_path", "model.weights")[0])
    else:
        options.drop("it needs use_dist_checkpointing", "*.dist_checkpointing_path")
    options.drop("the trainer is Megatron", "*.fsdp_config.* *.ulysses_* *.enable_gradient_checkpointing")


def _optimizer(options: Overrides, is_megatron: bool) -> None:
    draft, key, written = options.draft, "train.optimizer.betas", f"{_OPTIM}.betas"
    betas = list(map(typed, hydra_list(options.text(written, key) or "[0.9, 0.999]")))
    if is_megatron:
        if betas != [0.9, 0.999]:
            draft.notes.append("verl does not pass optim.betas to Megatron, so they are not applied here either.")
        options.drop("verl does not pass it to Megatron", written)
        names = [f"{_OPTIMIZER}.adam_beta1", f"{_OPTIMIZER}.adam_beta2"]
        betas = [options.value(name, key, default) for name, default in zip(names, (0.9, 0.999), strict=True)]
        draft.set(key, betas, options.if_default(*names))
    else:
        draft.set(key, betas, options.if_default(written))
    options.copy(f"{_OPTIMIZER}.{'adam_eps' if is_megatron else 'eps'}", "train.optimizer.eps")
    # Today's verl reads only the first two, and older versions' FSDP only the last.
    limits = [name for name in (f"{_OPTIM}.grad_clip", f"{_OPTIM}.clip_grad", f"{ACTOR}.grad_clip") if name in options]
    for name in limits[1:]:
        options.drop(f"{limits[0].removeprefix(f'{ACTOR}.')} takes its place", name)
    if limits and options.copy(limits[0], "train.optimizer.clip_grad") != 1 and "optim" not in limits[0]:
        draft.notes.append("actor.grad_clip is applied, as older verl did. Today's ignores it, and clips at 1.")


def _schedule(options: Overrides, is_veomni: bool) -> None:
    draft, key = options.draft, "train.optimizer.warmup_steps"
    if is_veomni and f"{_OPTIM}.lr_scheduler_type" not in options:
        draft.set("train.optimizer.schedule", "cosine", "verl's default with VeOmni")
    for name in ("lr_scheduler_type", "warmup_style", "lr_decay_style"):
        if f"{_OPTIM}.{name}" in options:
            options.choose(f"{_OPTIM}.{name}", "train.optimizer.schedule", _SCHEDULES, "constant")
    warmup = -1 if is_veomni else options.value(f"{_OPTIM}.lr_warmup_steps", key, -1)
    if is_veomni:
        options.drop("VeOmni reads only lr_warmup_steps_ratio", f"{_OPTIM}.lr_warmup_steps")
    ratio = options.value(f"{_OPTIM}.lr_warmup_steps_ratio", key, 0)
    each = scheduler_steps(options)
    if warmup in (-1, 0) and ratio:
        steps = draft.settings.get("train.steps")
        total = options.peek(f"{_OPTIM}.lr_decay_steps") or computed("the steps", operator.mul, steps, each)
        is_known = is_number(total) and is_number(ratio)
        warmup = int(ratio * total) if is_known else placeholder(f"{ratio} of the job's steps")
    if warmup not in (-1, 0):
        steps = warmup if each == 1 else computed("the warm-up in steps", lambda a, b: -(-a // b), warmup, each)
        draft.set(key, steps, "" if each == 1 else f"verl counts {warmup} batches, {each} to a step")
    if "train.optimizer.schedule" not in draft.settings:
        options.drop(
            "the learning rate is constant", "*.optim.lr_decay_steps *.optim.min_lr* *.optim.lr_min *.optim.num_cycles"
        )
    if not draft.has(key):
        options.drop("there is no warm-up", "*.optim.lr_warmup_init")
