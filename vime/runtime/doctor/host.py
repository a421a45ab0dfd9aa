"""Checks the host's inherited variables, memory, and the output's disk."""

import contextlib
import os
import re
import shutil
from pathlib import Path

from vime.runtime.doctor.base import Problems, Site, error, warning
from vime.runtime.doctor.model import real_shape
from vime.runtime.output.paths import Output
from vime.runtime.system.results import checkpoints_by_step
from vime.spec.models.defaults import with_values
from vime.spec.models.hardware import GIB
from vime.spec.planning import memory
from vime.spec.planning.environment import shared_variables
from vime.spec.planning.memory import gib, less_host_memory
from vime.spec.planning.memory.trainer import count_trained
from vime.spec.rules import RULES, passes

MEMORY_INFO = Path("/proc/meminfo")
MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
SHARED_MEMORY = Path("/dev/shm")
MIN_SHARED_MEMORY = GIB

# Usually left over from debugging: the values that slow a job, and why.
_SLOW_SETTINGS = {
    "ASCEND_LAUNCH_BLOCKING": (("1",), "makes the host wait for every operator"),
    "ASCEND_GLOBAL_LOG_LEVEL": (("0", "1"), "makes CANN log every operator"),
    "PYTORCH_NO_NPU_MEMORY_CACHING": (("1",), "sends every allocation to the driver"),
}


def check_variables(site: Site) -> Problems:
    """Checks the inherited variables. Lint has checked the spec's `env`, and launch.sh overwrites vime's own."""
    job = site.job
    replaced = {*job.env, *(variable.name for variable in shared_variables(job, site.compiled.layout.ports))}
    inherited = {name: value for name, value in os.environ.items() if value and name not in replaced}
    with_inherited = job.model_copy(update={"env": job.env | inherited})
    for problem in (*RULES["variable-value"].check(with_inherited), *RULES["ascend-setting"].check(with_inherited)):
        if (name := problem.keys[0].removeprefix("env.")) in inherited:
            report = error if problem.severity == "error" else warning
            cause = problem.message if problem.message.startswith(name) else f"{name} is wrong here: {problem.message}"
            yield report(f"the inherited {cause}", "unset it")
    for name, (values, harm) in _SLOW_SETTINGS.items() if job.hardware.is_ascend else ():
        if inherited.get(name) in values:
            yield warning(f"the inherited {name}={inherited[name]} {harm}", "unset it, or put it under env")
    plugins = job.env.get("VLLM_PLUGINS", os.environ.get("VLLM_PLUGINS"))
    if job.rollout.backend == "vllm" and plugins is not None and "vime" not in plugins.split(","):
        fix = "remove it from env" if "VLLM_PLUGINS" in job.env else "unset it"
        yield error(f"VLLM_PLUGINS={plugins} keeps vLLM from loading vime's plugin", fix)
    for name in job.secrets:
        if not os.environ.get(name):
            yield error(f"the spec's secrets name {name}, which is not set", "export it in this shell")


def check_memory(site: Site) -> Problems:
    job, shape = site.job, real_shape(site)
    if shape and site.training_devices and passes(with_values(job, {"model.architecture": shape}), "trainer"):
        needed, available = memory.host(job, shape), _available_memory()
        if needed.total > available:
            yield warning(
                f"the job needs about {gib(needed.total)} of host memory ({needed}), and {gib(available)} is free",
                f"free some, or {less_host_memory(job, shape, available)}",
            )
    if not site.is_outside_container and (free := shutil.disk_usage(SHARED_MEMORY).free) < MIN_SHARED_MEMORY:
        yield warning(
            f"{SHARED_MEMORY} has {free >> 20} MiB free, and Ray and the engines pass their data through it",
            "raise container.shm_size" if job.container else "clear or enlarge it",
        )


def _available_memory() -> int:
    sizes = [int(kib) << 10 for kib in re.findall(r"MemAvailable: +(\d+)", MEMORY_INFO.read_text())]
    for path in MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no limit is written as "max"
            sizes.append(int(path.read_text()))
    return min(sizes)


def check_output(site: Site) -> Problems:
    """Checks that the output is writable and has room. The supervisor checks that all nodes share it."""
    output = Output.of(site.job)
    existing = next(path for path in (output.root, *output.root.parents) if os.path.lexists(path))
    if not os.path.isdir(existing):
        yield error(f"the output {output.root} cannot be made: {existing} is no folder", "check output_root")
    elif not os.access(existing, os.W_OK | os.X_OK):
        yield error(f"this user cannot write to {existing}", "change its permissions, or output_root")
    elif site.is_head:
        yield from _check_disk(site, output, existing)


def _check_disk(site: Site, output: Output, existing: Path) -> Problems:
    job, shape, disk = site.job, real_shape(site), shutil.disk_usage(existing)
    if not (job.trains and shape and disk.total):  # some network file systems give no size
        return
    num_parameters = memory.count_parameters(shape).total
    model = num_parameters * (2 if job.model.dtype == "bfloat16" else 4)
    checkpoint = memory.checkpoint_bytes(job, count_trained(job, shape)) if job.checkpoint else 0
    num_more = 0
    if job.checkpoint:
        num_saved = len(checkpoints_by_step(output.root))
        num_saves = -(-job.train.steps // job.checkpoint.every) if job.train.steps else None
        # An old checkpoint goes only when the new one is whole.
        num_kept = job.checkpoint.keep + 1 + bool(job.checkpoint.best) if isinstance(job.checkpoint.keep, int) else None
        num_more = max(min(filter(None, (num_saves, num_kept)), default=1) - num_saved, 1)
    if (needed := model + num_more * checkpoint) > disk.free:
        # With `keep: 1` there are still two, while the new one is written.
        can_keep_fewer = num_more > 2 and model + 2 * checkpoint <= disk.free
        yield (error if max(model, checkpoint) > disk.free else warning)(
            f"{existing} has {gib(disk.free)} free, and the job will write {gib(needed)} "
            f"({num_more} x {gib(checkpoint)} of checkpoints, and the model)",
            f"free some space, {'lower checkpoint.keep, ' * can_keep_fewer}or change output_root",
        )
