"""Imports `env`, `secrets` and `python_path` from a script's exported variables."""

import re
from functools import cache
from importlib.resources import files

from vime.importers.cluster import VISIBLE_DEVICES
from vime.importers.draft import Draft
from vime.importers.masking import is_credential_name
from vime.importers.options import derived, dropped, find_case, unsupported
from vime.importers.shell.values import NAME
from vime.spec.credentials import suspicion_of
from vime.spec.loading.placeholders import CREDENTIAL, placeholder
from vime.spec.loading.tree import Bare
from vime.spec.planning.environment import CLEARED_VARIABLES, NEVER_READ, RUN_TIME_VARIABLES, SHELL_NAMES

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


def import_variables(draft: Draft, env: dict[str, str]) -> None:
    """Imports the exported variables that no other part has read. The functions must be in the draft already."""
    for name, value in env.items():
        if name in draft.entries:
            continue
        if case := find_case(name, _CASES):
            draft.account(name, "dropped" if case.allows(value) else case.fate, case.reason)
        elif name.startswith("VLLM_ASCEND_") and not draft.is_upstream and name not in _ascend_settings():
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
    elif not known and not draft.is_upstream:
        draft.set("python_path", [placeholder("the folder that holds the functions' modules")])
    if not draft.is_upstream:
        draft.notes.append("Functions keep their signatures, but their imports may need porting: see docs/hooks.md.")
