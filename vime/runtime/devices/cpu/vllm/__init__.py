"""Launch settings for vLLM on a CPU, in place of vLLM-Ascend. Only vLLM's own processes import the modules here."""

from vime.runtime.devices.base import EngineLaunch
from vime.runtime.system.environment import DEVICE_MODULE_VARIABLE
from vime.spec.job_file import JobFile


def vllm_launch(compiled: JobFile, node: str) -> EngineLaunch:
    job = compiled.job
    env = {
        DEVICE_MODULE_VARIABLE: f"{__name__}.patches",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # every engine would bind itself to the same cores
        "VLLM_USE_V2_MODEL_RUNNER": "0",  # vLLM-Ascend has only the first; vLLM prefers the second if it finds Triton
    }
    if job.rollout.eager:
        # Even in eager mode vLLM compiles parts of its sampler, which takes longer than a small job does.
        env["TORCH_COMPILE_DISABLE"] = "1"
    num_devices = len(compiled.layout.nodes_by_name[node].devices)
    arguments = {
        "worker_cls": f"{__name__}.worker.StandInWorker",
        "weight_transfer_config": {"backend": "shared_memory" if job.is_colocated else "gloo"},
        # A CPU device's memory is an even share of the host's.
        "gpu_memory_utilization": job.rollout.memory_fraction / num_devices,
        # The flag asks for an allocator that a CPU lacks. The worker sleeps without it.
        "enable_sleep_mode": False,
    }
    if job.rollout.devices_per_engine == 1:
        # Saves a process. Under its short name, "uni", vLLM would replace it in order to bind threads.
        arguments["distributed_executor_backend"] = "vllm.v1.executor.uniproc_executor.UniProcExecutor"
    return EngineLaunch(env, arguments)
