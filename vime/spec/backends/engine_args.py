"""Reads `rollout.engine_args` as vLLM does, and lists the arguments of the pinned vLLM and vLLM-Ascend."""

import json
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from vime.spec.backends.upstream import IMAGES
from vime.spec.models import Job
from vime.spec.planning.layout import engine_devices_by_node

DEFAULT_MAX_NUM_SEQS = 256

# The arguments that vime sets itself, each with the spec key that it comes from.
DERIVED_ENGINE_ARGS = {
    **dict.fromkeys(("model", "tokenizer", "served_model_name"), "model.path"),
    "host": "cluster.nodes",
    "port": "cluster.ports.base",
    **dict.fromkeys(("tensor_parallel_size", "pipeline_parallel_size"), "rollout.devices_per_engine"),
    "data_parallel_size": "rollout.data_parallel",
    "nnodes": "rollout.devices_per_engine",
    **dict.fromkeys(("enable_sleep_mode", "weight_transfer_config"), "placement"),
    "prefill_context_parallel_size": "rollout.devices_per_engine",
    "dtype": "model.dtype",
    "seed": "seed",
    "max_model_len": "rollout.max_context_tokens",
    "gpu_memory_utilization": "rollout.memory_fraction",
    "enable_expert_parallel": "rollout.expert_parallel",
    "enforce_eager": "rollout.eager",
    **dict.fromkeys(("logprobs_mode", "generation_config", "middleware", "api_key", "config")),
    **dict.fromkeys(("worker_cls", "worker_extension_cls", "grpc", "headless", "uds")),
}
# With several nodes or data-parallel ranks: those that vime sets, and those that would lay the engine out otherwise.
_DISTRIBUTED_ARGS = {
    *("node_rank", "master_addr", "master_port", "distributed_executor_backend", "api_server_count"),
    *(f"data_parallel_{name}" for name in ("address", "backend", "rank", "rpc_port", "size_local", "start_rank")),
    *(f"data_parallel_{name}" for name in ("external_lb", "hybrid_lb", "multi_port_external_lb", "supervisor_port")),
    "enable_elastic_ep",
}


class Setting(NamedTuple):
    key: str  # where the spec gives it
    value: Any


@cache
def _table(file: str, runtime: str) -> tuple[str, dict[str, list[str]]]:
    """Reads a table file: the library's version, and each name's values. Upstream's images have older libraries."""
    path = files("vime.spec.backends").joinpath(f"upstream_{file}" if runtime == "upstream" else file)
    _, version, *lines = path.read_text(encoding="utf-8").splitlines()
    rows: dict[str, list[str]] = {}
    for name, *words in map(str.split, lines):
        rows.setdefault(name, []).extend(words)
    return version, rows


def vllm_version(job: Job) -> str:
    return _table("vllm_arguments.txt", job.runtime)[0]


def vllm_arguments(job: Job) -> Mapping[str, list[str]]:
    """vLLM's arguments, each with its allowed values. The list is empty if any value is allowed."""
    return _table("vllm_arguments.txt", job.runtime)[1]


def ascend_keys(job: Job) -> Mapping[str, str | None]:
    """The keys of `additional_config`, each with the environment variable that has the same effect."""
    rows = _table("vllm_ascend_settings.txt", job.runtime)[1]
    return {key: next(iter(variables), None) for key, variables in rows.items() if key != "-"}


def ascend_variables(job: Job) -> frozenset[str]:
    return frozenset().union(*_table("vllm_ascend_settings.txt", job.runtime)[1].values())


def max_num_seqs(job: Job) -> int:
    """The most requests that an engine runs at once, on each of its data-parallel ranks."""
    chosen = engine_settings(job).get("max_num_seqs")
    return chosen.value if chosen and isinstance(chosen.value, int) else DEFAULT_MAX_NUM_SEQS


def runs_pinned_vllm(job: Job) -> bool:
    """Whether the job's vLLM version is known: in the bundled runtime, or in a published upstream image."""
    return job.runtime == "bundled" or bool(job.container and job.container.image in IMAGES.values())


def engine_settings(job: Job) -> dict[str, Setting]:
    """Flattens `engine_args`: every argument and nested value, by a dotted name with underscores.

    So a map, JSON text and a dotted argument all give `additional_config.weight_nz_mode`.
    """
    settings: dict[str, Setting] = {}

    def add(name: str, key: str, value: Any, is_addressable: bool) -> None:
        parsed = from_json(value)
        settings[name] = Setting(key, parsed)
        is_addressable = is_addressable and parsed is value
        for inner, item in parsed.items() if isinstance(parsed, dict) and name.count(".") < 3 else ():
            add(f"{name}.{inner}", f"{key}.{inner}" if is_addressable else key, item, is_addressable)

    for written, given in job.rollout.engine_args.items():
        add(argument_name(written), f"rollout.engine_args.{written}", given, True)
    return settings


def graph_mode(job: Job) -> str:
    """The engines' `cudagraph_mode`, by vLLM's name."""
    if job.rollout.eager:
        return "NONE"
    given = engine_settings(job).get("compilation_config.cudagraph_mode")
    # vLLM's default has graphs for each layer, and an NPU can run out of streams for those of a deep model.
    default = "FULL_DECODE_ONLY" if job.is_bundled_on_ascend else "FULL_AND_PIECEWISE"
    mode = default if given is None or given.value is None else str(given.value).upper()
    return {"0": "NONE", "1": "PIECEWISE", "2": "FULL"}.get(mode, mode)


def captures_graphs(job: Job) -> bool:
    return graph_mode(job) != "NONE"


def from_json(value: Any) -> Any:
    """Parses text that holds a JSON object. Any other value is returned unchanged."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("{") else value
    except (ValueError, RecursionError):
        return value


def argument_name(written: str) -> str:
    return written.lstrip("-").replace("-", "_")


def engine_arguments(job: Job) -> dict[str, Any]:
    """`rollout.engine_args`, by vLLM's spelling of each name."""
    return {argument_name(written): value for written, value in job.rollout.engine_args.items()}


def hf_overrides(value: Any) -> dict[str, Any]:
    """Parses vLLM's `hf_overrides` argument, which may be a map or JSON text."""
    return parsed if isinstance(parsed := from_json(value), dict) else {}


def arguments_of_layout(job: Job) -> set[str]:
    """The vLLM arguments that the engines' layout decides, in addition to DERIVED_ENGINE_ARGS."""
    is_distributed = job.rollout.data_parallel > 1 or bool(engine_devices_by_node(job))
    return _DISTRIBUTED_ARGS if is_distributed and job.runtime == "bundled" else set()


def arguments_of_device(job: Job) -> set[str]:
    """The vLLM arguments that the device layer sets, in addition to DERIVED_ENGINE_ARGS."""
    if job.runtime != "bundled":
        return set()
    if job.hardware.is_ascend:
        return {"all2all_backend"}
    return {"distributed_executor_backend"} if job.rollout.devices_per_engine == 1 else set()
