"""A job's layout, memory, algorithm and batch arithmetic as plain data."""

from typing import Any

from vime.spec.models import Job
from vime.spec.models.algorithm import Algorithm
from vime.spec.models.rewards import Reward
from vime.spec.planning import memory
from vime.spec.planning.layout import Layout, longest_sample, stage_layers
from vime.spec.planning.memory.trainer import count_trained
from vime.spec.rules import passes


def can_plan(job: Job) -> bool:
    """Whether the layout is valid. A job that does not fit in memory still has a plan, which shows why."""
    return passes(job, "cluster", "settings", "placement", "trainer", "engines", "batches")


def plan(job: Job) -> dict[str, Any]:
    layout, shape, sampling = Layout.of(job), job.model.shape, job.algorithm.dynamic_sampling
    parallel = job.train.parallel.model_dump(exclude_none=True)
    return {
        "name": job.name,
        "hardware": job.cluster.hardware,
        "placement": job.placement,
        "parameters": shape and memory.count_parameters(shape).total,
        "trainer": {
            "backend": job.train.backend,
            "devices": len(layout.trainer),
            "parallel": {"data": layout.data_parallel, **parallel},
            "stage_layers": shape and stage_layers(job, shape.num_hidden_layers),
            "fused_kernels": job.train.fused_kernels and job.is_bundled_on_ascend,
            "lora": _lora(job),
        },
        "engines": {
            "backend": job.rollout.backend,
            "count": len(layout.engines),
            "devices_per_engine": job.rollout.devices_per_engine,
            "nodes_per_engine": max(len(engine.parts) for engine in layout.engines),
            "parallel": {"tensor": job.rollout.tensor_parallel, "data": job.rollout.data_parallel},
            "cached_sequences": shape and memory.cached_sequences(job, shape),
            "cache": (cache := memory.cache_of(job)) and cache._asdict(),
        },
        "nodes": _nodes(layout),
        "memory": phases(job),
        "data": _data(job),
        "episode": job.rollout.model_dump(mode="json", include={"tools", "max_turns", "agent"}, exclude_none=True),
        "ports": layout.ports.model_dump(mode="json", exclude_none=True),
        "algorithm": _algorithm(job.algorithm),
        "batch": {
            "prompts_per_step": job.rollout.prompts_per_step,
            "max_prompts_per_step": job.rollout.prompts_per_step * (sampling.max_rounds if sampling else 1),
            "samples_per_prompt": job.rollout.samples_per_prompt,
            "samples_per_step": layout.samples_per_step,
            "samples_per_update": job.train.samples_per_update,
            "updates_per_step": layout.updates_per_step,
            "epochs": job.train.epochs,
            "max_response_tokens": job.rollout.max_response_tokens,
            "overlap": int(job.train.overlap),
            "max_sample_tokens": longest_sample(job),
            "micro_batch_tokens": job.train.max_tokens_per_device * job.train.parallel.context,
        },
    }


def phases(job: Job) -> list[dict[str, Any]]:
    """The memory of each phase, in bytes. Empty if the model's shape is unknown."""
    if not (shape := job.model.shape):
        return []
    device = job.hardware.device_memory
    found = [(memory.generating(job, shape), memory.engine_budget(job))]
    if job.trains:  # otherwise no rule has checked the trainer's layout
        found.insert(0, (memory.training(job, shape), device))
        if job.is_colocated or memory.update_buffers(job, shape):
            found.append((memory.syncing(job, shape), device))
        found.append((memory.host(job, shape), job.cluster.host_memory))
    return [
        {"phase": phase.name, "total": phase.total, "capacity": capacity, "parts": phase.parts}
        for phase, capacity in found
    ]


def _lora(job: Job) -> dict[str, Any] | None:
    if not (lora := job.train.lora):
        return None
    shape = job.model.shape
    return lora.model_dump(mode="json") | {"parameters": shape and count_trained(job, shape)}


def _algorithm(algorithm: Algorithm) -> dict[str, Any]:
    """The settings that apply. The clip range is given as its two ratios."""
    unread = {"clip_low", "clip_high", *(() if algorithm.policy_loss == "sapo" else ("sapo",))}
    settings = algorithm.model_dump(mode="json", exclude=unread, exclude_none=True)
    return settings | {"clip_range": list(algorithm.clip_range) if algorithm.has_clip_range else None}


def _data(job: Job) -> list[dict[str, Any]]:
    """Each source and evaluation set. Without weights a source's share follows its rows, which are not known here."""
    total = sum(source.weight or 0 for source in job.sources.values())
    shares = {key: source.weight and source.weight / total for key, source in job.sources.items()}
    return [
        {
            "key": key,
            "share": shares.get(key),
            "samples_per_prompt": getattr(rows, "samples_per_prompt", job.rollout.samples_per_prompt),
            "reward": _formula(rows.reward),
        }
        for key, rows in job.all_rows.items()
    ]


def _formula(reward: Reward) -> str:
    if isinstance(reward, str):
        return reward
    if reward.sum:
        weights = {name: f"{weight:g} x " for name, weight in (reward.weights or {}).items()}
        return " + ".join(f"{weights.get(name, '')}{name} ({_formula(part)})" for name, part in reward.sum.items())
    if reward.by:
        cases = {**(reward.cases or {}), **({"otherwise": reward.otherwise} if reward.otherwise else {})}
        return f"by {reward.by} ({'; '.join(f'{value}: {_formula(case)}' for value, case in cases.items())})"
    return (reward.function or "a URL") + (f" in {reward.processes} processes" if reward.processes else "")


def _nodes(layout: Layout) -> list[dict[str, Any]]:
    ranks = {(slot.node, slot.device): rank for rank, slot in enumerate(layout.trainer)}
    engines = {(slot.node, slot.device): engine.index for engine in layout.engines for slot in engine.slots}
    return [
        {
            "name": node.name,
            "address": node.address,
            "devices": [
                {"id": at, "trainer_rank": ranks.get((node.name, at)), "engine": engines.get((node.name, at))}
                for at in node.devices
            ],
        }
        for node in layout.nodes
    ]
