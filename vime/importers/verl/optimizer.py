"""Imports verl's optimizer and its schedule, whose keys depend on the training engine."""

import operator
from typing import Literal

from vime.importers.options import computed, is_number, typed
from vime.importers.verl.loop import scheduler_steps
from vime.importers.verl.overrides import ACTOR, Overrides, hydra_list
from vime.spec.loading.placeholders import placeholder

Engine = Literal["fsdp", "veomni", "torchtitan", "megatron"]

OPTIMIZER_CONFIG = f"{ACTOR}.optim.override_optimizer_config"
_OPTIM = f"{ACTOR}.optim"
_SCHEDULE, _WARM_UP, _CLIP = (f"train.optimizer.{key}" for key in ("schedule", "warmup_steps", "clip_grad"))
_SCHEDULES = {name: name for name in ("constant", "linear", "cosine")}
_EPS: dict[Engine, str] = {"megatron": f"{OPTIMIZER_CONFIG}.adam_eps", "torchtitan": f"{_OPTIM}.eps"}


def import_optimizer(options: Overrides, engine: Engine) -> None:
    _betas(options, engine)
    options.copy(_EPS.get(engine, f"{OPTIMIZER_CONFIG}.eps"), "train.optimizer.eps")
    if engine == "torchtitan":
        _torchtitan(options)
    else:
        _gradient_limit(options)
        _schedule(options, engine)
    _warm_up(options, engine)
    if not options.draft.has(_SCHEDULE):
        names = "*.optim.lr_decay_steps *.optim.min_lr* *.optim.lr_min *.optim.num_cycles"
        options.drop("the learning rate is constant", names)
    if not options.draft.has(_WARM_UP):
        options.drop("there is no warm-up", "*.optim.lr_warmup_init")


def _betas(options: Overrides, engine: Engine) -> None:
    draft, key, written = options.draft, "train.optimizer.betas", f"{_OPTIM}.betas"
    betas = list(map(typed, hydra_list(options.text(written, key) or "[0.9, 0.999]")))
    if engine != "megatron":
        draft.set(key, betas, options.if_default(written))
        return
    if betas != [0.9, 0.999]:
        draft.notes.append("verl does not pass optim.betas to Megatron, so they are not applied here either.")
    options.drop("verl does not pass it to Megatron", written)
    names = [f"{OPTIMIZER_CONFIG}.adam_beta1", f"{OPTIMIZER_CONFIG}.adam_beta2"]
    betas = [options.value(name, key, default) for name, default in zip(names, (0.9, 0.999), strict=True)]
    draft.set(key, betas, options.if_default(*names))


def _gradient_limit(options: Overrides) -> None:
    # Today's verl reads only the first two, and older versions' FSDP only the last.
    limits = [name for name in (f"{_OPTIM}.grad_clip", f"{_OPTIM}.clip_grad", f"{ACTOR}.grad_clip") if name in options]
    for name in limits[1:]:
        options.drop(f"{limits[0].removeprefix(f'{ACTOR}.')} takes its place", name)
    if limits and options.copy(limits[0], _CLIP) != 1 and "optim" not in limits[0]:
        options.draft.notes.append("actor.grad_clip is applied, as older verl did. Today's ignores it, and clips at 1.")


def _torchtitan(options: Overrides) -> None:
    """Imports TorchTitan's clipping and schedule. verl passes it neither the gradient's limit nor the job's length."""
    if options.peek(limit := f"{_OPTIM}.clip_grad", 1) != 1:
        options.draft.notes.append("verl does not pass optim.clip_grad to TorchTitan, so the limit is 1 here too.")
    options.drop("verl does not pass it to TorchTitan", limit)
    if options.peek(floor := f"{_OPTIM}.min_lr_factor") != 1:
        reason = f"below 1, TorchTitan's rate decays over a length that is not the job's; choose a {_SCHEDULE}"
        options.refuse(floor, reason, 0)
    options.mark_mapped(floor, _SCHEDULE)
    options.drop("the learning rate is constant", f"{_OPTIM}.decay_type")


def _schedule(options: Overrides, engine: Engine) -> None:
    # Megatron reads the first. For FSDP, verl prefers the older warmup_style.
    known = (f"{_OPTIM}.{name}" for name in ("lr_decay_style", "warmup_style", "lr_scheduler_type"))
    names = [name for name in known if name in options]
    for name in names[1:]:
        options.drop(f"{names[0].removeprefix(f'{ACTOR}.')} takes its place", name)
    if names:
        options.choose(names[0], _SCHEDULE, _SCHEDULES, "constant")
    elif engine == "veomni":
        options.draft.set(_SCHEDULE, "cosine", "verl's default with VeOmni")


def _warm_up(options: Overrides, engine: Engine) -> None:
    draft, each = options.draft, scheduler_steps(options)
    if engine == "veomni":
        options.drop("VeOmni reads only lr_warmup_steps_ratio", f"{_OPTIM}.lr_warmup_steps")
    warmup = -1 if engine == "veomni" else options.value(f"{_OPTIM}.lr_warmup_steps", _WARM_UP, -1)
    ratio = options.value(f"{_OPTIM}.lr_warmup_steps_ratio", _WARM_UP, 0)
    if warmup in (-1, 0) and ratio:
        steps = draft.settings.get("train.steps")
        total = options.peek(f"{_OPTIM}.lr_decay_steps") or computed("the steps", operator.mul, steps, each)
        is_known = is_number(total) and is_number(ratio)
        warmup = int(ratio * total) if is_known else placeholder(f"{ratio} of the job's steps")
    if warmup not in (-1, 0):
        steps = warmup if each == 1 else computed("the warm-up in steps", lambda a, b: -(-a // b), warmup, each)
        draft.set(_WARM_UP, steps, "" if each == 1 else f"verl counts {warmup} batches, {each} to a step")
