"""Install vLLM for the CPU into the environment of the Python that runs this file.

vLLM's makers publish no CPU wheel on PyPI, and their own CPU build clones oneDNN and pins another torch. So
this compiles the AVX2 kernels of their source package against the installed torch, once, into a cache.
None of vLLM's Python is changed.
"""

import fcntl
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

VERSION = "0.23.0"
SOURCE_SHA256 = "760269db3d9611e12e524681df1bca0977d5d2f5fcb4481cc34d33efc4ae7ff5"
# Raise this when a change here makes a different wheel.
RECIPE = 1

BUILD_TOOLS = Path(__file__).resolve().parents[1] / "requirements" / "vllm-build.txt"
# What the CPU worker imports beyond the requirements that the wheel declares.
CPU_REQUIREMENTS = ["numba"]
# vLLM's AVX2 list without oneDNN, slowest first. Matrix products then go through torch.
KERNELS = [
    "cpu/cpu_attn",
    "cpu/sgl-kernels/fla",
    "cpu/torch_bindings",
    "cpu/activation",
    "cpu/layernorm",
    "cpu/mla_decode",
    "cpu/pos_encoding",
    "cpu/spec_decode_utils",
    "cpu/utils",
    "moe/dynamic_4bit_int_moe_cpu",
]
COMPILER = os.environ.get("CXX", "g++")


class InstallError(Exception):
    """Something that the person installing has to put right."""


def main() -> None:
    check_machine()
    pins = {name: installed_version(name) for name in ("torch", "transformers")}
    key = f"vllm-{VERSION}-r{RECIPE}-torch-{pins['torch']}-{sys.implementation.cache_tag}"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vime" / key
    install(cached_wheel(cache), pins, key)
    print(f"vLLM {VERSION} for the CPU is installed in {sys.prefix}.")


def check_machine() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise InstallError(f"this build needs Linux on x86-64, not {sys.platform} on {platform.machine()}.")
    if "avx2" not in Path("/proc/cpuinfo").read_text().split():
        raise InstallError("this build needs a processor with AVX2, which /proc/cpuinfo does not list.")


def check_toolchain() -> None:
    if shutil.which(COMPILER) is None:
        raise InstallError(f"there is no C++ compiler '{COMPILER}'. Install g++ 12 or newer, or set CXX.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise InstallError("Python's C headers are missing. Install them (on Debian: python3-dev).")


def installed_version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        raise InstallError(f"{name} is not installed in {sys.prefix}. Install vime[runtime] first.") from None


def cached_wheel(cache: Path) -> Path:
    """The wheel in `cache`, built if need be. The folder appears whole or not at all."""
    cache.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{cache}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not any(cache.glob("*.whl")):
            check_toolchain()
            print(f"Building vLLM {VERSION} for the CPU into {cache}. This takes minutes, once.", flush=True)
            with tempfile.TemporaryDirectory(dir=cache.parent, prefix="build-") as work:
                build(Path(work)).rename(cache)
    return next(cache.glob("*.whl"))


def build(work: Path) -> Path:
    """Build in `work`, and return the folder that holds the wheel."""
    # An isolated build would fetch the CUDA build of torch that the source package names.
    pip("install", "--target", work / "tools", "--requirement", BUILD_TOOLS)
    env = os.environ | {"PYTHONPATH": str(work / "tools"), "VLLM_TARGET_DEVICE": "empty"}
    env.pop("PIP_BUILD_CONSTRAINT", None)  # newer pips refuse it in a build that is not isolated
    source = download(work, env | {"VLLM_VERSION_OVERRIDE": VERSION})

    library = compile_kernels(source, work)
    # vLLM imports one of these names, by what the processor can do.
    for name in ("_C", "_C_AVX2", "_C_AVX512"):
        shutil.copy(library, source / "vllm" / f"{name}.abi3.so")
    with open(source / "MANIFEST.in", "a") as manifest:
        manifest.write("\ninclude vllm/_C*.so\n")
    # The optional Rust front end is not compiled when its file is already there.
    (source / "vllm" / "vllm-rs").touch()

    # vLLM chooses its CPU platform when it finds "cpu" in its own version.
    env["VLLM_VERSION_OVERRIDE"] = f"{VERSION}+cpu"
    pip("wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", work / "wheel", source, env=env)
    return work / "wheel"


def download(work: Path, env: dict[str, str]) -> Path:
    """Unpack the source package. pip checks the hash before it runs any of it."""
    wanted = work / "source.txt"
    wanted.write_text(f"vllm=={VERSION} --hash=sha256:{SOURCE_SHA256}\n")
    only_source = ["--no-deps", "--no-binary", "vllm", "--no-build-isolation"]
    pip("download", *only_source, "--dest", work, "--requirement", wanted, env=env)
    with tarfile.open(work / f"vllm-{VERSION}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(work)
    return work / f"vllm-{VERSION}"


def compile_kernels(source: Path, work: Path) -> Path:
    csrc = source / "csrc"
    drop_onednn(csrc / "cpu" / "torch_bindings.cpp")
    run(sys.executable, csrc / "cpu" / "generate_cpu_attn_dispatch.py")

    torch = Path(importlib.util.find_spec("torch").origin).parent
    includes = [
        csrc,
        torch / "include",
        torch / "include/torch/csrc/api/include",
        sysconfig.get_path("include"),
    ]
    # conda keeps torch's headers in the environment's own folder.
    includes += [Path(sys.prefix, "include"), Path(sys.prefix, "include/torch/csrc/api/include")]
    if installed_version("torch").startswith("2.10."):
        ask_older_torch_for_cache_size(csrc / "cpu" / "utils.hpp")
    flags = ["-std=gnu++20", "-O2", "-w", "-fPIC", "-fopenmp", "-mavx2", "-mf16c"]
    flags += ["-DNDEBUG", "-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", "-DPy_LIMITED_API=3"]
    flags += [f"-I{folder}" for folder in includes]

    def compile_one(kernel: str) -> Path:
        target = work / f"{Path(kernel).name}.o"
        run(COMPILER, *flags, "-c", csrc / f"{kernel}.cpp", "-o", target)
        return target

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_one, KERNELS))
    library = work / "kernels.so"
    torch_libraries = [f"-L{torch / 'lib'}", "-ltorch", "-ltorch_cpu", "-lc10"]
    run(COMPILER, "-shared", "-fopenmp", *objects, *torch_libraries, "-o", library)
    return library


