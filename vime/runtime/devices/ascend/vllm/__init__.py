"""Launch settings for vLLM-Ascend. Only vLLM's own processes import the modules here."""

from typing import Any

from vime.runtime.devices.base import EngineLaunch
from vime.runtime.system.environment import visible_id
from vime.runtime.system.errors import JobError
from vime.spec.backends.engine_args import Setting, engine_settings, graph_mode
from vime.spec.models import Job
from vime.spec.planning.environment import engine_variables
from vime.spec.planning.layout import EnginePart

VISIBLE_DEVICES = "ASCEND_RT_VISIBLE_DEVICES"


def vllm_launch(job: Job, part: EnginePart) -> EngineLaunch:
    """An engine's variables and arguments on one node. launch.sh exports the variables that all processes share."""
    if job.rollout.backend != "vllm":
        raise JobError(f"the {job.rollout.backend} engine cannot run on an NPU; set rollout.backend: vllm")
    env = {VISIBLE_DEVICES: ",".join(map(str, sorted(map(visible_id, part.devices))))} | engine_variables(job)
    if job.is_colocated:
        env["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # handles are pickled; the route requires the run's secret
    arguments = {
        "worker_cls": f"{__name__}.worker.AscendWorker",
        # vLLM-Ascend sets this only while it chooses the worker itself.
        "all2all_backend": "flashinfer_all2allv",
        "weight_transfer_config": {"backend": "npu_ipc" if job.is_colocated else "hccl"},
    }
    return EngineLaunch(env, arguments, {} if job.rollout.eager else _graph_arguments(job))


def _graph_arguments(job: Job) -> dict[str, Any]:
    given = engine_settings(job).get("compilation_config", Setting("", None)).value or {}
    return {"compilation_config": given | {"cudagraph_mode": graph_mode(job)}} if isinstance(given, dict) else {}
