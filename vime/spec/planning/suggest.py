"""Searches for layouts that pass every rule and fit in memory, with the spec's cluster, placement and backends."""

from collections.abc import Iterator
from itertools import islice, product
from math import gcd
from typing import Any, NamedTuple

from vime.spec.loading.loader import Spec
from vime.spec.models import Job
from vime.spec.models.architecture import Architecture
from vime.spec.models.defaults import value_at, with_values
from vime.spec.planning import dispatch, memory
from vime.spec.planning.layout import divisors, engine_devices_by_node, longest_sample, samples_per_step, uneven_ends
from vime.spec.rules import RULES, Violation, check, passes

Changes = dict[str, Any]

_LAYOUT_TOPICS = ("placement", "trainer", "engines", "capacity")
_NOT_ABOUT_LAYOUT = ("colocated-overlap", "engine-argument", "engine-batch", "engine-experts", "graph-memory")
_ROOMY_SEQUENCES = 16  # of the full context, in an engine's cache
_MAX_TRIALS = 100
_MAX_ENGINES = 6  # engine settings that are tried with each trainer
_COMFORTABLE_SHARE = 0.9  # of a device; the estimate may be a tenth too low
_HIGHER_FRACTIONS = (0.8, 0.95)


class Suggestion(NamedTuple):
    overrides: list[str]  # empty if it is the spec's own layout
    job: Job


def is_about_layout(rule: str) -> bool:
    """Whether another layout could fix this rule's finding."""
    if rule in ("backend-setting", "token-budget"):
        return True
    return rule in RULES and RULES[rule].topic in _LAYOUT_TOPICS and rule not in _NOT_ABOUT_LAYOUT


def suggest(spec: Spec, count: int = 3) -> list[Suggestion]:
    """Returns valid layouts, cheapest first. Each is loaded from its flags and checked by every rule."""
    job, shape = spec.job, spec.job.model.shape
    if not shape or any(found.severity == "error" and not is_about_layout(found.rule) for found in check(job)):
        return []
    suggestions: dict[tuple[Any, ...], Suggestion] = {}
    for kind, changes in islice(_fitting(job, shape, suggestions), _MAX_TRIALS):
        overrides = _overrides(spec, changes)
        changed = spec.with_overrides(overrides).job
        if not any(map(_rules_out, check(changed))):
            suggestions[kind] = Suggestion(overrides, changed)
        if len(suggestions) == count:
            break
    return list(suggestions.values())


def _rules_out(violation: Violation) -> bool:
    return violation.severity == "error" or is_about_layout(violation.rule)


def _fitting(
    job: Job, shape: Architecture, taken: dict[tuple[Any, ...], Suggestion]
) -> Iterator[tuple[tuple[Any, ...], Changes]]:
    """Yields candidates, each with its kind. It skips variations of a kind that is already suggested."""
    engines = {}
    trainers: list[tuple[float, Changes]] = []
    for rank, split in enumerate(_splits(job)):
        if found := list(_engines(with_values(job, split), shape)):
            engines[split["train.devices"]] = found
            options = _trainers(job, shape, split["train.devices"])
            trainers += [(cost * (1 + 2 * rank), split | changes) for cost, changes in options]
    ranked = [changes for _, changes in sorted(trainers, key=lambda option: option[0])]
    for trainer in _trainers_that_fit(job, shape, ranked):
        keys = ("devices", "parallel.tensor", "parallel.pipeline", "offload.optimizer")
        kind = tuple(trainer[f"train.{key}"] for key in keys)
        for engine in engines[trainer["train.devices"]]:
            if kind not in taken and passes(with_values(job, trainer | engine), "capacity"):
                yield kind, trainer | engine


