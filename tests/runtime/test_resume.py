"""What a start does with the results that its output already holds."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.specs import make_job_file
from vime.runtime.checkpoints import store
from vime.runtime.checkpoints.manifest import Manifest
from vime.runtime.checkpoints.settings import learning_settings
from vime.runtime.entry import START_FILE
from vime.runtime.errors import JobError
from vime.runtime.journal import Journal
from vime.runtime.metrics import append_metrics, read_metrics
from vime.runtime.output import Output
from vime.runtime.prepare import prepare
from vime.runtime.supervisor import records
from vime.runtime.supervisor.verdict import Verdict


class History:
    """An output, written by the runtime's own functions as a run would have."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "rows.jsonl").write_text("rows")
        (folder / "model").mkdir()
        (folder / "model/model.safetensors").write_text("weights")
        self.keys = {
            "output_root": folder,
            "data.path": folder / "rows.jsonl",
            "model.path": folder / "model",
            "train.steps": 10,
            "checkpoint": {"every": 2, "keep": 2},
        }
        self.output = Output(folder / "tiny")
        self.output.root.mkdir()

    def start(self, *flags, changes=None):
        compiled = make_job_file(self.keys | (changes or {}))
        self.job = compiled.job
        (self.folder / "job.json").write_text(compiled.to_json())
        prepare(self.folder / "job.json", list(flags))
        return Manifest.model_validate_json((self.folder / START_FILE).read_text())

    def run(self, num_steps, is_finished=False, changes=None):
        self.start(changes=changes)
        for step in range(1, num_steps + 1):
            append_metrics(self.output.metrics, {"step": step})
            manifest = Manifest(step=step, data_position=4 * step, settings=learning_settings(self.job))
            if self.job.checkpoint and step % 2 == 0:
                folder = store.begin(self.output.checkpoint(step))
                (folder / "shard").write_bytes(bytes(1000))
                manifest.seal(folder)
                store.commit_checkpoint(self.output, folder, step, self.job.checkpoint.keep)
        if is_finished:
            store.commit_model(self.output, store.begin(self.output.model), manifest)
            records.update_status(self.output.root, state="succeeded")

    def refusal(self, *flags, changes=None):
        before = self.files()
        with pytest.raises((JobError, Verdict)) as raised:
            self.start(*flags, changes=changes)
        assert self.files() == before
        return str(raised.value)

    def files(self):
        return {path: path.read_bytes() for path in self.output.root.rglob("*") if path.is_file()}

    def steps(self):
        return [line["step"] for line in read_metrics(self.output.metrics)]


@pytest.fixture
def history(tmp_path):
    return History(tmp_path)


def test_it_resumes_from_the_newest_checkpoint_and_drops_the_steps_after_it(history):
    history.run(7)
    with history.output.metrics.open("a") as metrics:
        metrics.write('{"step": 8, "rew')
    store.begin(history.output.checkpoint(8))
    start = history.start()
    assert (start.step, start.data_position, start.format_version) == (6, 24, 1)
    assert history.steps() == [1, 2, 3, 4, 5, 6]
    assert sorted(path.name for path in history.output.checkpoints.iterdir()) == ["step-4", "step-6"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "shard").write_bytes(bytes(500) + b"x" + bytes(499)),
        lambda folder: (folder / "shard").unlink(),
        lambda folder: (folder / "manifest.json").write_text("{"),
    ],
    ids=["one byte", "a missing file", "the manifest"],
)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_it_used(history, capsys, damage):
    history.run(6)
    damage(history.output.checkpoint(6))
    assert history.start().step == 4
    assert "step-6 is damaged" in capsys.readouterr().out
    assert (history.output.checkpoints / "damaged-step-6").is_dir()


def test_a_checkpoint_of_a_later_format_is_refused(history):
    history.run(4)
    path = history.output.checkpoint(4) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    assert "has format 2" in history.refusal()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("seed", 1),
        ("reward", "exact"),
        ("rollout.temperature", 0.5),
        ("train.optimizer.lr", 0.5),
        ("algorithm.clip_high", 0.5),
        ("data.prompt_suffix", "x"),
        ("model.dtype", "bfloat16"),
    ],
)
def test_a_change_to_what_is_learnt_is_refused_unless_accepted(history, key, value):
    history.run(4)
    assert f"\n  {key}: " in history.refusal(changes={key: value})
    [accepted] = history.start("--accept-changes", changes={key: value}).accepted_changes
    assert accepted.startswith(f"after step 4, {key}: ")


