"""The `vllm` engine: builds a server's command, and finds the error in its log. It is the same on every device."""

import importlib.util
import json
import re
import sys
from typing import Any

from vime.runtime.devices.base import EngineLaunch
from vime.runtime.models.config import vllm_model_arguments
from vime.runtime.models.files import model_folder
from vime.runtime.system.environment import ENGINE_STORES_VARIABLE, own_address
from vime.runtime.system.errors import JobError
from vime.spec.backends.engine_args import DERIVED_ENGINE_ARGS, argument_name, hf_overrides
from vime.spec.job_file import JobFile
from vime.spec.models import Job
from vime.spec.planning.layout import EngineLayout

ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",  # the routes that pause, sleep and take weights
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_API_KEY": "",  # an inherited key would be asked for in place of the run's secret
    # The client closes idle connections. If the server did, a request could be sent just as it does.
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "86400",
}
# `engine_args` may change these. A line for each request would hide an engine's last error.
DEFAULTS = {"disable_uvicorn_access_log": True}
_MIDDLEWARE = "vime.runtime.engines.vllm_plugin.middleware"

# The line that ends a traceback, behind vLLM's prefixes, and the one after it if that is indented.
_PREFIX = r"^(?:\(.*? pid=\d+\) )?(?:ERROR [^]]*\] )?"
_ERROR = re.compile(rf"{_PREFIX}([\w.]*(?:Error|Exception): .*)(?:\n{_PREFIX}  (\w.*))?", re.MULTILINE)


def command(
    compiled: JobFile, engine: EngineLayout, address: str, launch: EngineLaunch, node_rank: int = 0
) -> tuple[list[str], dict[str, str]]:
    """Returns the command for one of an engine's nodes, and its variables besides `launch.env` and the secret.

    `address` is that of the engine's first node.
    """
    if importlib.util.find_spec("vllm") is None:
        raise JobError(
            "rollout.backend is vllm, but vLLM is not installed on this node; "
            "install it (for a CPU: `make env` in vime's checkout), or choose the transformers backend"
        )
    job = compiled.job
    distributed = _distributed_arguments(compiled, engine, address, node_rank)
    derived = _derived_arguments(job, engine, address) | distributed | launch.vllm_args
    arguments = DEFAULTS | _chosen_arguments(job, {*DERIVED_ENGINE_ARGS, *derived}) | launch.completed_args | derived
    for name, value in vllm_model_arguments(job).items():
        arguments[name] = hf_overrides(arguments.get(name)) | value if name == "hf_overrides" else value
    model = str(model_folder(job.model.path))
    argv = [sys.executable, "-P", "-m", "vime.runtime.engines.vllm_plugin.serve", model, json.dumps(arguments)]
    # Without its address, vLLM looks for one by opening a socket towards a public one.
    env = ENVIRONMENT | {"VLLM_HOST_IP": own_address() if node_rank else address}
    return argv, env | ({ENGINE_STORES_VARIABLE: f"engine-{engine.index}"} if distributed else {})


def first_error(log: str) -> str | None:
    """Finds the first error in a log. A worker's comes long before the end, which only says to look above."""
    found = _ERROR.search(log)
    return " ".join(filter(None, found.groups()))[:600] if found else None


def _derived_arguments(job: Job, engine: EngineLayout, address: str) -> dict[str, Any]:
    rollout = job.rollout
    return {
        "host": address,
        "port": engine.port,
        "middleware": [f"{_MIDDLEWARE}.CompactReplies", f"{_MIDDLEWARE}.RequireSecret"],
        "dtype": job.model.dtype,
        "seed": (job.seed + engine.index) % 2**32,
        "tensor_parallel_size": rollout.tensor_parallel,
        "enable_expert_parallel": rollout.expert_parallel,
        "max_model_len": job.longest_context,
        "gpu_memory_utilization": rollout.memory_fraction,
        "enforce_eager": rollout.eager,
        # The default mode reports log-probabilities from before the temperature.
        "logprobs_mode": "processed_logprobs",
        # The model's generation_config.json would bring sampling settings that the trainer does not know.
        "generation_config": "vllm",
    } | ({"enable_sleep_mode": True} if job.is_colocated else {})


def _distributed_arguments(compiled: JobFile, engine: EngineLayout, address: str, node_rank: int) -> dict[str, Any]:
    """The arguments for an engine with several nodes or data-parallel ranks. vLLM assigns ranks in the nodes' order."""
    ports, data_parallel = compiled.layout.ports, compiled.job.rollout.data_parallel
    arguments: dict[str, Any] = {}
    if data_parallel > 1:
        arguments |= {"data_parallel_size": data_parallel}
        arguments |= {} if node_rank else {"api_server_count": 1}  # by default, one for each rank
    if engine.other_parts:
        arguments |= {"nnodes": len(engine.parts), "node_rank": node_rank, "headless": node_rank > 0}
        arguments |= {"master_addr": address, "master_port": ports.engine_rendezvous}
        arguments |= {"data_parallel_rpc_port": ports.engine_handshake} if data_parallel > 1 else {}
    return arguments | {"distributed_executor_backend": "mp"} if arguments else {}


def _chosen_arguments(job: Job, taken: set[str]) -> dict[str, Any]:
    """Checks `engine_args` against `taken`. Lint refuses most of those, but does not know what a device adds."""
    chosen = job.rollout.engine_args
    for key in chosen:
        if argument_name(key).removeprefix("no_") in taken:
            raise JobError(f"rollout.engine_args has {key}, which vime decides from the spec; remove it")
    return {argument_name(key): value for key, value in chosen.items() if value is not None}
