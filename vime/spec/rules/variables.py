"""Rules on `env` and `secrets`."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from vime.spec.backends.engine_args import ascend_variables, captures_graphs, runs_pinned_vllm
from vime.spec.findings import nearest
from vime.spec.models import Job
from vime.spec.planning.environment import (
    CLEARED_VARIABLES,
    NEVER_READ,
    RUN_TIME_VARIABLES,
    SHELL_NAMES,
    address_variables,
    interface_variables,
)
from vime.spec.rules.ascend import ascend_problems, whole_number
from vime.spec.rules.base import Problems, error, rule, warning

_FROM_THE_SPEC = {
    "ASCEND_RT_VISIBLE_DEVICES": "cluster.devices",
    "RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "cluster.devices",
    "HCCL_HOST_SOCKET_PORT_RANGE": "cluster.ports.hccl_host",
    "HCCL_NPU_SOCKET_PORT_RANGE": "cluster.ports.hccl_npu",
    "HCCL_IF_BASE_PORT": "cluster.ports.hccl_host",
}
# What a script assigns before it hands the launching shell's variables on. `env` is exported later, by launch.sh.
_DOCKER_SCRIPT_NAMES = {"container", "image", "problems", "mounts", "device", "npu_smi", "name", "running", "hub"}
_SLURM_SCRIPT_NAMES = {"submitted", "flags", "second_node", "second_host", "task"}
_KNOWN = {
    *_FROM_THE_SPEC,
    *("PYTHONUNBUFFERED", "PYTHONPATH", "PYTHONHASHSEED", "LD_LIBRARY_PATH", "OMP_NUM_THREADS"),
    *("HCCL_CONNECT_TIMEOUT", "HCCL_EXEC_TIMEOUT", "HCCL_DETERMINISTIC", "HCCL_BUFFSIZE", "HCCL_SOCKET_IFNAME"),
    *("HCCL_OP_EXPANSION_MODE", "GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME", "TASK_QUEUE_ENABLE"),
    *("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "ASCEND_LAUNCH_BLOCKING", "ASCEND_GLOBAL_LOG_LEVEL"),
    *("ASCEND_COREDUMP_SIGNAL", "ASCEND_VISIBLE_DEVICES", "ATB_MATMUL_SHUFFLE_K_ENABLE", "DISABLE_L2_CACHE"),
    *("CUDA_DEVICE_MAX_CONNECTIONS", "VLLM_ASCEND_ENABLE_NZ", "VLLM_USE_AOT_COMPILE", "VLLM_LOGGING_LEVEL"),
    *("RAY_DEDUP_LOGS", "TRANSFORMERS_VERBOSITY", "TRANSFORMERS_NO_ADVISORY_WARNINGS", "TOKENIZERS_PARALLELISM"),
    *("HF_HUB_OFFLINE", "HF_ENDPOINT", "WANDB_API_KEY", "SWANLAB_API_KEY", "VLLM_LOGGING_COLOR"),
}


def _named(job: Job) -> list[tuple[str, str]]:
    """Every variable's key and name."""
    secrets = [(f"secrets.{index}", name) for index, name in enumerate(job.secrets)]
    return [(f"env.{name}", name) for name in job.env] + secrets


def _sources(job: Job) -> dict[str, str]:
    """Maps each variable that vime derives to its spec key."""
    nodes = f"cluster.{job.cluster.scheduler or 'nodes'}"
    return _FROM_THE_SPEC | dict.fromkeys([*address_variables(job), *interface_variables(job)], nodes)


def _instead_of_derived(job: Job, name: str) -> str:
    source = _sources(job)[name]
    return (
        "remove it"
        if source == f"cluster.{job.cluster.scheduler}" or "NOSET" in name
        else f"remove it, and set {source}"
    )


def _script_that_overwrites(job: Job, key: str, name: str) -> str | None:
    is_secret = key.startswith("secrets")
    if is_secret and job.container and not job.cluster.kubernetes and name in _DOCKER_SCRIPT_NAMES:
        return "docker.sh"
    if is_secret and job.cluster.slurm and name in _SLURM_SCRIPT_NAMES:
        return "job.sbatch"
    return "train.sh" if job.runtime == "upstream" and name == "flags" else None