@pytest.mark.parametrize(("file", "key"), [("rows.jsonl", "data.path"), ("model/model.safetensors", "model.path")])
def test_files_count_by_their_content(history, file, key):
    history.run(4)
    moved = history.keys[key].with_name("moved" + history.keys[key].suffix)
    history.keys[key].rename(moved)
    assert history.start(changes={key: moved}).step == 4
    moved.rename(history.keys[key])
    (history.folder / file).write_text("other")
    assert f"{key}: " in history.refusal()


def test_inputs_that_are_not_mounted_are_not_taken_for_a_change(history):
    history.run(4)
    (history.folder / "rows.jsonl").unlink()
    assert "is its storage mounted?" in history.refusal("--accept-changes")


def test_length_place_and_surroundings_may_change(history):
    history.run(4)
    changes = {
        "train.steps": 99,
        "placement": "colocated",
        "env.X": "1",
        "checkpoint.keep": "all",
        "restarts": 1,
    }
    assert history.start(changes=changes | {"eval.data.x": "/x.jsonl", "train.max_tokens_per_device": 99}).step == 4


def test_another_trainer_cannot_load_the_checkpoint(history):
    history.run(4)
    assert "saved by fsdp" in history.refusal("--accept-changes", changes={"train.backend": "megatron"})


def test_a_finished_job_has_nothing_to_do_until_it_is_made_longer(history):
    history.run(10, is_finished=True)
    assert "already finished" in history.refusal()
    assert history.start(changes={"train.steps": 12}).step == 10


def test_a_job_killed_between_its_model_and_its_verdict_is_found_finished(history):
    history.run(10, is_finished=True)
    records.update_status(history.output.root, state="running")
    with pytest.raises(Verdict, match="already finished"):
        history.start()
    assert records.read_json(history.output.root / "status.json")["state"] == "succeeded"


def test_a_job_that_died_before_its_first_checkpoint_starts_over(history):
    history.run(1)
    assert history.start().step == 0
    assert history.steps() == []
    assert (history.output.root / "previous/metrics.jsonl").read_text() == '{"step": 1}\n'


@pytest.mark.parametrize("cause", ["deleted", "damaged", "off"])
def test_steps_without_a_usable_checkpoint_are_moved_aside_only_by_fresh(history, cause):
    history.run(3, changes={"checkpoint": False} if cause == "off" else None)
    if cause == "deleted":
        shutil.rmtree(history.output.checkpoints)
    if cause == "damaged":
        (history.output.checkpoint(2) / "shard").unlink()
    assert "holds 3 finished steps, but no usable checkpoint" in history.refusal()
    assert history.start("--fresh").step == 0
    history.run(1)
    history.start("--fresh")
    assert [
        len(read_metrics(history.output.root / f"{name}/metrics.jsonl")) for name in ("previous", "previous-2")
    ] == [3, 1]


def test_a_new_disks_own_folder_is_no_result(history):
    disks = [history.output.root, history.output.checkpoints]
    for disk in disks:
        (disk / "lost+found").mkdir(parents=True)
    history.run(1)
    assert not (history.output.root / "previous").exists()
    history.start()
    assert (history.output.root / "lost+found").is_dir()


@pytest.mark.parametrize("mount", ["-t tmpfs none", "--bind elsewhere"])
def test_a_mount_point_is_emptied_and_stays(tmp_path, mount):
    for folder in ("output/checkpoints", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
    script = f"""
        mount {mount} output/checkpoints
        mkdir output/checkpoints/step-2 output/checkpoints/lost+found
        echo weights >output/checkpoints/step-2/shard
        "$0" -c "$1"
        ls output/checkpoints
    """
    move = "import pathlib, vime.runtime.supervisor.earlier as e; e.move_aside(pathlib.Path('output'))"
    command = ["unshare", "--map-root-user", "--mount", "sh", "-ec", script, sys.executable, move]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert printed.splitlines()[1:] == ["lost+found"]
    assert (tmp_path / "output/previous/checkpoints/step-2/shard").read_text() == "weights\n"


def test_a_restart_does_not_repeat_fresh(history):
    history.run(4)
    assert history.start("--fresh", "--restart").step == 4


def test_one_start_holds_the_lock(history):
    assert not records.is_locked(history.output.root)
    with open(records.lock_output(history.output.root)):
        assert records.is_locked(history.output.root)
        with pytest.raises(Verdict, match="another start"):
            records.lock_output(history.output.root)
    assert not records.is_locked(history.output.root)


def test_a_superseded_attempt_writes_nothing(history):
    records.claim(history.output.root, "ours")
    journal = Journal(history.output, "ours", 0, 10)
    records.claim(history.output.root, "a later one")
    before = history.files()
    with pytest.raises(JobError, match="a later start has taken over"):
        journal.record({"step": 0}, [])
    assert history.files() == before
