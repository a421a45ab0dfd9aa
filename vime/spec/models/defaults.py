"""Fills in the defaults that depend on other keys. It returns a new job and changes nothing in place."""

import posixpath
from collections.abc import Mapping
from functools import reduce
from typing import Any, TypeVar

from vime.spec.backends.upstream import IMAGES, SOURCE_FOLDER
from vime.spec.families.presets import find_preset
from vime.spec.models import Job
from vime.spec.models.algorithm import Algorithm, Correction, default_buffer_tokens, preset
from vime.spec.models.architecture import Architecture
from vime.spec.models.base import Section
from vime.spec.models.cluster import Cluster, Container, Node, port_range
from vime.spec.models.inputs import EVAL_SAMPLING, Eval, EvalSet, Rows, Source
from vime.spec.models.kubernetes import NPU_RESOURCE
from vime.spec.models.outputs import SaveRollouts
from vime.spec.models.rollout import AGENT_PROCESSES_PER_ENGINE, MAX_DEFAULT_AGENT_PROCESSES, Rollout
from vime.spec.models.training import Lora, Train
from vime.spec.models.values import MAX_COUNT

S = TypeVar("S", bound=Section)
R = TypeVar("R", bound=Rows)

MAX_PROMPT_TOKENS = 1024


def with_defaults(job: Job) -> Job:
    job, is_ascend = _under_roots(job), job.hardware.is_ascend
    cluster = _cluster(job.cluster, job.hardware.devices_per_node)
    if cluster.kubernetes and is_ascend:
        cluster = with_values(cluster, {"kubernetes": _fill(cluster.kubernetes, resource=NPU_RESOURCE)})
    num_devices = sum(cluster.node_sizes)
    train = _train(job, num_devices)

    response_tokens, context_tokens = job.rollout.max_response_tokens, job.rollout.max_context_tokens
    # Never below 1, so that a job with no room left is still a job that the rules can explain.
    prompt_tokens = max(context_tokens - response_tokens, 1) if context_tokens else MAX_PROMPT_TOKENS
    data = _fill(job.data, max_prompt_tokens=min(prompt_tokens, MAX_COUNT))
    evaluation = job.eval and _eval(job, job.eval)
    rollout = _fill(
        job.rollout,
        backend="vllm" if is_ascend else "transformers",
        devices=train.devices if job.is_colocated else max(num_devices - train.devices * job.trains, 1),
        max_context_tokens=data.max_prompt_tokens
        + max(response_tokens, evaluation.longest_response[1] if evaluation else 0),
    )
    known_model = find_preset(job.model.path)
    model = _fill(
        job.model,
        architecture=known_model and Architecture.from_config(known_model.config),
        dtype="bfloat16" if is_ascend else "float32",
        weights=job.model.path,
    )
    sections = {
        "upstream": _fill(job.upstream, path=SOURCE_FOLDER) if job.runtime == "upstream" else job.upstream,
        "cluster": cluster,
        "container": _container(job),
        "model": _fill(model, reference=model.weights),
        "data": with_values(data, {"sources": data.sources and _with_inherited(job, data.sources, Source)}),
        "rollout": _with_agent_processes(rollout),
        "train": train,
        "algorithm": _algorithm(job),
        "eval": evaluation,
    }
    return _fill(job.model_copy(update=sections), save_rollouts=job.runtime == "bundled" and SaveRollouts())


def default_correction(job: Job) -> Correction | bool:
    return Correction() if job.train.overlap and job.runtime == "bundled" else False


def value_at(section: Section, key: str) -> Any:
    return reduce(getattr, key.split("."), section)


def with_values(section: S, values: Mapping[str, Any]) -> S:
    """Copies a section with these dotted keys replaced. Nothing is validated, and no default is derived again."""
    update: dict[str, Any] = {}
    inner: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        name, _, rest = key.partition(".")
        if rest:
            inner.setdefault(name, {})[rest] = value
        else:
            update[name] = value
    update |= {name: with_values(getattr(section, name), changes) for name, changes in inner.items()}
    return section.model_copy(update=update)


def _fill(section: S, **defaults: Any) -> S:
    unset = {name: value for name, value in defaults.items() if getattr(section, name) is None}
    return section.model_copy(update=unset)


