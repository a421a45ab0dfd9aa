"""Unpack the Python source of the pinned Ascend wheels into a cache, where the contract tests read it.

The wheels come through pip's configured index. They are for an NPU host, so nothing is installed.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

PACKAGES = ("torch-npu", "vllm-ascend")
TARGET = ["--python-version=3.12", "--platform=manylinux_2_28_aarch64", "--platform=manylinux_2_34_aarch64"]
PYPROJECT = Path(__file__).resolve().parents[1] / "pyproject.toml"


def sources() -> Path:
    """The folder that holds the packages. It appears whole or not at all."""
    extra = tomllib.loads(PYPROJECT.read_text())["project"]["optional-dependencies"]["ascend"]
    pins = sorted(pin for pin in extra if pin.partition("==")[0] in PACKAGES)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vime"
    folder = cache / "-".join(pins).replace("==", "-")
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            _unpack(pins, Path(scratch)).rename(folder)
    return folder


def _unpack(pins: list[str], scratch: Path) -> Path:
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    if subprocess.run([*download, *TARGET, f"--dest={scratch}", *pins]).returncode:
        sys.exit(f"error: pip could not download {' and '.join(pins)}; check its index and proxy")
    for path in scratch.glob("*.whl"):
        with zipfile.ZipFile(path) as wheel:
            wanted = [name for name in wheel.namelist() if name.endswith((".py", "/METADATA"))]
            wheel.extractall(scratch / "source", wanted)
    return scratch / "source"


if __name__ == "__main__":
    print(f"The source of the Ascend wheels is in {sources()}.")
