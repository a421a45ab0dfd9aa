"""What a start does with the results that its output already holds."""

import errno
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.support.jobs import ROWS
from tests.support.models import make_tokenizer
from tests.support.specs import make_job_file
from vime.runtime.algorithm.schedule import learning_rate
from vime.runtime.driver.prepare import finish_preparing, prepare
from vime.runtime.driver.verification import Reader, confirm
from vime.runtime.output.checkpoints import store
from vime.runtime.output.checkpoints.manifest import Manifest
from vime.runtime.output.checkpoints.settings import learning_settings
from vime.runtime.output.journal import Journal
from vime.runtime.output.metrics import append_metrics, read_metrics
from vime.runtime.output.paths import Output
from vime.runtime.system import records, storage
from vime.runtime.system.environment import START_FILE
from vime.runtime.system.errors import JobError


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
        verdict = prepare(self.folder / "job.json", list(flags))
        return verdict or Manifest.model_validate_json((self.folder / START_FILE).read_text())

    def run(self, num_steps, is_finished=False, changes=None):
        self.start(changes=changes)
        for step in range(1, num_steps + 1):
            append_metrics(self.output.metrics, {"step": step})
            metrics = {"lr": learning_rate(self.job.train.optimizer, step, self.job.train.steps or num_steps)}
            settings = learning_settings(self.job)
            manifest = Manifest(step=step, data_position=4 * step, settings=settings, metrics=metrics)
            if self.job.checkpoint and step % 2 == 0:
                folder = store.begin(self.output.checkpoint(step))
                (folder / "shard").write_bytes(bytes(1000))
                manifest.seal(folder)
                store.commit_checkpoint(self.output, folder, step, self.job.checkpoint)
        if is_finished:
            store.commit_model(self.output, store.begin(self.output.model), manifest)
            records.update_status(self.output.root, state="succeeded")

    def refusal(self, *flags, changes=None):
        before = self.files()
        with pytest.raises(JobError) as raised:
            self.start(*flags, changes=changes)
        assert self.files() == before
        return str(raised.value)

    def verdict(self):
        before, verdict = self.files(), self.start()
        assert (verdict.state, self.files()) == ("succeeded", before)
        return verdict.reason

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


TWO_NODES = {"cluster.nodes": [{"name": "a", "address": "192.0.2.1"}, {"name": "b", "address": "192.0.2.2"}]}


def start_on_two_nodes(history, *flags):
    """The supervisor's part, which must read no checkpoint's files and change no result."""
    (history.folder / "job.json").write_text(make_job_file(history.keys | TWO_NODES).to_json())
    status, before = history.output.root / records.STATUS, history.files()
    with mock.patch.object(Manifest, "verify", side_effect=AssertionError):
        assert prepare(history.folder / "job.json", list(flags)) is None
    assert history.files() | {status: ""} == before | {status: ""}
    assert not (history.folder / START_FILE).exists()


def finish_on_one_node(history):
    """The driver's part, without Ray. Returns the step that the job starts from."""

    def verify(manifest, folder):
        confirm(dict.fromkeys(Reader(manifest, folder).damaged(list(manifest.files)), "b"), manifest, folder)

    finish_preparing(history.folder / "job.json", verify, print)
    return Manifest.model_validate_json((history.folder / START_FILE).read_text()).step


def test_on_several_nodes_a_resume_takes_effect_once_they_have_verified_it(history, capsys):
    history.run(7)
    (history.output.checkpoint(6) / "shard").write_bytes(b"x" * 1000)
    start_on_two_nodes(history)
    assert (finish_on_one_node(history), history.steps()) == (4, [1, 2, 3, 4])
    assert "step-6 is damaged (shard is not as it was saved)" in capsys.readouterr().out


def test_on_several_nodes_going_back_to_a_damaged_checkpoint_moves_nothing(history):
    history.run(7)
    (history.output.checkpoint(4) / "shard").unlink()
    start_on_two_nodes(history, "--from-step=4")
    before = history.files()
    with pytest.raises(JobError, match=r"step-4 is damaged: .*No such file.*; go back to another step"):
        finish_on_one_node(history)
    assert history.files() == before


def test_a_crash_during_the_verification_does_not_lose_from_step_and_a_later_one_does_not_repeat_it(history):
    history.run(7)
    start_on_two_nodes(history, "--from-step=4")
    start_on_two_nodes(history, "--from-step=4", "--restart")
    [later] = [folder for folder in store.saved_checkpoints(history.output) if folder.name == "step-6"]
    shutil.copytree(later, history.folder / "copy")
    assert finish_on_one_node(history) == 4
    shutil.copytree(history.folder / "copy", later)  # as if the job had reached it again
    start_on_two_nodes(history, "--from-step=4", "--restart")
    assert finish_on_one_node(history) == 6