@rule("error")
def reserved_variable(job: Job) -> Problems:
    """A variable is one that vime derives, that controls bash, or that the job's scripts use themselves.

    Devices, ports, addresses and interfaces differ from node to node and follow from `cluster`, while
    `env` is the same everywhere. vime's other variables, such as HCCL_CONNECT_TIMEOUT, may be replaced.

    Fails: env.ASCEND_RT_VISIBLE_DEVICES="0,1"
    Passes: env.HCCL_CONNECT_TIMEOUT=3600
    """
    sources = _sources(job)
    for key, name in _named(job):
        if name == "RAY_AUTH_TOKEN":
            if key.startswith("env"):
                yield error(key, "Ray's token does not belong in a spec", "export it in the launching shell")
        elif name in sources:
            yield error(key, f"vime derives {name} from {sources[name]}", _instead_of_derived(job, name))
        elif name in CLEARED_VARIABLES or name in RUN_TIME_VARIABLES:
            yield error(key, f"vime decides {name} as the job starts", "remove it")
        elif SHELL_NAMES.fullmatch(name):
            yield error(key, f"{name} would change how the launch scripts run", "choose another name")
        elif script := _script_that_overwrites(job, key, name):
            yield error(
                key, f"{script} has a variable {name} of its own, and would overwrite it", "choose another name"
            )


@rule("error")
def variable_value(job: Job) -> Problems:
    """A variable has a value that this job cannot run with.

    Sleep mode needs expandable segments off. Weights in the NZ format cannot be updated. Graphs do not work with
    ASCEND_LAUNCH_BLOCKING=1 or TASK_QUEUE_ENABLE=2. Megatron needs CUDA_DEVICE_MAX_CONNECTIONS=1 with tensor or
    context parallelism. HCCL takes a connect timeout from 120 to 7200 seconds.

    Fails: placement=colocated; env.PYTORCH_NPU_ALLOC_CONF=expandable_segments:True
    Passes: placement=decoupled; env.PYTORCH_NPU_ALLOC_CONF=expandable_segments:True
    """
    for name, cause in _wrong_values(job) if job.hardware.is_ascend and job.env else ():
        yield error(f"env.{name}", f"{name} is {job.env[name][:60]!r}: {cause}", "remove it; the default works")


def _wrong_values(job: Job) -> Iterator[tuple[str, str]]:
    env, parallel = job.env, job.train.parallel
    allocator = env.get("PYTORCH_NPU_ALLOC_CONF", "").replace(" ", "")
    if "expandable_segments:True" in allocator and job.is_colocated:
        yield "PYTORCH_NPU_ALLOC_CONF", "a colocated engine cannot sleep with expandable segments on"
    elif "expandable_segments:True" in allocator and re.search("max_split_size_mb|garbage_collection_", allocator):
        yield "PYTORCH_NPU_ALLOC_CONF", "torch-npu takes no split size or collection threshold with expandable segments"
    if whole_number(env.get("VLLM_ASCEND_ENABLE_NZ", "0")) != 0:
        yield "VLLM_ASCEND_ENABLE_NZ", "it must be 0, since weights in the NZ format cannot be updated"
    is_blocking, queue = env.get("ASCEND_LAUNCH_BLOCKING") == "1", whole_number(env.get("TASK_QUEUE_ENABLE", ""))
    if is_blocking and captures_graphs(job):
        yield "ASCEND_LAUNCH_BLOCKING", "vLLM refuses blocking launches unless rollout.eager is true"
    if queue == 2 and captures_graphs(job):
        yield "TASK_QUEUE_ENABLE", "torch-npu captures no graph with it, so it needs rollout.eager: true"
    elif queue not in (None, 0, 1, 2) and not is_blocking:
        yield "TASK_QUEUE_ENABLE", "torch-npu takes 0, 1 or 2"
    is_split = job.train.backend == "megatron" and parallel.tensor * parallel.context > 1
    if env.get("CUDA_DEVICE_MAX_CONNECTIONS", "1") != "1" and is_split:
        yield "CUDA_DEVICE_MAX_CONNECTIONS", "Megatron needs 1 with tensor or context parallelism"
    timeout = env.get("HCCL_CONNECT_TIMEOUT", "120")
    if not (re.fullmatch(r"[0-9]{1,9}", timeout) and 120 <= int(timeout) <= 7200):
        yield "HCCL_CONNECT_TIMEOUT", "HCCL takes whole seconds from 120 to 7200"
    if env.get("HCCL_DETERMINISTIC", "false").lower() not in ("true", "false", "strict"):
        yield "HCCL_DETERMINISTIC", "HCCL takes true, false or strict"