def _under_roots(job: Job) -> Job:
    """Joins each relative path to its root. The roots are then cleared, so that a stored job is not joined again."""
    changes: dict[str, Any] = {"model.root": None, "data.root": None}
    if root := job.model.root:
        root = root if root.startswith(("/", ".", "~")) else f"./{root}"  # or it would read as a hub id
        paths = {name: getattr(job.model, name) for name in ("path", "weights", "reference")}
        changes |= {f"model.{name}": _joined(root, path) for name, path in paths.items() if path}
    if root := job.data.root:
        for key in ("data.path", "data.sources", *["eval.data"] * bool(job.eval)):
            if value := value_at(job, key):
                changes[key] = _joined(root, value)
    return with_values(job, changes)


def _joined(root: str, value: Any) -> Any:
    if isinstance(value, str):
        return value if value.startswith("~") else posixpath.join(root, value.removeprefix("./"))
    if isinstance(value, tuple):
        return tuple(_joined(root, path) for path in value)
    if isinstance(value, dict):
        return {name: _joined(root, entry) for name, entry in value.items()}
    return with_values(value, {"path": _joined(root, value.path)})


def _cluster(cluster: Cluster, hardware_devices: int) -> Cluster:
    devices = cluster.devices or tuple(range(cluster.devices_per_node or hardware_devices))
    nodes = cluster.nodes or (None if cluster.scheduler else (Node(name="local", address="127.0.0.1"),))
    base = cluster.ports.base
    ports = _fill(
        cluster.ports,
        ray=base,
        dashboard=base + 1,
        hccl_host=port_range(base + 200, 100),
        hccl_npu=port_range(base + 300, 100),
    )
    nodes = nodes and tuple(_fill(node, devices=devices) for node in nodes)
    filled = _fill(cluster, devices=devices, devices_per_node=len(devices))
    return filled.model_copy(update={"nodes": nodes, "ports": ports})


def _container(job: Job) -> Container | bool:
    cluster, is_ascend = job.cluster, job.hardware.is_ascend
    is_usual = bool(cluster.kubernetes) or (is_ascend and not cluster.platform)
    if job.container is False or (job.container is None and not is_usual):
        return False
    image = job.hardware.own_image
    if job.runtime == "upstream":
        image = IMAGES.get(job.hardware.image_suffix, image)
    return _fill(job.container or Container(), image=image, privileged=is_ascend and not cluster.kubernetes)


def _train(job: Job, num_devices: int) -> Train:
    train = _fill(
        job.train,
        backend="megatron" if job.hardware.is_ascend else "fsdp",
        devices=num_devices if job.is_colocated else max(num_devices // 2, 1),
        samples_per_update=job.rollout.prompts_per_step * job.rollout.samples_per_prompt,
        recompute="full" if job.hardware.is_ascend else "none",
    )
    if isinstance(train.lora, Lora):
        train = with_values(train, {"lora": _fill(train.lora, alpha=float(train.lora.rank))})
    return train.model_copy(update={"parallel": _fill(train.parallel, sequence=train.parallel.tensor > 1)})


def _with_agent_processes(rollout: Rollout) -> Rollout:
    if not rollout.agent:
        return rollout
    num_replicas = max(rollout.devices // rollout.tensor_parallel, 1)
    processes = min(AGENT_PROCESSES_PER_ENGINE * num_replicas, MAX_DEFAULT_AGENT_PROCESSES)
    return with_values(rollout, {"agent": _fill(rollout.agent, processes=processes)})


def _algorithm(job: Job) -> Algorithm:
    algorithm = job.algorithm
    if algorithm.name == "grpo":
        algorithm = _fill(algorithm, clip_high=algorithm.clip_low)
    algorithm = _fill(algorithm, **dict(preset(algorithm.name), correction=default_correction(job)))
    fifth = default_buffer_tokens(job.rollout.max_response_tokens)
    return with_values(algorithm, {"overlong": algorithm.overlong and _fill(algorithm.overlong, buffer_tokens=fifth)})


def _eval(job: Job, evaluation: Eval) -> Eval:
    evaluation = _fill(evaluation, **{name: getattr(job.rollout, name) for name in EVAL_SAMPLING})
    sampling = {name: getattr(evaluation, name) for name in EVAL_SAMPLING}
    return with_values(evaluation, {"data": _with_inherited(job, evaluation.data, EvalSet, **sampling)})


def _with_inherited(job: Job, entries: Mapping[str, Any], kind: type[R], **more: Any) -> dict[str, R]:
    """Makes each entry a map, and gives it the job's columns, suffix and reward where it has none."""
    inherited = {name: getattr(job.data, name) for name in ("prompt_key", "label_key", "prompt_suffix")}
    return {
        name: _fill(entry if isinstance(entry, kind) else kind(path=entry), **inherited, reward=job.reward, **more)
        for name, entry in entries.items()
    }