def test_a_file_that_only_one_node_cannot_read_is_not_called_damaged(history):
    history.run(2)
    folder = history.output.checkpoint(2)
    with pytest.raises(JobError, match=r"^b cannot read .*step-2/shard as it was saved, but the head can"):
        confirm({"shard": "b"}, Manifest.read(folder), folder)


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
        ("rollout.top_k", 5),
        ("rollout.stop", ["</a>"]),
        ("algorithm.clip_high", 0.5),
        ("algorithm.policy_loss", "cispo"),
        ("data.prompt_suffix", "x"),
        ("model.dtype", "bfloat16"),
        ("model.config_overrides.rms_norm_eps", 0.01),
        ("rollout.generate_args.turns", 3),
    ],
)
def test_a_change_to_what_is_learnt_is_refused_unless_accepted(history, key, value):
    history.run(4)
    assert f"\n  {key}: " in history.refusal(changes={key: value})
    [accepted] = history.start("--accept-changes", changes={key: value}).accepted_changes
    assert accepted.startswith(f"after step 4, {key}: ")


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("key", ["dynamic_sampling", "overlong", "correction"])
def test_a_checkpoint_from_before_a_section_existed_had_it_at_its_default(history, key, overlap):
    history.keys["train.overlap"] = overlap
    history.run(4)
    path = history.output.checkpoint(4) / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["settings"] = {name: value for name, value in manifest["settings"].items() if key not in name}
    path.write_text(json.dumps(manifest))
    assert history.start().accepted_changes == []
    is_on_by_default = key == "correction" and overlap
    assert f"\n  algorithm.{key}" in history.refusal(changes={f"algorithm.{key}": not is_on_by_default})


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
        "train.fused_kernels": False,
        "env.X": "1",
        "checkpoint.keep": "all",
        "restarts": 1,
    }
    assert history.start(changes=changes | {"eval.data.x": "/x.jsonl", "train.max_tokens_per_device": 99}).step == 4


def evaluating(tokens):
    return {"eval": {"data": {"sums": "/sums.jsonl"}, "max_response_tokens": tokens}}


@pytest.mark.parametrize(("before", "after"), [(12, 100), (100, 200), (100, 12)])
def test_an_evaluations_length_may_change(history, before, after):
    history.run(4, changes=evaluating(before))
    assert history.start(changes=evaluating(after)).accepted_changes == []
    assert history.job.rollout.max_context_tokens == 64 + after
    assert "rollout.max_context_tokens: " in history.refusal(changes={"rollout.max_context_tokens": 500})


def test_a_hooks_context_does_not_move_with_an_evaluation_and_the_advice_keeps_it(history):
    history.keys["rollout.generate"] = "multi_agent"
    history.run(4, changes=evaluating(100))
    advice = history.refusal(changes=evaluating(200)).partition("to keep it, set ")[2]
    kept = {key: int(value) for key, value in re.findall(r"([\w.]+): (\d+)", advice)}
    assert kept["rollout.max_context_tokens"] == 164
    assert history.start(changes=evaluating(200) | kept).accepted_changes == []


@pytest.mark.parametrize(
    ("key", "value"), [("algorithm.kl_type", "k1"), ("train.samples_per_update", 8), ("train.overlap", True)]
)
def test_a_key_that_a_checkpoint_predates_had_its_default(history, key, value):
    history.run(4)
    path = history.output.checkpoint(4) / "manifest.json"
    manifest = json.loads(path.read_text())
    default = manifest["settings"].pop(key)
    path.write_text(json.dumps(manifest))
    assert history.start().accepted_changes == []
    assert f"{key}: {json.dumps(default)} -> {json.dumps(value)}" in history.refusal(changes={key: value})


@pytest.mark.parametrize("is_finished", [False, True])
def test_a_job_cannot_end_before_its_checkpoint(history, is_finished):
    history.run(4, is_finished, changes={"train.steps": 4})
    refusal = history.refusal("--accept-changes", changes={"train.steps": 2})
    assert "is of step 4, but train.steps ends the job at step 2" in refusal
    assert history.start("--fresh", changes={"train.steps": 2}).step == 0


