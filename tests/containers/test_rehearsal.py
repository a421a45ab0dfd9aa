"""rehearse.sh under a real engine, started by someone who is not root and has only the generated folder."""

import subprocess

import pytest

from tests.containers.engine import BORROWED
from tests.containers.test_job import ContainedJob
from tests.containers.test_script import RUNS, Job

pytestmark = pytest.mark.heavy


def test_it_starts_in_the_jobs_container_and_its_report_lands_in_the_working_folder(engine, folder):
    vime = """
    echo "$* $A_SECRET"; cat "$2" >"$5/report"
    cat /tmp/engine-*/*/*/rows.jsonl
    exit 7
    """
    tiny = Job(engine, folder, vime, {"secrets": ["A_SECRET"], "python_path": [f"{folder}/absent"]})
    script = tiny.start("--only", "update", script="rehearse.sh", env={"A_SECRET": "hush"})
    assert script.wait() == 7, script.text
    words = "rehearse /opt/vime-job/job.json --on-device --output /opt/vime-report --only update"
    assert script.text == f"{words} hush\nrows\n"
    assert (folder / "report").read_text() == (tiny.inputs / "job/job.json").read_text()
    assert (engine.containers(), tiny.output.parent.exists(), (folder / "absent").exists()) == ([], False, False)
    for words in (["--keep", "/logs"], ["--keep=../logs"], ["-o", "logs"]):
        script = tiny.start(*words, script="rehearse.sh")
        assert (script.wait(), "only into the working folder" in script.text) == (2, True)


@pytest.mark.parametrize("words", [["--replies", "my replies"], ["--replies=my replies"]])
def test_the_file_of_replies_reaches_the_container(engine, folder, words):
    tiny = Job(engine, folder, 'echo "$6 $8 $9"; cat "$7"', {"rollout.tools": ["my.tool"]})
    (folder / "my replies").write_text("[hello]\n")
    script = tiny.start(*words, "--only", "inputs", script="rehearse.sh")
    assert (script.wait(), script.text) == (0, "--replies --only inputs\n[hello]\n")


def test_it_is_refused_while_the_job_runs(engine, folder):
    tiny = Job(engine, folder, RUNS)
    tiny.start_running()
    script = tiny.start(script="rehearse.sh")
    assert (script.wait(), "tiny is already running on local" in script.text) == (1, True)


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_jobs_own_inputs_are_rehearsed_and_the_user_can_read_and_delete_what_is_kept(engine, folder):
    job = ContainedJob(engine, folder, {"container.mounts": BORROWED, "container.args": []})
    (job.inputs / "hooks.py").write_text("def score(args, sample):\n    return 0.25\n")
    script = job.launch("--only", "inputs", "--keep", "kept", script="rehearse.sh")
    assert script.wait(1400) == 0, script.text
    assert (engine.containers(), job.output.exists()) == ([], False)
    command = ["sh", "-c", "cat vime-tiny-*.txt kept/inputs/start.yaml && rm -r vime-tiny-*.txt kept"]
    report = subprocess.check_output([*engine.as_user(folder), *command], text=True)
    assert "tiny on cpu: passed" in report
    assert "hooks.score: 16 samples, rewarded from 0.25 to 0.25" in report
    assert f"every row of {job.inputs}/rows.jsonl" in report
