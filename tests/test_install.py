"""vime as a user installs it, outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.jobs import Workspace

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[1]


def run(*words, **options):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree's files, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "vime", folder / "vime", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
        run(*git, *words, cwd=folder)
    return folder


def requirement(kind, source, extras=""):
    if kind == "git":
        return f"git+file://{source}"
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", source / "dist", source)
    return f"{next(source.glob('dist/*.whl'))}{extras}"


def install(folder, what):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "-q", what)
    return folder / "bin/vime"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_without_extras_it_compiles_the_committed_bytes_anywhere(source, tmp_path, kind):
    vime = install(tmp_path / "venv", requirement(kind, source))
    specs = sorted(shutil.copytree(ROOT / "specs", tmp_path / "a copy of specs").glob("*.yaml"))
    for seed, user in (("1", "one"), ("2", "other")):
        (folder := tmp_path / user).mkdir()
        env = {"PYTHONHASHSEED": seed, "USER": user, "HOME": str(folder), "LC_ALL": "C", "TZ": f"UTC+{seed}"}
        run(vime, "compile", *specs, cwd=folder, env=env)
        assert contents(folder / "generated") == contents(ROOT / "generated")
    refusal = subprocess.run([vime, "run", specs[0]], cwd=tmp_path, capture_output=True, text=True)
    assert refusal.returncode == 1
    assert "needs vime[runtime]" in refusal.stderr


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_with_the_runtime_extra_it_trains(source, tmp_path):
    vime = install(tmp_path / "venv", requirement("wheel", source, "[runtime]"))
    with Workspace(tmp_path) as job:
        run(vime, "run", "job.yaml", cwd=tmp_path, env=os.environ | {"PATH": os.defpath})
        assert job.status["state"] == "succeeded"
        assert (job.output / "launch/nodes/local/launch.sh").exists()