def test_epochs_are_counted_before_a_resume(history):
    make_tokenizer().save_pretrained(history.folder / "model")
    (history.folder / "rows.jsonl").write_text(ROWS)  # 18 rows, and 4 in a step
    history.keys |= {"train.steps": None, "train.epochs": 2, "train.optimizer.schedule": "linear"}
    history.run(9, is_finished=True)
    assert "already finished" in history.verdict()
    assert "train.epochs ends the job at step 4" in history.refusal(changes={"train.epochs": 1})
    assert "the linear schedule now ends at step 13" in history.refusal(changes={"train.epochs": 3})


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
@pytest.mark.parametrize("steps", [8, 400])
def test_a_length_that_moves_the_learning_rate_is_a_change(history, schedule, steps):
    history.keys["train.optimizer.schedule"] = schedule
    history.run(6)
    assert history.start().accepted_changes == []
    assert "moves the learning rate at step 6 from 0.001 to " in history.refusal(changes={"train.steps": steps})
    [accepted] = history.start("--accept-changes", changes={"train.steps": steps}).accepted_changes
    assert accepted.startswith(f"after step 6, the {schedule} schedule now ends at step {steps}")
    assert storage.read_json(history.output.root / "status.json")["changes"] == [accepted]


def test_during_the_warm_up_the_length_is_still_free(history):
    history.keys |= {"train.optimizer.schedule": "linear", "train.optimizer.warmup_steps": 4}
    history.run(4)
    assert history.start(changes={"train.steps": 400}).accepted_changes == []


def test_a_stray_line_of_metrics_neither_stops_a_resume_nor_is_lost(history):
    history.run(3)
    history.output.metrics.write_text("a note\n" + history.output.metrics.read_text())
    assert history.start().step == 2
    assert history.output.metrics.read_text() == 'a note\n{"step": 1}\n{"step": 2}\n'


def test_the_final_model_holds_no_setting_and_a_change_is_still_seen(history):
    history.keys |= {"rollout.generate": "my.agent", "rollout.generate_args": {"door": "sesame"}}
    history.run(10, is_finished=True)
    assert not re.search("door|sesame|agent", (history.output.model / "manifest.json").read_text())
    assert "already finished" in history.verdict()
    assert '"sesame" -> "barley"' in history.refusal(changes={"rollout.generate_args": {"door": "barley"}})


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO])
def test_storage_that_stalls_briefly_damages_no_checkpoint(history, monkeypatch, code):
    history.run(4)
    stalled, real_open = set(), open

    def open_after_one_failure(path, *words, **options):
        if Path(path).is_relative_to(history.folder) and Path(path).name != "job.json" and path not in stalled:
            stalled.add(path)
            raise OSError(code, os.strerror(code))
        return real_open(path, *words, **options)

    monkeypatch.setattr("builtins.open", open_after_one_failure)
    assert history.start().step == 4
    append_metrics(history.output.metrics, {"step": 5})
    assert {history.output.checkpoint(4) / "shard", history.output.metrics} <= stalled
    assert history.steps() == [1, 2, 3, 4, 5]


def test_another_trainer_cannot_load_the_checkpoint(history):
    history.run(4)
    assert "saved by fsdp" in history.refusal("--accept-changes", changes={"train.backend": "megatron"})


def test_a_checkpoint_of_full_training_cannot_go_on_with_adapters(history):
    history.run(4)
    assert "fits only the train.lora" in history.refusal("--accept-changes", changes={"train.lora.rank": 4})


def test_a_finished_job_has_nothing_to_do_until_it_is_made_longer(history):
    history.run(10, is_finished=True)
    assert "already finished" in history.verdict()
    assert history.start(changes={"train.steps": 12}).step == 10


def test_a_job_killed_between_its_model_and_its_verdict_is_found_finished(history):
    history.run(10, is_finished=True)
    records.update_status(history.output.root, state="running")
    assert "already finished" in history.start().reason
    assert storage.read_json(history.output.root / "status.json")["state"] == "succeeded"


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
    move = "import pathlib, vime.runtime.system.results as e; e.move_aside(pathlib.Path('output'))"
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
        with pytest.raises(JobError, match="another start"):
            records.lock_output(history.output.root)
    assert not records.is_locked(history.output.root)


def test_a_superseded_attempt_writes_nothing(history):
    records.claim(history.output.root, "ours")
    journal = Journal(history.output, "ours", 0, 10)
    records.claim(history.output.root, "a later one")
    before = history.files()
    with pytest.raises(JobError, match="a later start has taken over"):
        journal.record({"step": 0}, [], 10)
    assert history.files() == before
