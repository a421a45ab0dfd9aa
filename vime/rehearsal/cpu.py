"""Adapts a job to this machine's CPU. FSDP and transformers replace a Megatron or vLLM that cannot run here."""

import os
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from vime.rehearsal.miniature import Miniature
from vime.runtime.devices.ascend.versions import package_problem
from vime.spec.backends.engine_args import argument_name
from vime.spec.models.defaults import with_values
from vime.spec.models.rollout import VLLM_ONLY_KEYS, Rollout
from vime.spec.models.training import Parallel
from vime.spec.planning.layout import Layout

MAX_SEQUENCES = 8  # an engine's cache is sized for this many full contexts

# vLLM's arguments and Megatron's settings that choose a device's kernels, or size its memory.
_DEVICE_ENGINE_ARGS = {
    *("additional_config", "compilation_config", "speculative_config", "attention_backend", "block_size"),
    *("quantization", "kv_cache_dtype", "kv_cache_memory_bytes", "num_gpu_blocks_override", "cpu_offload_gb"),
    *("distributed_executor_backend", "max_num_seqs"),
}
_DEVICE_BACKEND_ARGS = re.compile("fusion|fused|flash|attention_backend")
_DEVICE_VARIABLES = re.compile("(ASCEND|ATB|HCCL|PYTORCH_NPU|VLLM_ASCEND|OMP|LD|RAY|GLOO)_")

_TORCH_NPU = "torch-npu"


def move_to_cpu(mini: Miniature) -> None:
    job = mini.job
    mini.changes |= {"cluster.hardware": "cpu", "container": False, "rollout.eager": True}
    _choose_precision(mini)
    _leave_out_device_settings(mini)
    if job.hardware.is_ascend:
        sync = "shared memory for NPU IPC" if job.is_colocated else "gloo for HCCL"
        mini.table.replaced["devices"] = f"CPU processes for NPUs, and {sync}"
        mini.table.unknown |= {
            "NPUs": "the driver, CANN, HCCL, and every kernel of the Ascend libraries",
            "memory": "whether the real model fits (`vime plan` estimates it), and how fast a step is",
        }
    if job.container:
        mini.table.unknown["container"] = f"the image {job.container.image}, and its mounts"
    if not job.rollout.eager:
        mini.table.replaced["graphs"] = "eager mode, since compiling takes a CPU minutes"


def _choose_precision(mini: Miniature) -> None:
    """Chooses float32, which reveals the smallest weight sync fault, unless Megatron offloads its optimizer."""
    job = mini.job
    needs_bfloat16 = job.trains and job.train.backend == "megatron" and job.train.offload.optimizer
    mini.changes["model.dtype"] = dtype = "bfloat16" if needs_bfloat16 else "float32"
    if needs_bfloat16:
        mini.table.exercised["precision"] = (
            "bfloat16, which Megatron's optimizer offload needs on a CPU; the gaps are larger than in float32"
        )
    elif dtype != job.model.dtype:
        mini.table.replaced["precision"] = f"float32 for {job.model.dtype}, which makes the checks more sensitive"


def _leave_out_device_settings(mini: Miniature) -> None:
    job, env = mini.job, mini.changes["env"]
    kept: dict[str, dict[str, Any]] = {
        "rollout.engine_args": {
            name: value
            for name, value in job.rollout.engine_args.items()
            if argument_name(name) not in _DEVICE_ENGINE_ARGS
        },
        "train.backend_args": {
            name: value for name, value in job.train.backend_args.items() if not _DEVICE_BACKEND_ARGS.search(name)
        },
        "env": {name: value for name, value in env.items() if not _DEVICE_VARIABLES.match(name)},
    }
    written = [job.rollout.engine_args, job.train.backend_args, env]
    left_out = [
        f"{key}.{name}" for key, names in zip(kept, written, strict=True) for name in names if name not in kept[key]
    ]
    if left_out:
        mini.table.unknown["device settings"] = f"{', '.join(left_out)}, which were left out"
    kept["rollout.engine_args"]["max_num_seqs"] = MAX_SEQUENCES
    mini.changes |= kept


def hide_torch_npu(folder: Path) -> None:
    """Keeps this process and its children off the NPUs. Call it before torch is imported.

    torch and transformers both import torch-npu wherever it is installed, which fails without the driver.
    """
    if not installed_version(_TORCH_NPU):
        return
    sys.modules["torch_npu"] = None  # type: ignore[assignment]
    (site := folder / "site").mkdir()
    (site / "sitecustomize.py").write_text('import sys\n\nsys.modules["torch_npu"] = None\n')
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"


def replace_missing_backends(mini: Miniature) -> None:
    """Replaces unusable backends, and keeps the number of replicas and engines. Call it before shrinking."""
    if mini.job.trains and mini.job.train.backend == "megatron" and (why := _why_no_megatron()):
        _use_fsdp(mini, why)
    if mini.job.rollout.backend == "vllm" and (why := _why_no_vllm()):
        _use_transformers(mini, why)


def installed_version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _why_no_megatron() -> str | None:
    why = package_problem("megatron", "megatron-core") or package_problem("megatron", "megatron-bridge")
    return why or ("the Megatron here is set up for NPUs" if installed_version(_TORCH_NPU) else None)


def _why_no_vllm() -> str | None:
    """Returns why vLLM cannot run here. Like vLLM itself, it recognises a CPU build by its version."""
    found = installed_version("vllm")
    return f"vllm {found} is not a CPU build" if found and "cpu" not in found else package_problem("vllm", "vllm")


def _use_fsdp(mini: Miniature, why: str) -> None:
    job, train = mini.job, mini.job.train
    parallel = Parallel(context=train.parallel.context, sequence=False)
    changes: dict[str, Any] = {
        "train.backend": "fsdp",
        "train.devices": parallel.context * Layout.of(job).data_parallel,
        "train.parallel": parallel,
        "train.recompute": "full" if train.recompute == "selective" else train.recompute,
        "train.backend_args": {"attention_dropout": 0.0},  # as Megatron trains
    }
    mini.job = with_values(job, changes)
    lost = [f"train.parallel.{name}" for name, value in train.parallel if value != getattr(parallel, name)]
    lost += ["train.recompute"] * (train.recompute == "selective")
    lost += [f"train.backend_args.{name}" for name in train.backend_args]
    mini.table.replaced["trainer"] = f"fsdp for megatron, since {why}"
    mini.table.unknown["megatron"] = _listing("its update, its checkpoints and its export of the weights", lost)


def _use_transformers(mini: Miniature, why: str) -> None:
    job, rollout = mini.job, mini.job.rollout
    defaults = {name: Rollout.model_fields[name].default for name in VLLM_ONLY_KEYS}
    changes = defaults | {"backend": "transformers", "devices": len(Layout.of(mini.real).engines), "engine_args": {}}
    mini.job = with_values(job, {f"rollout.{name}": value for name, value in changes.items()})
    lost = [f"rollout.{name}" for name, default in defaults.items() if getattr(rollout, name) != default]
    lost += [f"rollout.engine_args.{name}" for name in rollout.engine_args]
    mini.table.replaced["engine"] = f"transformers for vllm, since {why}"
    mini.table.unknown["vllm"] = _listing("its sampling, and how it takes new weights", lost)


def _listing(untried: str, keys: list[str]) -> str:
    return f"{untried}; also {', '.join(keys)}, which only it takes" if keys else untried
