"""Checks CANN, the Python packages, and the version of vime."""

import re
from importlib.util import find_spec
from pathlib import Path

from vime import __version__
from vime.runtime import RUNTIME_MODULES
from vime.runtime.devices.ascend import versions
from vime.runtime.doctor.base import Problems, Site, error, warning

IMAGE_CANN = "9.1"
FIRST_CANN_WITH_IPC = (8, 3)

_BACKEND_MODULES = {"megatron": ("megatron.core", "megatron.bridge"), "vllm": ("vllm",)}


def release(version: str) -> tuple[int, ...]:
    """The numbers that a version begins with. Ascend's continue with RC1, T6 and the like, which have no order."""
    return tuple(map(int, re.findall(r"\d+", re.split(r"[^\d.]", version)[0])))


def cann_version(root: Path) -> str | None:
    files = root.glob("ascend-toolkit/latest/*-linux/ascend_toolkit_install.info")
    found = re.search(r"^version=(\d+\.\d+\S*)", "".join(map(Path.read_text, files)), re.MULTILINE)
    return found[1] if found else None


def check_cann(site: Site) -> Problems:
    if not site.job.hardware.is_ascend or site.is_outside_container:
        return
    root = Path(site.job.cluster.cann_path)
    for script in (root / "ascend-toolkit/set_env.sh", root / "nnal/atb/set_env.sh"):
        if not script.is_file():
            yield error(f"{script} is missing", "install CANN with NNAL, or set cluster.cann_path")
            return
    if not (version := cann_version(root)):
        yield warning(f"CANN's version is not to be found under {root}", f"make sure that it is {IMAGE_CANN}")
    elif site.job.is_colocated and release(version) < FIRST_CANN_WITH_IPC:
        yield error(f"CANN is {version}, and a colocated job needs 8.3.RC1", f"install CANN {IMAGE_CANN}")
    elif release(version)[:2] != release(IMAGE_CANN):
        yield warning(f"CANN is {version}, and vLLM-Ascend is built for {IMAGE_CANN}", f"install CANN {IMAGE_CANN}")


def missing_runtime() -> list[str]:
    return [name for name in RUNTIME_MODULES if not _is_installed(name)]


def check_packages(site: Site) -> Problems:
    job = site.job
    if site.is_outside_container:
        yield warning("the container's packages are not seen from here", "they are checked in it, as the job starts")
        return
    if (compiler := site.compiled.vime_version) != __version__:
        yield warning(f"vime {compiler} compiled this job, and {__version__} runs it", "use one version for both")
    if job.runtime != "bundled":
        return
    missing = missing_runtime()
    if job.hardware.is_ascend:
        # vime[runtime] would bring a torch that torch-npu does not fit.
        others = [name for name in missing if name not in versions.SUPPORTED["device"]]
        if others:
            yield error(f"this Python lacks {', '.join(others)}", versions.FIX)
        yield from (error(problem, versions.FIX) for problem in versions.version_problems(job))
    else:
        if missing:
            yield error(f"this Python lacks {', '.join(missing)}", "install vime[runtime]")
        yield from _check_backends(site)
    if site.is_head and not missing:
        from vime.runtime.output.tracking import require_trackers

        require_trackers(job)


def _check_backends(site: Site) -> Problems:
    roles = {"train": site.training_devices, "rollout": site.engine_devices}
    for section in (name for name, devices in roles.items() if devices):
        for module in _BACKEND_MODULES.get(getattr(site.job, section).backend, ()):
            if not _is_installed(module):
                yield error(f"{section}.backend needs {module}, which this Python lacks", "`make env` installs it")


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # its parent
        return False