def _splits(job: Job) -> list[Changes]:
    """Lists splits of the devices between roles. The spec's own is first: only a run shows which role needs more."""
    total = sum(sizes := job.cluster.node_sizes)
    if job.is_colocated:
        return [{"train.devices": total, "rollout.devices": total}]
    but_nodes = (total - sum(sizes[-count:]) for count in (1, 2, 4, 8))
    counts = dict.fromkeys([job.train.devices, total // 2, total * 3 // 4, *but_nodes])
    return [{"train.devices": n, "rollout.devices": total - n} for n in counts if 0 < n < total]


def _engines(job: Job, shape: Architecture) -> Iterator[Changes]:
    """Yields engine settings. Narrow engines communicate less, so they are first unless their cache is too small."""
    if job.rollout.backend == "transformers":
        yield {"rollout.devices_per_engine": 1, "rollout.data_parallel": 1}
        return
    options = []
    own, node = job.rollout.memory_fraction, max(job.cluster.node_sizes)
    fractions = [own, *(fraction for fraction in _HIGHER_FRACTIONS if fraction > own)]
    for fraction, degrees in product(fractions, _engine_degrees(job, shape)):
        changed = with_values(job, degrees | {"rollout.memory_fraction": fraction})
        if not _can_run(changed) or (cached := memory.cached_sequences(changed, shape)) == 0:
            continue
        rollout, cache = changed.rollout, memory.cache_of(changed)
        wanted = min(_ROOMY_SEQUENCES, samples_per_step(job) * rollout.tensor_parallel // rollout.devices)
        is_last_resort = fraction > max(own, _HIGHER_FRACTIONS[0])
        width, lacking = rollout.devices_per_engine, max(wanted - (cached or wanted), 0)
        # Across nodes, each further node costs more than a higher fraction. Ties go to the largest cache in all.
        num_nodes, whole_cache = -(-width // node), (cached or 0) * rollout.data_parallel * (width > node)
        order = (is_last_resort, num_nodes > 1, lacking, num_nodes, fraction, width, -whole_cache)
        options.append((order, degrees | {"rollout.memory_fraction": (cache and cache.better_fraction) or fraction}))
    ranked = (tuple(changes.items()) for _, changes in sorted(options, key=lambda option: option[0]))
    yield from map(dict, islice(dict.fromkeys(ranked), _MAX_ENGINES))


def _engine_degrees(job: Job, shape: Architecture) -> Iterator[Changes]:
    """Yields each engine's parallelism. A model with experts keeps its tensor parallelism within a node."""
    rollout, node = job.rollout, max(job.cluster.node_sizes)
    has_experts = bool(shape.count_sparse_layers())
    for width in divisors(rollout.devices):
        shares_experts = width > node and has_experts
        own = dict.fromkeys([rollout.data_parallel, 1])
        for ranks in [width // size for size in divisors(gcd(width, node))] if shares_experts else own:
            degrees = {"devices_per_engine": width, "data_parallel": ranks}
            degrees["expert_parallel"] = shares_experts or rollout.expert_parallel
            yield {f"rollout.{name}": value for name, value in degrees.items()}


def _can_run(job: Job) -> bool:
    """Whether the engines pass their rules, without a warning that would rule the layout out."""
    is_split_needlessly = job.rollout.devices_per_engine <= max(job.cluster.node_sizes) and engine_devices_by_node(job)
    has_buffer = dispatch.needed_megabytes(job) <= dispatch.buffer_megabytes(job)
    return not is_split_needlessly and has_buffer and passes(job, "engines")


def _trainers(job: Job, shape: Architecture, devices: int) -> Iterator[tuple[float, Changes]]:
    """Yields trainer settings with a cost: the devices of one replica, scaled by what else slows it."""
    recomputes = {"full": 1.5, job.train.recompute: 1.0}
    for (cost, degrees), offload, recompute in product(_degrees(job, shape, devices), (False, True), recomputes):
        least = -(-longest_sample(job) // degrees["context"])
        budgets = {least: 1.9} | ({max(least, job.train.max_tokens_per_device): 1} if degrees["context"] == 1 else {})
        for budget, budget_cost in budgets.items():
            changes: Changes = {f"train.parallel.{name}": value for name, value in degrees.items()}
            changes |= {"train.offload.optimizer": offload, "train.recompute": recompute}
            total = cost * (4 if offload else 1) * recomputes[recompute] * budget_cost
            yield total, changes | {"train.max_tokens_per_device": budget}


def _degrees(job: Job, shape: Architecture, devices: int) -> Iterator[tuple[float, Changes]]:
    is_megatron, layers = job.train.backend == "megatron", shape.num_hidden_layers
    heads = gcd(shape.num_attention_heads, shape.num_key_value_heads, devices, *job.cluster.node_sizes)
    tensors = divisors(heads) if is_megatron else [1]
    pipelines = divisors(devices, min(layers, 16)) if is_megatron else [1]
    for tensor, pipeline, context in product(tensors, pipelines, divisors(devices, 8)):
        if devices % (tensor * pipeline * context):
            continue
        first, last = (layers % pipeline and uneven_ends(layers, pipeline)) or (None, None)
        has_experts = is_megatron and shape.count_sparse_layers()
        for expert in divisors(gcd(shape.num_experts, devices // pipeline))[-4:] if has_experts else [1]:
            degrees = {"tensor": tensor, "pipeline": pipeline, "context": context, "expert": expert}
            rest = {
                "expert_tensor": 1,
                "sequence": tensor > 1,
                "first_stage_layers": first,
                "last_stage_layers": last,
            }
            yield tensor * pipeline**1.2 * context**1.4 * expert**0.1, degrees | rest


def _trainers_that_fit(job: Job, shape: Architecture, ranked: list[Changes]) -> Iterator[Changes]:
    """Keeps the settings that fit in memory, in order. Those that barely fit come last."""
    device, host = job.hardware.device_memory, job.cluster.host_memory
    tight = []
    for changes in ranked:
        changed = with_values(job, changes)
        share = memory.training(changed, shape).total / device if device else 0
        if share > 1 or (host and memory.host(changed, shape).total > host) or not passes(changed, "trainer"):
            continue
        if share > _COMFORTABLE_SHARE:
            tight.append(changes)
        else:
            yield changes
    yield from tight


def _overrides(spec: Spec, changes: Changes) -> list[str]:
    """Returns the `--set` values that differ from the spec, and those whose default would otherwise change."""
    differing = {key: value for key, value in changes.items() if value_at(spec.job, key) != value}
    if "train.devices" in differing:
        differing["rollout.devices"] = changes["rollout.devices"]
    if differing.pop("train.parallel.sequence", None) is not None and spec.is_written("train.parallel.sequence"):
        differing["train.parallel.sequence"] = "auto"
    return [f"{key}={'null' if value is None else str(value).lower()}" for key, value in differing.items()]
