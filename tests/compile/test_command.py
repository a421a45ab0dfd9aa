"""`vime compile`, and what it does to a folder that is already there."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.specs import write_spec
from vime.cli.main import main
from vime.compile import folder as folder_module

TWO_NODES = {
    "output_root": "/runs",
    "cluster.nodes": [{"name": "a", "address": "192.0.2.1"}, {"name": "b", "address": "192.0.2.2"}],
}
JOB = Path("generated/tiny")


@pytest.fixture(autouse=True)
def compiled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_spec(Path("job.yaml"), TWO_NODES)
    assert main(["compile", "job.yaml"]) == 0


def contents():
    return {path: path.read_bytes() for path in Path("generated").rglob("*") if path.is_file()}


def test_check_passes_then_fails_with_a_diff_and_writes_nothing(capsys):
    before = contents()
    assert main(["compile", "--check", "job.yaml"]) == 0
    assert main(["compile", "--check", "job.yaml", "--set", "seed=7"]) == 1
    assert '-    "seed": 1234,\n+    "seed": 7,\n' in capsys.readouterr().out
    assert contents() == before


def test_a_diff_is_printed_whatever_the_terminals_encoding():
    command = [sys.executable, "-m", "vime", "compile", "--check", "job.yaml", "--set", "data.prompt_suffix=中"]
    result = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, text=True)
    assert r'+      "prompt_suffix": "\u4e2d",' in result.stdout
    assert result.stderr == "error: generated/tiny is stale; run `vime compile`\n"


def test_check_notices_a_script_that_cannot_be_run_and_compile_mends_it():
    (JOB / "nodes/a/launch.sh").chmod(0o644)
    assert main(["compile", "--check", "job.yaml"]) == 1
    assert main(["compile", "job.yaml"]) == 0
    assert main(["compile", "--check", "job.yaml"]) == 0


def test_check_all_notices_a_folder_that_no_spec_makes(capsys):
    Path("generated/old").mkdir()
    assert main(["compile", "--check", "job.yaml"]) == 0
    assert main(["compile", "--check", "--all", "job.yaml"]) == 1
    assert "none of the specs makes generated/old" in capsys.readouterr().err
    assert main(["compile", "--all", "job.yaml"]) == 2


def test_a_removed_nodes_files_go_and_a_strangers_file_stays():
    (JOB / "notes.txt").write_text("mine")
    assert main(["compile", "job.yaml", "--set", "cluster.nodes.1.name=c"]) == 0
    assert sorted(path.name for path in (JOB / "nodes").iterdir()) == ["a", "c"]
    assert (JOB / "notes.txt").read_text() == "mine"
    assert [path.name for path in JOB.parent.iterdir()] == ["tiny"]


@pytest.mark.parametrize("changes", [[], ["--set", "cluster.nodes.1.name=c"]], ids=["overwritten", "removed"])
def test_a_hand_edit_is_lost_only_with_force(capsys, changes):
    (JOB / "nodes/b/launch.sh").write_text("edited")
    before = contents()
    assert main(["compile", "job.yaml", *changes]) == 1
    assert "nodes/b/launch.sh" in capsys.readouterr().err
    assert contents() == before
    assert main(["compile", "--force", "job.yaml", *changes]) == 0
    assert b"edited" not in contents().values()


def test_a_manifest_cannot_name_a_file_outside_its_folder():
    Path("outside").write_text("mine")
    (JOB / folder_module.MANIFEST).write_text('{"sha256": {"../../outside": "0"}}')
    assert main(["compile", "--force", "job.yaml"]) == 0
    assert Path("outside").read_text() == "mine"


@pytest.mark.parametrize("text", ["<<<<<<< ours", '{"sha256": [[1, 2]]}', r'{"sha256": {"a\u0000/b": "0"}}'])
def test_a_damaged_manifest_is_written_again(text):
    before = contents()
    (JOB / folder_module.MANIFEST).write_text(text)
    assert main(["compile", "job.yaml"]) == 0
    assert contents() == before


def test_a_write_that_fails_leaves_the_folder_whole(capsys):
    (JOB / "nodes/c").write_text("in the way")
    before = contents()
    assert main(["compile", "job.yaml", "--set", "cluster.nodes.1.name=c"]) == 1
    assert "left half written" in capsys.readouterr().err
    assert contents() == before


def test_a_job_that_runs_in_its_folder_keeps_its_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(JOB)
    assert main(["compile", str(tmp_path / "job.yaml"), "-o", "..", "--set", "seed=7"]) == 0
    assert Path.cwd() == tmp_path / JOB
    assert '"seed": 7' in Path("job.json").read_text()


def test_one_bad_spec_means_that_none_is_written():
    before = contents()
    write_spec(Path("bad.yaml"), {"name": "bad", "rollout.temprature": 1})
    assert main(["compile", "job.yaml", "bad.yaml", "--set", "seed=7"]) == 1
    assert contents() == before


def test_run_refuses_a_job_of_several_nodes(capsys):
    assert main(["run", "job.yaml"]) == 1
    assert "use `vime compile`" in capsys.readouterr().err


def test_compile_points_to_the_readme(capsys):
    assert main(["compile", "job.yaml", "--set", "seed=7"]) == 0
    assert capsys.readouterr().out.endswith(f"wrote {JOB}; {JOB}/README.md says how to start it\n")


@pytest.mark.parametrize("has_image", [False, True])
def test_run_leaves_no_output_if_docker_sh_refuses_the_host(tmp_path, has_image):
    Path("docker").write_text(f'#!/bin/sh\necho "$1" >>calls\n[ "$1" != image ] || {str(has_image).lower()}\n')
    Path("docker").chmod(0o755)
    Path("rows.jsonl").touch()
    paths = {"model.path": tmp_path, "data.path": tmp_path / "rows.jsonl", "output_root": tmp_path / "new/runs"}
    write_spec(Path("one.yaml"), paths | {"container.mounts": [f"{tmp_path}/new"]})
    env = os.environ | {"PATH": f"{tmp_path}:{os.defpath}"}
    result = subprocess.run([sys.executable, "-m", "vime", "run", "one.yaml"], env=env, capture_output=True, text=True)
    assert ("is missing" in result.stderr, result.returncode) == (not has_image, 0 if has_image else 1)
    assert Path("new").exists() == has_image
    assert Path("calls").read_text().split().count("run") == has_image


@pytest.mark.parametrize(
    ("command", "changes", "fix"),
    [
        ("rehearse", {}, "pip install '.[runtime]'"),
        ("rehearse", {"cluster.hardware": "a2"}, "pip install '.[runtime]'"),
        ("run", {"rollout.backend": "vllm"}, "needs vllm, so in a checkout of vime, run: make env"),
        ("run", {"cluster.hardware": "a2"}, "docs/ascend.md"),
        ("supervisor", {"cluster.hardware": "a2"}, "docs/ascend.md"),
    ],
)
def test_a_light_install_is_told_of_an_install_that_is_enough(monkeypatch, capsys, command, changes, fix):
    monkeypatch.setattr("vime.cli.common.find_spec", lambda name: None)
    write_spec(Path("one.yaml"), changes | {"container": False})
    assert main(["compile", "one.yaml"]) == 0
    words = (
        ["start", "--job", f"{JOB}/job.json", "--node", "local", "--ray"] if command == "supervisor" else ["one.yaml"]
    )
    assert main([command, *words]) == 1
    assert fix in capsys.readouterr().err
