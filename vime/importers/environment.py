"""Imports `cluster`, `env`, `secrets` and `python_path` from a script's devices and exported variables."""

import ipaddress
import json
import re
from functools import cache
from importlib.resources import files
from typing import Any

from vime.importers.draft import Draft
from vime.importers.launch import TrainingCommand, flag_value, is_credential_name
from vime.importers.options import derived, dropped, find_case, typed, unsupported
from vime.importers.shell.values import NAME
from vime.spec.credentials import suspicion_of
from vime.spec.loading.placeholders import CREDENTIAL, placeholder
from vime.spec.loading.tree import Bare
from vime.spec.models.hardware import HARDWARE
from vime.spec.planning.environment import CLEARED_VARIABLES, NEVER_READ, RUN_TIME_VARIABLES, SHELL_NAMES

VISIBLE_DEVICES = ("ASCEND_RT_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_MAX_LISTED_NODES = 256

_CASES = [
    derived("from cluster", " ".join(VISIBLE_DEVICES) + " RAY_EXPERIMENTAL_NOSET_* HCCL_IF_* *_SOCKET_IFNAME"),
    derived("from cluster", "HCCL_*_SOCKET_PORT_RANGE *_HOST_IP no_proxy NO_PROXY"),
    derived("as the job starts", " ".join([*CLEARED_VARIABLES, *RUN_TIME_VARIABLES])),
    derived(
        "vime sets its own value, which `env` can replace",
        "PYTHONUNBUFFERED HF_HUB_DISABLE_TELEMETRY TRANSFORMERS_VERBOSITY HCCL_CONNECT_TIMEOUT DISABLE_L2_CACHE "
        "PYTORCH_NPU_ALLOC_CONF VLLM_ASCEND_ENABLE_NZ VLLM_USE_AOT_COMPILE CUDA_DEVICE_MAX_CONNECTIONS "
        "VLLM_NO_USAGE_STATS",
    ),
    derived(
        "the image and CANN's scripts set the search paths",
        "PATH PYTHONPATH LD_LIBRARY_PATH ASCEND_*_PATH ASCEND_TOOLKIT_HOME",
    ),
    dropped("it names an older stack, and the image has its own vLLM", "VLLM_VERSION VLLM_USE_V1 USE_OPTIMIZED_MODEL"),
    unsupported("vime trains and generates in bfloat16", "OPEN_TRAINING_INT4_FAKE_QAT_FLAG", unless="0"),
    dropped("nothing reads it", " ".join([*sorted(NEVER_READ), "PYTHONBUFFERED"])),
    dropped(
        "it is for other hardware, or another engine or framework",
        "NCCL_* TORCH_NCCL_* CUDA_* CUBLAS_* NVTE_* NVSHMEM_* PYTORCH_CUDA_* HIP_* ROCR_* SGLANG_* SGL_* "
        "SLIME_* VERL_* VLLM_ATTENTION_BACKEND VLLM_ALLREDUCE_USE_SYMM_MEM VLLM_USE_DEEP_GEMM TLLM_* UCX_* TQ_* "
        "TRANSFER_QUEUE_* OPEN_TRAINING_INT4_*",
    ),
    dropped(
        "it only changes logging",
        "RAY_DEDUP_LOGS RAY_LOGGING_LEVEL RAY_DEBUG TRANSFORMERS_NO_ADVISORY_WARNINGS ASCEND_COREDUMP_SIGNAL",
    ),
    dropped("a proxy belongs to the launching shell", "[hH][tT][tT][pP]*_[pP][rR][oO][xX][yY] all_proxy ALL_PROXY"),
]
_FRAMEWORK_FOLDERS = re.compile(r"megatron|mindspeed|mbridge|sglang|vllm|/ascend|site-packages", re.IGNORECASE)


def visible_devices(launch: TrainingCommand) -> list[int]:
    text = next((launch.env[name] for name in VISIBLE_DEVICES if name in launch.env), "")
    return sorted({int(id) for id in text.split(",")}) if re.fullmatch(r"[0-9]{1,2}(,[0-9]{1,2})*", text) else []


def devices_on_a_node(launch: TrainingCommand) -> int | None:
    """The number of devices on a node, from `ray start` or else from the visible devices."""
    try:
        count = json.loads(flag_value(launch.ray_start, "--resources") or "{}")["NPU"]
    except (ValueError, KeyError, TypeError, RecursionError):
        count = len(visible_devices(launch)) or typed(flag_value(launch.ray_start, "--num-gpus") or "0")
    return count if type(count) is int and count > 0 else None


def describe_cluster(draft: Draft, launch: TrainingCommand, total: Any, per_node: Any, hardware: str | None) -> None:
    """Sets `cluster`. `total` and `per_node` count devices, and either may be a placeholder."""
    visible = visible_devices(launch)
    if hardware is None:
        seen = max(per_node if type(per_node) is int else 0, *(id + 1 for id in visible), 0)
        hardware = "a3" if seen > HARDWARE["a2"].devices_per_node else "a2"
        draft.set("cluster.hardware", hardware, "assumed from the devices on a node; --hardware names it")
    else:
        draft.set("cluster.hardware", hardware)
    if type(total) is not int or type(per_node) is not int or min(total, per_node) < 1:
        draft.set("cluster.devices_per_node", per_node if per_node != HARDWARE[hardware].devices_per_node else None)
        draft.set("cluster.nodes", placeholder("a name and an address for each node, or no key for one node"))
        return
    used, num_nodes = min(total, per_node), -(-total // per_node)
    if len(visible) >= used and visible[:used] != list(range(used)):
        draft.set("cluster.devices", visible[:used])
    elif used != HARDWARE[hardware].devices_per_node:
        draft.set("cluster.devices_per_node", used)
    if num_nodes > _MAX_LISTED_NODES:
        draft.set("cluster.nodes", placeholder(f"{num_nodes} names and addresses"))
    elif num_nodes > 1:
        addresses = [_head_address(launch), *[placeholder("its address")] * (num_nodes - 1)]
        nodes = [{"name": f"node-{at}", "address": address} for at, address in enumerate(addresses, 1)]
        draft.set("cluster.nodes", nodes)


def _head_address(launch: TrainingCommand) -> str:
    try:
        address = ipaddress.IPv4Address(flag_value(launch.ray_start, "--node-ip-address") or "")
        if not address.is_loopback and not address.is_unspecified:
            return str(address)
    except ValueError:
        pass
    return placeholder("the head's address")


def import_variables(draft: Draft, env: dict[str, str]) -> None:
    is_bundled = draft.settings.get("runtime") != "upstream"
    for name, value in env.items():
        if name in draft.entries:
            continue
        if case := find_case(name, _CASES):
            draft.account(name, "dropped" if case.allows(value) else case.fate, case.reason)
        elif name.startswith("VLLM_ASCEND_") and is_bundled and name not in _ascend_settings():
            draft.account(name, "dropped", "the image's vLLM-Ascend does not read it")
        elif not NAME.fullmatch(name) or SHELL_NAMES.fullmatch(name):
            draft.account(name, "dropped", "it is the shell's own")
        elif _is_secret(name, value):
            add_secret(draft, name)
            draft.account(name, "mapped", "secrets")
        else:
            draft.set(f"env.{name}", value)
            draft.account(name, "mapped", "env")
    if "env.LD_PRELOAD" in draft.settings:
        draft.comments["env.LD_PRELOAD"] = "remove it unless the job's image has these libraries too"
    if any(key.endswith(".function") for key in draft.settings) or "." in draft.settings.get("rollout.generate", ""):
        _import_python_path(draft, env.get("PYTHONPATH", ""))


@cache
def _ascend_settings() -> list[str]:
    return files("vime.spec.backends").joinpath("vllm_ascend_settings.txt").read_text(encoding="utf-8").split()


def _is_secret(name: str, value: str) -> bool:
    """Whether a variable belongs in `secrets`. A dummy value counts too: shared scripts have their keys blanked."""
    is_switch = isinstance(Bare(value).guess(), bool) or value in ("0", "1")
    # A short key is more likely a column, as in PROMPT_KEY=question.
    is_long_key = suspicion_of(name) == "possible" and name.endswith("_KEY") and len(value) >= 16
    return (is_credential_name(name) and not is_switch) or is_long_key or placeholder(CREDENTIAL) in value


def add_secret(draft: Draft, name: str) -> None:
    draft.set("secrets", list(dict.fromkeys([*draft.settings.get("secrets", []), name])))


def _import_python_path(draft: Draft, search_path: str) -> None:
    inherited = search_path.replace(placeholder("$PYTHONPATH"), "")
    entries = re.findall(r"(?:<FILL IN: |[^:])+", inherited)
    known = draft.settings.get("python_path", [])
    if folders := [folder for folder in entries if not _FRAMEWORK_FOLDERS.search(folder)]:
        draft.set("python_path", list(dict.fromkeys([*known, *folders])))
        draft.account("PYTHONPATH", "mapped", "python_path")
    elif not known and draft.settings.get("runtime") != "upstream":
        draft.set("python_path", [placeholder("the folder that holds the functions' modules")])
    if draft.settings.get("runtime") != "upstream":
        draft.notes.append("Functions keep their signatures, but their imports may need porting: see docs/hooks.md.")
