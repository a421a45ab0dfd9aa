"""What users stored with a release opens whole, and means what it meant. README.md describes the files."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.hosts import Hosts
from tests.support.jobs import ENVIRONMENT, Script, assert_same_learning, kill_all, pids_whose
from vime import __version__
from vime.cli.main import main
from vime.runtime.output.checkpoints.manifest import Manifest
from vime.runtime.output.checkpoints.resume import decide
from vime.runtime.output.metrics import read_metrics
from vime.runtime.system.errors import JobError
from vime.spec.job_file import JobFile
from vime.spec.models.defaults import with_values

RELEASE = Path(__file__).parent / "52ffd45"
RUNS = ["fsdp", "megatron", "overlap"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(copy := shutil.copytree(RELEASE / "jobs", tmp_path.resolve() / "jobs"))
    return copy


def start_of(name, changes=None):
    job = with_values(JobFile.read(f"runs/{name}/job.json").job, changes or {})
    return decide(job, is_fresh=False, accepts_changes=False, is_restart=False, verify=Manifest.verify)


def restricted(now, stored):
    """`now` without the keys that have been added since."""
    if isinstance(now, dict) and isinstance(stored, dict) and stored:
        return {name: restricted(value, stored[name]) for name, value in now.items() if name in stored}
    if isinstance(now, list) and isinstance(stored, list) and len(now) == len(stored):
        return list(map(restricted, now, stored))
    return now


@pytest.mark.parametrize("spec", sorted(RELEASE.glob("reference/specs/*.yaml")), ids=lambda spec: spec.stem)
def test_a_spec_compiles_to_the_same_job_and_its_job_file_opens_whole(spec, tmp_path, monkeypatch):
    path = RELEASE / f"reference/compiled/{spec.stem}.json"
    stored = json.loads(path.read_text())
    assert restricted(json.loads(JobFile.read(path).to_json()), stored) == stored
    monkeypatch.chdir(tmp_path)
    assert main(["compile", str(spec)]) == 0
    compiled = json.loads(Path(f"generated/{spec.stem}/job.json").read_text())
    # The compiler's version stands in the file, and in the name of the default image.
    expected = json.loads(path.read_text().replace(stored["vime_version"], __version__))
    assert restricted(compiled, stored) == expected


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_has_no_change_and_a_finished_one_nothing_to_do(folder, name):
    start = start_of(name)
    assert (start.manifest.step >= 2, start.manifest.accepted_changes, start.damaged) == (True, [], {})
    (folder / f"runs/{name}/model").mkdir()
    shutil.copy(f"ended/{name}/manifest.json", f"runs/{name}/model")
    assert start_of(name).is_finished


def test_a_stored_run_still_notices_changes(folder):
    with pytest.raises(JobError, match="the cosine schedule now ends at step 24"):
        start_of("megatron", {"train.steps": 24})
    assert start_of("fsdp", {"eval.max_response_tokens": 32, "rollout.max_context_tokens": 96}).manifest.step == 2
    with open("model/model.safetensors", "ab") as weights:
        weights.write(b" ")
    with pytest.raises(JobError, match=r"model\.reference: "):
        start_of("fsdp")


@pytest.mark.parametrize("name", RUNS)
def test_status_and_report_read_all_of_a_run(folder, capsys, name):
    assert main(["status", f"runs/{name}"]) == main(["report", f"runs/{name}"]) == 0
    printed = capsys.readouterr()
    assert "of 12" in printed.out
    assert "warning" not in printed.out + printed.err
    assert "Step 2" in Path("report.html").read_text()


@pytest.mark.heavy
@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_and_ends_with_its_releases_metrics(folder, name):
    script = folder / f"generated/{name}/nodes/local/launch.sh"
    has_old_scripts = script.exists()  # one run keeps the release's own
    if not has_old_scripts:
        subprocess.run(["vime", "compile", f"{name}.yaml"], env=ENVIRONMENT, check=True)
    try:
        with Hosts(["a"]) as hosts:  # where the stored ports are free
            printed = Script([*hosts.wrapper("a"), script], folder, ENVIRONMENT).assert_succeeds().text
    finally:
        kill_all(set(pids_whose("cwd", folder)) - {os.getpid()})
    assert "resuming from step" in printed
    assert (f"vime 0.1.0 compiled this job, and {__version__} runs it" in printed) == has_old_scripts
    expected = read_metrics(folder / f"ended/{name}/metrics.jsonl")
    assert expected[-1]["step"] == 12
    assert_same_learning(restricted(read_metrics(folder / f"runs/{name}/metrics.jsonl"), expected), expected)
