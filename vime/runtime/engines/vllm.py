"""The `vllm` engine: the command that starts one server. It is the same on every device."""

import importlib.util
import json
import sys
from typing import Any

from vime.runtime.devices.base import EngineLaunch
from vime.runtime.errors import JobError
from vime.runtime.model_files import model_folder
from vime.spec.job_file import JobFile
from vime.spec.layout import EngineLayout
from vime.spec.models import Job

ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",  # the routes that pause, sleep and take weights
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_API_KEY": "",  # an inherited key would be asked for in place of the run's secret
    # The client closes idle connections. If the server did, a request could be sent just as it does.
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "86400",
}
# `engine_args` may change these. A line for each request would bury an engine's last words.
DEFAULTS = {"disable_uvicorn_access_log": True}
# Arguments that would take the server off its address or its devices, or undo those that vime sets.
RESERVED = {
    *("model", "config", "api_key", "uds", "grpc", "headless", "nnodes"),
    *("pipeline_parallel_size", "data_parallel_size", "prefill_context_parallel_size"),
}


def command(
    compiled: JobFile, engine: EngineLayout, address: str, launch: EngineLaunch
) -> tuple[list[str], dict[str, str]]:
    """The words to run, and what to add to their environment besides `launch.env` and the secret."""
    if importlib.util.find_spec("vllm") is None:
        raise JobError(
            "rollout.backend is vllm, but vLLM is not installed on this node; "
            "install it (for a CPU: `make env` in vime's checkout), or choose the transformers backend"
        )
    job = compiled.job
    derived = _derived_arguments(job, engine, address) | launch.vllm_args
    arguments = DEFAULTS | _chosen_arguments(job, RESERVED | set(derived)) | derived
    model = str(model_folder(job.model.path))
    argv = [sys.executable, "-P", "-m", "vime.runtime.vllm_plugin.serve", model, json.dumps(arguments)]
    # Without its address, vLLM looks for one by opening a socket towards a public one.
    return argv, ENVIRONMENT | {"VLLM_HOST_IP": address}


def _derived_arguments(job: Job, engine: EngineLayout, address: str) -> dict[str, Any]:
    rollout = job.rollout
    longest_eval = job.data.max_prompt_tokens + job.eval.max_response_tokens if job.eval else 0
    return {
        "host": address,
        "port": engine.port,
        "middleware": "vime.runtime.vllm_plugin.secret.RequireSecret",
        "dtype": job.model.dtype,
        "seed": (job.seed + engine.index) % 2**32,
        "tensor_parallel_size": len(engine.devices),
        "enable_expert_parallel": rollout.expert_parallel,
        "max_model_len": max(rollout.max_context_tokens, longest_eval),
        "gpu_memory_utilization": rollout.memory_fraction,
        "enforce_eager": rollout.eager,
        # The default mode reports log-probabilities from before the temperature.
        "logprobs_mode": "processed_logprobs",
        # The model's generation_config.json would bring sampling settings that the trainer does not know.
        "generation_config": "vllm",
    } | ({"enable_sleep_mode": True} if job.is_colocated else {})


def _chosen_arguments(job: Job, taken: set[str]) -> dict[str, Any]:
    chosen = {}
    for key, value in job.rollout.engine_args.items():
        name = key.lstrip("-").replace("-", "_")
        if name.removeprefix("no_") in taken:
            raise JobError(f"rollout.engine_args has {key}, which vime decides from the spec; remove it")
        if name in chosen:
            raise JobError(f"rollout.engine_args has {name} twice, spelt in two ways; remove one")
        chosen[name] = value
    return {name: value for name, value in chosen.items() if value is not None}
