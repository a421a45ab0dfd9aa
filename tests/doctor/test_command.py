"""`vime doctor` as a whole."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.jobs import ENVIRONMENT, Workspace
from vime.cli.main import main
from vime.runtime import doctor

BROKEN = {"model.path": "/no/model", "data.path": "/no/rows.jsonl", "reward": {"function": "absent.score"}}


@pytest.fixture
def run(node, capsys):
    def run_doctor(changes, *words):
        (node.folder / "job.json").write_text(node.site(changes).compiled.to_json())
        code = main(["doctor", str(node.folder / "job.json"), *words])
        return code, "".join(capsys.readouterr())

    return run_doctor


def findings(report):
    return re.findall(r"^  (\w+) \[(\w+)\]", report, re.MULTILINE)


def test_a_sound_job_gets_one_line_without_torch_and_nothing_is_written(tmp_path):
    job = Workspace(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    command = [sys.executable, "-X", "importtime", "-m", "vime", "doctor", "generated/tiny/job.json"]
    result = subprocess.run(command, cwd=job.folder, env=ENVIRONMENT, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "doctor found no problem on local\n")
    imported = re.findall(r"^import time:.*\| +(\S+)$", result.stderr, re.MULTILINE)
    assert "tokenizers" in imported
    assert "torch.nn" not in imported
    assert sorted(tmp_path.rglob("*")) == before


def test_a_launch_stops_at_doctors_errors_and_status_has_them(tmp_path):
    with Workspace(tmp_path, {"model.path": "/no/model", "data.prompt_key": "input"}) as job:
        script = job.start()
        assert script.wait() == 1
        assert findings(script.last_lines) == [("error", "model"), ("error", "data")]
        assert "/no/model" in job.status["reason"]
        assert "starting Ray" not in script.text


def test_all_problems_come_at_once_and_errors_first(run):
    os.environ["VIME_DOCTOR_IGNORE"] = "model,modle"
    code, report = run(BROKEN)
    assert (code, report.splitlines()[0]) == (1, "doctor found 2 errors and 2 warnings on local")
    assert findings(report) == [
        ("error", "hooks"),
        ("error", "data"),
        ("warning", "variables"),
        ("warning", "model"),
    ]


def test_the_specs_env_can_make_warnings_of_errors(run):
    code, report = run(BROKEN | {"env.VIME_DOCTOR_IGNORE": "model,data,hooks"})
    assert (code, report.splitlines()[0]) == (0, "doctor found 3 warnings on local")


def test_what_may_differ_in_the_container_is_no_error_outside_it(run):
    assert {name for kind, name in findings(run(BROKEN | {"container": True})[1]) if kind == "error"} == {
        "model",
        "data",
    }
    assert run(BROKEN | {"container.mounts": ["/srv:/no:ro"]})[0] == 0


def test_a_fault_in_a_check_blocks_no_job(run, monkeypatch):
    monkeypatch.setitem(doctor.CHECKS, "memory", lambda site: 1 / 0)
    code, report = run({})
    assert (code, findings(report)) == (0, [("warning", "memory")])


def test_a_hook_that_hangs_as_it_is_imported_does_not_hang_doctor(node, monkeypatch):
    assert node.check("hooks") == ""  # vime's own imports are not to be cut short
    monkeypatch.setattr(doctor, "CHECK_SECONDS", 0.2)
    (node.folder / "sleeper.py").write_text("import time\ntime.sleep(600)")
    changes = {"reward": {"function": "sleeper.score"}, "python_path": [str(node.folder)]}
    assert node.check("hooks", changes).startswith("warning: this check did not end in 0.2 s")


def test_the_node_is_the_one_with_this_hosts_address(run):
    def nodes(*addresses):
        return {"cluster.nodes": [{"name": n, "address": a} for n, a in zip("ab", addresses, strict=True)]}

    assert run(nodes("203.0.113.1", "127.0.0.1")) == (0, "doctor found no problem on b\n")
    assert findings(run(nodes("203.0.113.1", "127.0.0.1"), "--node", "a")[1]) == [("error", "address")]
    assert run({}, "--node", "c") == (2, "error: the job has no node c, only local\n")
    code, report = run(nodes("203.0.113.1", "203.0.113.2"))
    assert (code, "pass --node" in report) == (2, True)


def test_a_spec_is_no_job_file(node, capsys):
    assert main(["doctor", str(node.data)]) == 1
    assert "is not a compiled job; give generated/NAME/job.json" in capsys.readouterr().err
    assert main(["doctor", str(node.folder)]) == 1
    assert "give generated/NAME/job.json" in capsys.readouterr().err
    assert main(["doctor", str(node.data.rename(node.folder / "job.json"))]) == 1
    assert "compile the spec again" in capsys.readouterr().err
