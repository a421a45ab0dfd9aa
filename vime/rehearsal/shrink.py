"""Shrinks a job to the fewest processes and samples that keep each kind of its parallelism and batching."""

from typing import Any

from vime.rehearsal.miniature import Miniature
from vime.spec.models import Job
from vime.spec.models.inputs import Eval, EvalSet
from vime.spec.planning.layout import Layout, engine_devices_by_node, samples_per_step

STEPS = 2  # and one more after the resume
RESPONSE_TOKENS = 16
# Moves a tiny model far enough in one step that an engine with the previous weights is detected.
LEARNING_RATE = 5e-3
_MAX_TOKENS_PER_DEVICE = 512
_MAX_RANKS_WITH_REPLICAS = 8
_MAX_WORKERS = 4  # of all engines, unless they are colocated
_LEAST_ROUNDS = 10
_STALL_SECONDS = 600
DEGREES = ("tensor", "pipeline", "context", "expert", "expert_tensor")


def shrink(mini: Miniature) -> None:
    _shrink_layout(mini)
    _shrink_batches(mini)
    _shrink_length(mini)


def count_layers(job: Job) -> int:
    """The tiny model's number of layers. Uneven pipeline stages stay uneven."""
    parallel = job.train.parallel
    return 3 if parallel.first_stage_layers or parallel.last_stage_layers else 2


def _shrink_layout(mini: Miniature) -> None:
    job, layout, parallel = mini.job, Layout.of(mini.job), mini.job.train.parallel
    degrees = {name: min(getattr(parallel, name), 2) for name in DEGREES}
    replica = degrees["tensor"] * degrees["pipeline"] * degrees["context"]
    expert_grid = degrees["expert"] * degrees["expert_tensor"] * degrees["pipeline"]
    ranks = max(min(replica * min(layout.data_parallel, 2), _MAX_RANKS_WITH_REPLICAS), expert_grid)
    tensor, data = min(job.rollout.tensor_parallel, 2), min(job.rollout.data_parallel, 2)
    width = tensor * data
    workers = min(width * min(len(layout.engines), 2), _MAX_WORKERS)
    if job.is_colocated:
        ranks = workers = max(ranks, workers)
    mini.changes |= {f"train.parallel.{name}": degree for name, degree in degrees.items()} | {
        "train.parallel.first_stage_layers": parallel.first_stage_layers and 1,
        "train.parallel.last_stage_layers": parallel.last_stage_layers and 2,
        "train.devices": ranks,
        "rollout.devices": workers,
        "rollout.devices_per_engine": width,
        "rollout.data_parallel": data,
        "cluster": {"devices_per_node": ranks if job.is_colocated else ranks * job.trains + workers},
    }

    real = {name: getattr(parallel, name) for name in DEGREES} | {"data": layout.data_parallel}
    small = degrees | {"data": ranks // replica}
    counts = {"ranks": (job.train.devices, ranks)} | {name: (real[name], small[name]) for name in real}
    _note(mini, "trainer", counts if job.trains else {})
    engines = {
        "engines": (len(layout.engines), workers // width),
        "devices in each": (job.rollout.devices_per_engine, width),
        "data": (job.rollout.data_parallel, data),
    }
    _note(mini, "engines", engines)
    if len(layout.nodes) > 1:
        mini.table.shrunk["nodes"] = f"{len(layout.nodes):,} -> 1"
        mini.table.unknown["network"] = "the nodes' addresses, firewalls and shared storage"
    if engine_devices_by_node(job):
        mini.table.unknown["engines"] = "how an engine's nodes find each other, and exchange tokens"


def _shrink_batches(mini: Miniature) -> None:
    job, rollout = mini.job, mini.job.rollout
    # Several turns may make many long samples of each.
    prompts = min(rollout.prompts_per_step, 2 if rollout.is_multi_turn else 4)
    samples = min(rollout.samples_per_prompt, 2)
    updates, total = samples_per_step(job) // job.train.samples_per_update, prompts * samples
    per_update = total if updates == 1 else 1 if total % 2 else total // 2
    response = min(rollout.max_response_tokens, RESPONSE_TOKENS)
    mini.changes |= {
        "rollout.prompts_per_step": prompts,
        "rollout.samples_per_prompt": samples,
        "rollout.max_response_tokens": response,
        "train.samples_per_update": per_update,
        "train.overlap": (overlap := min(int(job.train.overlap), 2)),  # above 1, weights change during requests
        "train.max_tokens_per_device": min(job.train.max_tokens_per_device, _MAX_TOKENS_PER_DEVICE),
    }
    if overlong := job.algorithm.overlong:
        scaled = overlong.buffer_tokens * response // rollout.max_response_tokens
        mini.changes["algorithm.overlong.buffer_tokens"] = max(scaled, 1)
    if sampling := job.algorithm.dynamic_sampling:  # by chance, a few prompts can all be filtered
        mini.changes["algorithm.dynamic_sampling.max_rounds"] = max(sampling.max_rounds, _LEAST_ROUNDS)
    counts = {
        "prompts": (rollout.prompts_per_step, prompts),
        "samples of each": (rollout.samples_per_prompt, samples),
        "updates": (updates, total // per_update),
        "overlap": (int(job.train.overlap), overlap),
        "response tokens": (rollout.max_response_tokens, response),
    }
    _note(mini, "a step", counts if job.trains else {})


def _shrink_length(mini: Miniature) -> None:
    job = mini.job
    changes: dict[str, Any] = {
        "train.steps": STEPS,
        "train.epochs": None,
        "train.optimizer.lr": LEARNING_RATE,
        "train.optimizer.warmup_steps": min(job.train.optimizer.warmup_steps, 1),
        "checkpoint": {"every": STEPS},  # without `best`, whose pass@k the miniature may lack
        "stall_timeout": min(job.stall_timeout, _STALL_SECONDS),
        "restarts": 0,  # a rehearsal must report a crash
    }
    if job.eval:
        changes |= {"eval.every": STEPS} | {f"eval.{key}": value for key, value in small_sampling(job.eval).items()}
    mini.changes |= changes
    if not job.trains:
        mini.changes["train.steps"] = 0
        return
    length = f"{job.train.steps} steps" if job.train.steps else f"{job.train.epochs} epochs"
    mini.table.shrunk["length"] = f"{length} -> {STEPS} steps, and one more after the resume"
    mini.table.replaced["learning rate"] = f"{job.train.optimizer.lr:g} -> {LEARNING_RATE:g}, so that the weights move"


def small_sampling(settings: Eval | EvalSet) -> dict[str, int]:
    return {
        "samples_per_prompt": min(settings.samples_per_prompt, 2),
        "max_response_tokens": min(settings.max_response_tokens, RESPONSE_TOKENS),
    }


def _note(mini: Miniature, topic: str, counts: dict[str, tuple[int, int]]) -> None:
    """Lists the counts that differ between the job and its miniature."""
    if changes := [f"{name} {real:,} -> {small}" for name, (real, small) in counts.items() if real != small]:
        mini.table.shrunk[topic] = ", ".join(changes)