def drop_onednn(bindings: Path) -> None:
    """Switch off the block that registers oneDNN's operators."""
    before, marker, after = bindings.read_text().partition("  // Helper function to release oneDNN")
    bindings.write_text(before[: before.rindex("#if ")] + "#if 0\n" + marker + after)


def ask_older_torch_for_cache_size(header: Path) -> None:
    """torch 2.10, which the Ascend image has, lacks the table of capabilities that vLLM looks it up in."""
    text = header.read_text().replace("auto caps = at::cpu::get_cpu_capabilities();", "")
    header.write_text(text.replace('caps.at("l2_cache_size").toInt()', "at::cpu::L2_cache_size()"))


def install(wheel: Path, pins: dict[str, str], key: str) -> None:
    # Kernels built for another torch carry the same version, so pip cannot tell that they are stale.
    stamp = Path(sys.prefix, "vllm-build.txt")
    if not stamp.exists() or stamp.read_text() != key:
        pip("install", "--no-deps", "--force-reinstall", wheel)
        stamp.write_text(key)
    fixed = [f"{name}=={pin}" for name, pin in pins.items()]
    # xgrammar asks for Triton, a GPU compiler that torch and Megatron would then find and try to use.
    pip("install", "--no-deps", *fixed, "xgrammar")
    needed = [*requirements("vllm"), *requirements("xgrammar"), *CPU_REQUIREMENTS]
    pip("install", *fixed, *(line for line in needed if not line.startswith(("xgrammar", "triton"))))


def requirements(name: str) -> list[str]:
    importlib.invalidate_caches()
    return [line for line in importlib.metadata.requires(name) or [] if "extra ==" not in line]


def pip(*args: str | Path, env: dict[str, str] | None = None) -> None:
    run(sys.executable, "-m", "pip", *args, env=env)


def run(*args: str | Path, env: dict[str, str] | None = None) -> None:
    done = subprocess.run(args, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        tail = "\n".join(done.stdout.splitlines()[-40:])
        raise InstallError(f"this command failed:\n  {' '.join(map(str, args))}\n{tail}")


if __name__ == "__main__":
    try:
        main()
    except InstallError as error:
        sys.exit(f"Cannot install vLLM for the CPU: {error}")