@rule("error", "warning")
def ascend_setting(job: Job) -> Problems:
    """vLLM-Ascend refuses a setting, or cannot be trained with it.

    Many of its switches have two spellings: a variable in `env`, and a key in the engine argument
    `additional_config`, which wins. Weights in the NZ format cannot be updated. FlashComm
    needs an engine of several devices. A2 and A3 have no FP8 cache. An unknown key would be ignored. With an
    upstream image other than the published ones, the version is not known, so these are only warnings.

    Fails: rollout.devices_per_engine=1; env.VLLM_ASCEND_ENABLE_FLASHCOMM1=1
    Passes: rollout.devices_per_engine=2; rollout.engine_args.additional_config={enable_flashcomm1: true}
    """
    for problem in ascend_problems(job) if job.hardware.is_ascend else ():
        yield problem if runs_pinned_vllm(job) else replace(problem, severity="warning")


@rule("warning")
def unread_variable(job: Job) -> Problems:
    """A variable looks misspelt, or nothing reads it.

    Programs silently ignore variables that they do not know.

    Fails: env.PYTHONBUFFERED=16
    Passes: env.PYTHONUNBUFFERED=1
    """
    for key, name in islice(_named(job), 500):
        if name in NEVER_READ:
            yield warning(key, f"nothing in this job reads {name}", "remove it")
        elif name in _KNOWN or name in ascend_variables(job):
            continue
        elif close := nearest(name.upper(), _KNOWN | ascend_variables(job), 0.9):
            hint = _instead_of_derived(job, close) if close in _sources(job) else f"did you mean {close}?"
            yield warning(key, f"{name} is not a known variable", hint)
        elif name.startswith("VLLM_ASCEND_") and runs_pinned_vllm(job):
            yield warning(key, f"the pinned vLLM-Ascend does not read {name}", "remove it")


@rule("warning")
def replaced_search_path(job: Job) -> Problems:
    """`env` replaces a search path.

    Variables in a value are not expanded, so `$PATH` stays literal text. The folders that the image and CANN had
    added are lost.

    Fails: env.PYTHONPATH=/ops/hooks
    Passes: python_path=[/ops/hooks]
    """
    for name in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH"):
        if name in job.env:
            where = "the image" if job.container else "the launching shell"
            hint = "list the folders under python_path" if name == "PYTHONPATH" else f"remove it, and set it in {where}"
            yield warning(f"env.{name}", f"this replaces the whole of {name}, and `$` is not expanded", hint)


@rule("warning")
def proxied_nodes(job: Job) -> Problems:
    """`env` sets a proxy, and a `no_proxy` that leaves out a node.

    Requests between nodes would go to the proxy, which answers 503. Python ignores ranges such as
    10.0.0.0/8 there, so each address must be listed.

    Fails: env={http_proxy: "http://192.0.2.9:3128", no_proxy: localhost}
    Passes: env={http_proxy: "http://192.0.2.9:3128", no_proxy: "localhost,127.0.0.1"}
    """
    if not any(value for name, value in job.env.items() if name.lower() in ("http_proxy", "all_proxy")):
        return
    for name in ("no_proxy", "NO_PROXY"):
        listed = set(job.env.get(name, "*").replace(" ", "").split(","))
        missing = [node.address for node in job.cluster.nodes or () if node.address not in listed]
        if missing and "*" not in listed:
            yield warning(f"env.{name}", f"{name} leaves out the node at {missing[0]}", "list every node's address")
