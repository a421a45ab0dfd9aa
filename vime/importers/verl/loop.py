"""Imports what depends on verl's training loop: the batches, the placement and `train.overlap`."""

import math
import operator
from typing import Any

from vime.importers.cluster import devices_on_a_node
from vime.importers.launch import TrainingCommand
from vime.importers.options import computed, is_number
from vime.importers.verl.overrides import ACTOR, ROLLOUT, TRAINER_MODE, Overrides

# The batches that these loops train on between two weight updates.
_SYNC_STEPS = {
    "fully_async": "async_training.trigger_parameter_sync_step",
    "separate_async": "trainer.v1.separate_async.parameter_sync_step",
}


def import_loop(options: Overrides, launch: TrainingCommand) -> tuple[Any, Any]:
    """Imports the batches and the placement. Returns the devices in all, and on a node."""
    (_streamed_batches if options.loop == "fully_async" else _batches)(options)
    num_nodes = options.value("trainer.nnodes", "cluster", 1)
    each = options.value("trainer.n_gpus_per_node", "cluster", 8)
    devices = computed("the devices", operator.mul, num_nodes, each)
    if options.is_async:
        return _decouple(options, launch, devices, each)
    options.draft.set("placement", "colocated")
    return devices, each


def _decouple(options: Overrides, launch: TrainingCommand, training: Any, trainers_per_node: Any) -> tuple[Any, Any]:
    """Imports an asynchronous loop's placement and `train.overlap`. Returns the devices in all, and on a node."""
    draft, ahead = options.draft, _steps_ahead(options)
    draft.set("train.overlap", True if ahead == 1 else ahead)
    if options.peek("actor_rollout_ref.hybrid_engine") is False:
        options.mark_mapped("actor_rollout_ref.hybrid_engine", "placement")
    for name in filter(options.__contains__, ("async_training.partial_rollout", "data.gen_batch_size")):
        draft.account(name, "derived", "from train.overlap: above 1, requests continue across weight updates")
    pool, usual = (ROLLOUT, trainers_per_node) if options.loop == "separate_async" else ("rollout", 8)
    each = options.value(f"{pool}.n_gpus_per_node", "rollout.devices", usual)
    num_nodes = options.value(f"{pool}.nnodes", "rollout.devices", 1)
    generating = computed("the devices that generate", operator.mul, num_nodes, each)
    draft.set("train.devices", training)
    draft.set("rollout.devices", generating)
    per_node = computed("the devices on a node", max, devices_on_a_node(launch) or 8, trainers_per_node, each)
    return computed("the devices", operator.add, training, generating), per_node


def _steps_ahead(options: Overrides) -> Any:
    key, threshold = "train.overlap", "async_training.staleness_threshold"
    if options.loop == "one_step_off":
        return 1
    options.draft.notes.append(
        "verl fills a step with the groups that finish first. vime takes groups in the order of their rows."
    )
    if options.loop == "separate_async":
        options.mark_mapped(TRAINER_MODE, key)
        options.mark_mapped(_SYNC_STEPS[options.loop], "train.samples_per_update")
        return options.value("trainer.v1.separate_async.num_warmup_batches", key, 1)
    ahead = options.value(threshold, key, 0.1)
    if not is_number(ahead) or isinstance(ahead, int):
        return ahead
    reason = (
        f"train.overlap counts whole steps. The spec has {math.ceil(ahead)}, which allows staler samples than the "
        f"script; {math.floor(ahead)} allows less overlap. Choose one in the spec, or give the script a whole "
        f'number: with --arg={threshold}=N, if it passes on "$@"'
    )
    options.refuse(threshold, reason, ahead)
    return math.ceil(ahead)


def scheduler_steps(options: Overrides) -> Any:
    """How often verl advances the learning rate in one of vime's steps."""
    return options.peek(_SYNC_STEPS[options.loop], 4) if options.loop in _SYNC_STEPS else 1


def _batches(options: Overrides) -> None:
    draft = options.draft
    size = "data.train_batch_size"
    is_filtered = options.peek("algorithm.filter_groups.enable", False) is not False
    is_other = options.peek("data.gen_batch_size") not in (None, options.peek(size, 1024))
    if options.loop == "dapo" and is_other and not is_filtered:
        options.drop("without a filter, the DAPO recipe trains on all of data.gen_batch_size", size)
        size = "data.gen_batch_size"
    prompts = options.copy(size, "rollout.prompts_per_step", 1024)
    group = options.copy(f"{ROLLOUT}.n", "rollout.samples_per_prompt", 1)
    mini = options.value(f"{ACTOR}.ppo_mini_batch_size", "train.samples_per_update", 256)
    if mini != prompts:
        samples = computed("the samples in an update", operator.mul, mini, group)
        draft.set("train.samples_per_update", samples, f"verl counts prompts: {mini} x {group}")
    if options.copy("trainer.total_training_steps", "train.steps") is None:
        options.copy("trainer.total_epochs", "train.epochs", 30)
    else:
        epochs = options.peek("trainer.total_epochs", 30)
        draft.comments["train.steps"] = f"verl would also stop after trainer.total_epochs, {epochs}"
        options.drop("trainer.total_training_steps takes its place", "trainer.total_epochs")


def _streamed_batches(options: Overrides) -> None:
    """Imports the fully asynchronous loop's batches. A step is what it trains on between two weight updates."""
    draft, key = options.draft, "rollout.prompts_per_step"
    mini = options.value(f"{ACTOR}.ppo_mini_batch_size", "train.samples_per_update", 256)
    fetches = options.value(_SYNC_STEPS[options.loop], key, 4)
    batches = options.value("async_training.require_batches", key, 1)
    prompts = computed("the prompts between two weight updates", lambda *n: math.prod(n), mini, batches, fetches)
    draft.set(key, prompts, f"between two weight updates: {mini} x {batches} x {fetches}")
    group = options.copy(f"{ROLLOUT}.n", "rollout.samples_per_prompt", 1)
    if mini != prompts:
        draft.set("train.samples_per_update", computed("the samples in an update", operator.mul, mini, group))
    total = options.require("rollout.total_rollout_steps", "train.steps")
    comment = f"verl counts prompts, and would also stop after {options.peek('trainer.total_epochs', 30)} epochs"
    draft.set("train.steps", computed("the steps", operator.floordiv, total, prompts), comment)
    options.drop("the fully asynchronous loop does not read it", "data.train_batch_size rollout.n")
    options.drop("rollout.total_rollout_steps takes its place", "*.total_epochs trainer.total_training_steps")
