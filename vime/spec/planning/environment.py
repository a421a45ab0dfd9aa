"""The environment variables that vime sets for a job, each with its reason. The spec's `env` overrides them."""

import posixpath
import re
from typing import NamedTuple

from vime.spec.backends.engine_args import captures_graphs
from vime.spec.models import Job
from vime.spec.planning.layout import NodeLayout, PortLayout

# Where docker.sh mounts the generated folder.
CONTAINER_JOB_FOLDER = "/opt/vime-job"
TASK_QUEUE = "TASK_QUEUE_ENABLE"

SHELL_NAMES = re.compile(
    r"_|BASH(_\w+|OPTS|PID)?|COMP_\w+|IFS|E?UID|PPID|GROUPS|S?RANDOM|SECONDS|LINENO|SHELLOPTS|SHLVL|(OLD)?PWD"
    r"|PS[0-4]|OPT(ARG|ERR|IND)|EPOCH(REALTIME|SECONDS)|FUNC(NAME|NEST)|PIPESTATUS|DIRSTACK|HISTCMD|CDPATH"
    r"|GLOBIGNORE|EXECIGNORE|POSIXLY_CORRECT|TMOUT|job_dir|docker_args|flag"
)
NEVER_READ = {
    *("HYDRA_FULL_ERROR", "ATB_LLM_LCOC_ENABLE", "RAY_DISABLE_SIGINT_OVERRIDE", "SLIME_SCRIPT_TRAIN_BACKEND"),
    *("RAY_DEBUG_POST_MORTEM_DISABLED", "RAY_PORT", "RAY_DASHBOARD_PORT", "RAY_AGENT_PORT"),
}


class EnvVariable(NamedTuple):
    name: str
    value: str
    reason: str


def shared_variables(job: Job, ports: PortLayout) -> list[EnvVariable]:
    """The variables that are the same on every node."""
    variables = [
        EnvVariable("PYTHONUNBUFFERED", "1", "Logs arrive as they are written."),
        EnvVariable("HF_HUB_DISABLE_TELEMETRY", "1", "A job contacts only what its spec names."),
        EnvVariable("TRANSFORMERS_VERBOSITY", "error", "Every rank would repeat the same advice."),
    ]
    if job.hardware.is_ascend:
        variables += [
            EnvVariable("HCCL_HOST_SOCKET_PORT_RANGE", str(ports.hccl_host), "HCCL keeps to the job's ports."),
            EnvVariable("HCCL_NPU_SOCKET_PORT_RANGE", str(ports.hccl_npu), "Unset, groups on one device clash."),
            EnvVariable("HCCL_CONNECT_TIMEOUT", "1800", "Ranks finish loading a large model minutes apart."),
            _allocator(job),
            EnvVariable("VLLM_ASCEND_ENABLE_NZ", "0", "Weights in the NZ format cannot be updated."),
            EnvVariable("VLLM_USE_AOT_COMPILE", "0", "Off wherever weight updates are known to work."),
            EnvVariable("DISABLE_L2_CACHE", "1", "CANN's argument cache is off in those jobs too."),
            EnvVariable("CUDA_DEVICE_MAX_CONNECTIONS", "1", "Megatron asks for it on any hardware."),
        ]
    if job.is_bundled_on_ascend:
        variables.append(
            EnvVariable(TASK_QUEUE, "2", "A second thread prepares launches. An engine with graphs gets 1.")
        )
    if job.runtime == "upstream":
        variables.append(EnvVariable("VLLM_NO_USAGE_STATS", "1", "Nor does vLLM send a report."))
        if events := job.tracking.tensorboard:
            folder = events.path or posixpath.join(job.output, "tensorboard")
            variables.append(EnvVariable("TENSORBOARD_DIR", folder, "Where train.py's actors write their events."))
    return variables


def _allocator(job: Job) -> EnvVariable:
    name = "PYTORCH_NPU_ALLOC_CONF"
    if job.is_colocated or job.runtime == "upstream":
        return EnvVariable(name, "expandable_segments:False", "Sleep mode and IPC need it off.")
    return EnvVariable(name, "expandable_segments:True", "Batches of varying length would fragment memory.")


def engine_variables(job: Job) -> dict[str, str]:
    """The variables that differ for an Ascend engine. torch-npu cannot capture graphs with task queue 2."""
    return {TASK_QUEUE: "1"} if captures_graphs(job) and TASK_QUEUE not in job.env else {}


def ray_variables(job: Job) -> list[EnvVariable]:
    """The variables that Ray itself needs. launch.sh sets the node's address, interface and devices."""
    name = "RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES"
    return [EnvVariable(name, "1", "Ray leaves the list of devices alone.")] if job.hardware.is_ascend else []


def node_variables(job: Job, node: NodeLayout) -> list[EnvVariable]:
    """What launch.sh exports for a node's devices."""
    visible = EnvVariable("ASCEND_RT_VISIBLE_DEVICES", ",".join(map(str, node.devices)), "This node's devices.")
    return [visible, *ray_variables(job)] if job.hardware.is_ascend else []


def address_variables(job: Job) -> list[str]:
    """The names of the variables that hold the node's address."""
    names = ["VLLM_HOST_IP", *(["HCCL_IF_IP"] if job.hardware.is_ascend else [])]
    return [*names, "VIME_HOST_IP"] if job.runtime == "upstream" else names


def interface_variables(job: Job) -> dict[str, str]:
    """The variables that hold the node's interface, each with a prefix: without `=`, HCCL matches eth10 for eth1."""
    names = {"GLOO_SOCKET_IFNAME": "", "TP_SOCKET_IFNAME": ""}
    return names | ({"HCCL_SOCKET_IFNAME": "="} if job.hardware.is_ascend else {})


# Set by launch.sh, the supervisor or the runtime, from what they find on the node.
RUN_TIME_VARIABLES = (
    *("HOME", "VIME_USER_HOME", "VIME_NODE_ADDRESS", "VIME_NODE_INTERFACE", "VIME_HEAD_ADDRESS"),
    *("VIME_NODE", "VIME_NODE_DEVICES", "VIME_NUM_DEVICES", "VIME_GIVEN_DEVICES", "VIME_RAY_ROLE", "VIME_EXPORTS"),
    *("VIME_SCRATCH", "VIME_ENGINE_SECRET", "VIME_VLLM_DEVICE_MODULE", "VIME_VLLM_STORES"),
    *("VLLM_SERVER_DEV_MODE", "VLLM_API_KEY", "AUTOSCALER_METRIC_PORT", "DASHBOARD_METRIC_PORT"),
    *("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "RAY_TMPDIR", "RAY_USAGE_STATS_ENABLED"),
)

# Inherited values that would send Ray or torch somewhere else.
CLEARED_VARIABLES = ("RAY_ADDRESS", "RAY_REDIS_ADDRESS", "MASTER_ADDR", "MASTER_PORT")
