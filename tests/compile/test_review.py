"""What a reviewer of the ops repo has to read."""

import shutil
from pathlib import Path

import pytest

from tests.support.lint import DENSE
from tests.support.specs import make_job, write_spec
from vime import __version__
from vime.cli.main import main
from vime.compile.folder import Folder
from vime.compile.render import render

STORED = Path(__file__).parents[1] / "stored/52ffd45/jobs"


def on_nodes(count):
    return {"cluster.nodes": [{"name": f"npu-{at}", "address": f"192.0.2.{at + 1}"} for at in range(count)]}


def written(folder, changes):
    Folder(folder, render(make_job(changes, DENSE))).write()
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_sixteen_nodes_take_at_most_900_lines_of_shell(tmp_path):
    files = written(tmp_path, on_nodes(16))
    assert len([name for name in files if name.startswith("nodes/")]) == 64
    assert sum(text.count("\n") for name, text in files.items() if name.endswith(".sh")) <= 900


@pytest.mark.parametrize(
    "change", [{"env.NEW": 1}, {"container.image": "ours:2"}, {"train.optimizer.lr": 2e-6}], ids=str
)
@pytest.mark.parametrize(
    "cluster",
    [on_nodes(2), on_nodes(64), {"cluster.slurm.nodes": 16}, {"cluster.kubernetes.nodes": 16}],
    ids=["2 nodes", "64 nodes", "slurm", "kubernetes"],
)
def test_a_change_touches_at_most_four_files(tmp_path, cluster, change):
    before, after = written(tmp_path / "a", cluster), written(tmp_path / "b", cluster | change)
    assert before.keys() == after.keys()
    assert 2 <= len([name for name in before if before[name] != after[name]]) <= 4


def test_only_three_lines_name_vimes_version(tmp_path):
    files, version = written(tmp_path, on_nodes(16) | {"container.image": "ours:2"}), __version__
    assert 1 <= sum(version in line for text in files.values() for line in text.splitlines()) <= 3


def test_the_first_releases_folder_is_compiled_over(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "ops"))
    [folder] = Path("generated").iterdir()
    assert main(["compile", f"{folder.name}.yaml"]) == main(["compile", "--check", f"{folder.name}.yaml"]) == 0
    assert "resume" not in capsys.readouterr().out
    assert (folder / "shared/launch.sh").exists()


@pytest.mark.parametrize(
    ("change", "lines"),
    [
        ({"train.optimizer.lr": 2e-6}, ["train.optimizer.lr 1e-6 -> 2e-6; a running job will refuse to resume"]),
        ({"env.NEW": "a b"}, ['env.NEW (none) -> "a b"']),
        ({"output_root": "/new"}, ["output_root /data/runs -> /new; the job will not find its earlier results"]),
        (
            {"stall_timeout": 99, "seed": 7},
            ["seed 1234 -> 7; a running job will refuse to resume", "stall_timeout 600 -> 99"],
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("flags", [[], ["--check"]], ids=["compile", "check"])
def test_what_has_changed_in_the_job_comes_first(tmp_path, monkeypatch, capsys, flags, change, lines):
    monkeypatch.chdir(tmp_path)
    start = {"train.optimizer.lr": 1e-6, "output_root": "/data/runs", "stall_timeout": 600}
    assert main(["compile", str(write_spec(tmp_path / "job.yaml", start, DENSE))]) == 0
    assert "changes" not in capsys.readouterr().out
    assert main(["compile", *flags, str(write_spec(tmp_path / "job.yaml", start | change, DENSE))]) == len(flags)
    printed = capsys.readouterr().out.splitlines()
    assert printed[: len(lines) + 1] == ["my-job changes:", *(f"  {line}" for line in lines)]
    assert not printed[len(lines) + 1].startswith("  ")
