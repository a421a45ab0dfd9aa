"""What a run keeps: every sample, an evaluation's figures, the best checkpoint, and the steps after a rewind."""

import json
import shutil
import sys
import threading
from itertools import combinations
from pathlib import Path
from statistics import fmean

import pyarrow.parquet as pq
import pytest
import yaml

from tests.support.loop import FIRST_TOKEN, ROWS, LoopJob, learnt, stopping_at
from tests.support.models import make_model, make_tokenizer
from tests.support.rollouts import write_rows
from vime.cli.main import main
from vime.runtime.driver import archive
from vime.runtime.output import rollouts
from vime.runtime.rollout.metrics import pass_at
from vime.runtime.system.errors import JobError

SAVING = {"save_rollouts": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def job(model, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def make(changes=None, name="job", **options):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        return LoopJob(model, folder, changes, **options)

    return make


@pytest.fixture
def held(tmp_path):
    return str(write_rows(tmp_path / "held.jsonl", [{"prompt": f"{n}+1=", "label": n} for n in range(50, 53)]))


def saved(run, step, eval_set=None):
    return pq.read_table(run.output.rollouts_of(step, eval_set)).to_pylist()


def files(folder):
    return sorted(path.name for path in folder.iterdir())


def test_every_sample_is_saved_with_its_row_tokens_rewards_and_advantage(job, monkeypatch):
    monkeypatch.setattr(rollouts, "ROW_GROUP_BYTES", 2000)
    keys = SAVING | {"rollout.prompts_per_step": 40, "train.steps": 2, "algorithm.advantage": "centered"}
    (run := job(keys, reward=lambda sample: {"reward": sample.index % 2, "size": sample.label})).start()
    rows, tokenizer = saved(run, 2), make_tokenizer()
    assert [(row["group_index"], row["index"]) for row in rows] == [(index // 2, index) for index in range(80)]
    assert rows[-1] == {
        "step": 2,
        "group_index": 39,
        "index": 79,
        "is_evaluation": False,
        "source": "data",
        "origin": f"{run.compiled.job.data.path}, row 40",
        "prompt": "u:39+1=\na:",
        "response": tokenizer.decode([FIRST_TOKEN + 1] * 3),
        "label": "39",
        "label_is_json": True,
        "status": "truncated",
        "reward": 1,
        "reward_parts": '{"size": 39.0}',
        "reward_error": None,
        "conversation": None,
        "branch_cause": None,
        "counts": '{"turns": 1}',
        "advantage": 0.5,
        "trained": True,
        "weights_version": 1,
        "row": json.dumps(ROWS[39]),
        "messages": '[{"role": "user", "content": "39+1="}]',
        "metadata": "{}",
        "response_length": 3,
        "tokens": [*tokenizer.encode("u:39+1=\na:"), *[FIRST_TOKEN + 1] * 3],
        "loss_mask": [1, 1, 1],
    }
    line = run.metrics[-1]
    assert line["tokens_per_second"] == pytest.approx(80 * 3 / line["step_seconds"], rel=0.01)


def test_filtered_groups_are_saved_as_not_trained(job):
    keys = SAVING | {"algorithm.dynamic_sampling": True, "train.steps": 1}
    (run := job(keys, reward=lambda sample: sample.label % 2 and sample.index % 2)).start()
    assert [(row["trained"], row["advantage"] is None) for row in saved(run, 1)[::2]] == [
        (False, True),
        (True, False),
    ] * 2


def test_a_masked_response_is_saved_as_not_trained(job):
    def reward(sample):
        sample.status = sample.Status.TRUNCATED if sample.index % 2 else sample.Status.COMPLETED
        return sample.index

    (run := job(SAVING | {"train.steps": 1, "algorithm.overlong": {"mask": True}}, reward=reward)).start()
    assert [row["trained"] for row in saved(run, 1)] == [True, False] * 2


def test_large_rows_are_held_once_for_a_group_and_written_a_few_at_a_time(job, tmp_path, monkeypatch):
    rows = [row | {"tests": "x" * 100_000} for row in ROWS[:2]]
    monkeypatch.setattr(rollouts, "ROW_GROUP_BYTES", 150_000)
    monkeypatch.setattr(
        archive, "write_rollouts", lambda *a, **k: (held.extend(a[2]), rollouts.write_rollouts(*a, **k))
    )
    held, keys = [], SAVING | {"train.steps": 1, "data.path": write_rows(tmp_path / "large.jsonl", rows)}
    (run := job(keys)).start()
    assert all(first.context["row"] is second.context["row"] for [first], [second] in held) and len(held) == 2
    assert pq.ParquetFile(run.output.rollouts_of(1)).num_row_groups == 2


def test_a_resume_sets_aside_the_files_of_steps_that_it_makes_again(job):
    async def crash(cluster, *event):
        if event == ("train", 4):
            raise JobError("a crash")

    with pytest.raises(JobError, match="a crash"):
        job(SAVING).start(crash)
    (run := job(SAVING | {"train.steps": 3})).start()
    assert sorted(step for _, step in run.output.saved_rollouts()) == [1, 2, 3]
    assert files(run.output.rollouts / "superseded") == ["step-3.parquet", "step-4.parquet"]


def test_what_a_hook_leaves_on_a_sample_is_saved_as_text(job):
    def reward(sample):
        sample.response, sample.label = "half an emoji \ud83d", {1, 2}
        sample.metadata |= {"lock": threading.Lock()} if sample.index else {"itself": sample.metadata}
        return sample.index

    (run := job(SAVING | {"train.steps": 1}, reward=reward)).start()
    first, second, *_ = saved(run, 1)
    assert (first["response"], first["label"]) == ("half an emoji \\ud83d", '"{1, 2}"')
    assert "itself" in first["metadata"] and "lock" in json.loads(second["metadata"])


def test_a_secret_that_a_hook_leaves_on_a_sample_is_not_saved(job, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", secret := "made-up-key")

    def reward(sample):
        sample.metadata["headers"] = f"Bearer {secret}"
        return sample.index

    keys = SAVING | {"secrets": ["JUDGE_KEY"], "train.overlap": True}
    (run := job(keys, reward=reward)).start(stopping_at("train", 2))
    for text in (saved(run, 1)[0]["metadata"], (run.output.checkpoint(2) / "next-step.jsonl").read_text()):
        assert "Bearer ***" in text and secret not in text


@pytest.mark.parametrize("overlap", [False, True])
def test_a_resumed_run_saves_what_an_unbroken_one_does(job, overlap):
    keys, reward = SAVING | {"train.overlap": overlap}, lambda sample: {"reward": sample.index % 2, "part": 1}
    (run := job(keys, reward=reward)).start()
    unbroken = [saved(run, step) for step in range(1, 7)]
    job(keys, reward=reward).start(stopping_at("train", 3), flags=["--fresh"])
    job(keys, reward=reward).start()
    assert [saved(run, step) for step in range(1, 7)] == unbroken


def test_every_chooses_the_steps_and_false_saves_none(job, held):
    (run := job({"save_rollouts": {"every": 4}, "eval": {"data": {"a-1": held}, "every": 5}})).start()
    assert sorted(run.output.saved_rollouts(), key=str) == [("a-1", 0), ("a-1", 5), ("a-1", 6), (None, 4), (None, 6)]
    (run := job({"eval": {"data": {"a": held}}}, "none")).start()
    assert not run.output.rollouts.exists()


def test_the_step_that_fails_in_training_is_saved(job):
    async def on(cluster, *event):
        if event == ("train", 2):
            raise JobError("the update is not finite")

    with pytest.raises(JobError, match="not finite"):
        (run := job(SAVING)).start(on)
    assert files(run.output.rollouts) == ["step-1.parquet", "step-2.parquet"]


def test_a_step_is_written_while_the_next_generates(job, monkeypatch):
    has_generated, write = threading.Event(), archive.write_rollouts
    monkeypatch.setattr(archive, "write_rollouts", lambda *a, **k: has_generated.wait(60) and write(*a, **k))

    async def on(cluster, *event):
        if event[:2] == ("score", 3):
            assert not run.output.saved_rollouts()
            has_generated.set()

    (run := job(SAVING | {"train.steps": 2})).start(on)
    assert files(run.output.rollouts) == ["step-1.parquet", "step-2.parquet"]


def test_saving_pauses_while_the_disk_has_no_room_for_two_checkpoints(job, model, monkeypatch, caplog):
    weights = (model / "model.safetensors").stat().st_size  # in float32, so a checkpoint is three times that
    free, usage = iter([7, 5, 5, 7, 7, 7]), shutil.disk_usage(model)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=next(free) * weights))
    assert (run := job(SAVING)).start().state == "succeeded"
    assert sorted(step for _, step in run.output.saved_rollouts()) == [1, 4, 5, 6]
    assert (
        caplog.text.count("step-2.parquet on, until this is fixed: the disk has") == caplog.text.count("not saved") == 1
    )


RESCORING = """
def score(args, sample):
    assert sample.label == sample.row["label"] and sample.messages[0]["content"] == sample.row["prompt"]
    assert sample.tokens[-sample.response_length :] == [sample.tokens[-1]] * 3 and sample.loss_mask == [1, 1, 1]
    return {"reward": sample.index % 2 + (sample.label == 1), "label": sample.label}
"""


def test_vime_score_tries_another_reward_on_the_saved_samples(job, held, tmp_path, capsys):
    (run := job(SAVING | {"train.steps": 1, "eval": {"data": {"held": held}}})).start()
    (tmp_path / "rescoring.py").write_text(RESCORING)
    spec = json.loads(run.compiled.to_json())["job"] | {"python_path": [str(tmp_path)]}
    spec["reward"], spec["eval"]["data"]["held"]["reward"] = {"function": "rescoring.score"}, "exact"
    Path(path := str(tmp_path / "job.yaml")).write_text(yaml.safe_dump(spec))
    assert main(["score", path, str(run.output.rollouts_of(1))]) == 0
    printed = capsys.readouterr().out
    assert (
        "row 3: 0 -> 1" in printed and "reward 1.000 over 4 rows; label 0.500; saved mean 0.500, 2 changed" in printed
    )
    assert (
        main(["score", path, "--format", "json", *map(str, map(run.output.rollouts_of, (1, 1), (None, "held")))]) == 0
    )
    assert json.loads(capsys.readouterr().out)[3:] == [{"reward": 2, "label": 1}, *[{"reward": 0}] * 3]


@pytest.mark.parametrize("size", range(1, 9))
def test_pass_at_k_equals_an_enumeration_of_subsets(size):
    for num_correct in range(size + 1):
        samples = [True] * num_correct + [False] * (size - num_correct)
        for k in range(1, size + 1):
            assert pass_at(k, size, num_correct) == pytest.approx(fmean(map(any, combinations(samples, k))), abs=1e-12)


def test_a_set_has_its_own_suffix_and_sampling_and_reports_pass_at_k_and_its_rows(job, held):
    def reward(sample):  # the three rows have 0, 1 and 2 of their samples right
        return {"reward": 1 if sample.index % 3 < sample.label - 50 else 0.5, "has_suffix": "go" in sample.prompt}

    own = {"path": held, "samples_per_prompt": 3, "max_response_tokens": 5, "prompt_suffix": " go"}
    (run := job(SAVING | {"train.steps": 1, "eval.data": {"own": own, "plain": held}}, reward=reward)).start()
    expected = {"": 2 / 3, "/pass@1": 1 / 3, "/pass@2": 5 / 9, "/pass@3": 2 / 3, "/rows": 3, "/truncated": 1}
    found = {name.removeprefix("eval/own"): value for name, value in run.metrics[0].items() if "eval/own" in name}
    assert found == pytest.approx(expected | {"/reward/has_suffix": 1})
    assert run.metrics[0]["eval/plain/reward/has_suffix"] == 0
    lengths = {name: [row["response_length"] for row in saved(run, 1, name)] for name in ("own", "plain")}
    assert lengths == {"own": [5] * 9, "plain": [3] * 3}


def test_a_job_of_no_steps_only_evaluates_and_reads_no_training_data(job, held):
    keys = SAVING | {"train.steps": 0, "data.path": "/absent.jsonl", "placement": "colocated"}
    run = job(keys | {"eval": {"data": {"held": held}, "at_start": False}})
    assert run.compiled.layout.trainer == () and len(run.compiled.layout.engines) == 2
    assert run.start().state == "succeeded"
    assert {name for name, *_ in run.cluster.events} == {"token", "score"}
    assert [(line["step"], line["eval/held/rows"]) for line in run.metrics] == [(0, 3)]
    assert files(run.output.rollouts) == ["eval-held-step-0.parquet"] and not run.output.model.exists()


def test_an_evaluation_leaves_a_training_runs_output_alone(job, held):
    job().start(stopping_at("train", 1))
    with pytest.raises(JobError, match=r"holds a training run, .* give it another name"):
        job({"train.steps": 0, "eval.data": {"held": held}}).start()


def by_version(scores):
    """A reward under which an evaluation of step N scores scores[N]."""
    return lambda sample: scores[sample.tokens[-1] - FIRST_TOKEN] if sample.source == "held" else sample.index % 2


@pytest.mark.parametrize("stop", [None, 3, 4])
@pytest.mark.parametrize(
    ("scores", "kept"),
    [([9, 1, 2, 5, 3, 5, 4], [3, 6]), ([0, 5, 4, 3, 2, 1, 0], [1, 6]), ([0, 1, 2, 3, 4, 5, 6], [6])],
)
def test_the_best_step_is_kept_even_if_no_checkpoint_was_due(job, held, scores, kept, stop):
    keys = {"checkpoint": {"every": 2, "keep": 1, "best": "eval/held"}, "eval": {"data": {"held": held}, "every": 1}}
    run = job(keys, reward=by_version(scores))
    if stop:
        assert run.start(stopping_at("train", stop)).state == "stopped"
    run.start()
    assert run.checkpoints == kept
    assert len(json.loads((run.output.checkpoint(kept[0]) / "weights.json").read_text())) == kept[0]


@pytest.mark.parametrize(("keep", "kept"), [(2, [3, 5, 6]), ("all", [3, 5, 6]), (1, [5, 6])])
def test_a_beaten_best_goes_and_takes_no_scheduled_checkpoints_place(job, held, keep, kept):
    keys = {"checkpoint": {"every": 3, "keep": keep, "best": "eval/held"}, "eval": {"data": {"held": held}, "every": 1}}
    (run := job(keys, reward=by_version([0, 1, 2, 3, 4, 5, 0]))).start()
    assert run.checkpoints == kept


def test_scores_of_another_evaluation_set_are_not_compared(job, held, caplog):
    keys = {"checkpoint": {"every": 6, "keep": 1, "best": "eval/held"}, "eval": {"data": {"held": held}, "every": 1}}
    reward = by_version([0, 9, 8, 1, 3, 2, 1])
    job(keys | {"train.steps": 2}, reward=reward).start()
    write_rows(Path(held), [{"prompt": "60+1=", "label": 60}])
    (run := job(keys, reward=reward)).start()
    assert run.checkpoints == [4, 6] and "checkpoint.best starts anew" in caplog.text


def test_a_misspelt_part_as_the_best_metric_gives_one_warning(job, caplog):
    job({"checkpoint.best": "reward/acc"}, reward=lambda sample: {"reward": sample.index, "accuracy": 1}).start()
    assert caplog.text.count("checkpoint.best is reward/acc, but the reward has reported reward/accuracy") == 1


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("overlap", [False, True])
def test_going_back_moves_later_results_aside_and_repeats_the_run(job, held, overlap):
    keys = SAVING | {"checkpoint.keep": "all", "eval": {"data": {"held": held}, "every": 2}, "train.overlap": overlap}
    (run := job(keys)).start()
    before, unbroken = contents(run.output.root), learnt(run)
    run.start(flags=["--from-step=2"])
    assert learnt(run) == unbroken and run.cluster.named("train")[0] == ("train", 3)
    aside, now = contents(run.output.root / "previous"), contents(run.output.root)
    lost = [name for name, data in before.items() if data not in (aside.get(name), now.get(name))]
    assert set(lost) <= {"status.json"}
    assert files(run.output.root / "previous/checkpoints") == ["step-4", "step-6"]
    assert {"model/weights.json", "metrics.jsonl", "rollouts/eval-held-step-4.parquet"} < aside.keys()
    assert not {"rollouts/step-2.parquet", "samples/step-2.jsonl"} & aside.keys()


def test_a_restart_after_going_back_does_not_go_back_again(job):
    (run := job({"checkpoint.keep": "all"})).start()
    run.start(stopping_at("train", 4), flags=["--from-step=2"])
    run.start(flags=["--from-step=2", "--restart"])
    assert run.cluster.named("train")[0] == ("train", 5)


def test_a_slurm_job_goes_back_once_however_often_it_is_requeued(job):
    job({"checkpoint.keep": "all", "train.steps": 4}).start()
    (run := job({"checkpoint.keep": "all"})).start()
    for slurm_job, first_step in ((7, 3), (7, 4), (8, 3)):
        run.start(stopping_at("train", first_step), flags=["--from-step=2", f"--slurm-job={slurm_job}"])
        assert run.cluster.named("train") == [("train", first_step)]
    assert (run.output.root / "previous/model-step-4").is_dir()


@pytest.mark.parametrize(
    ("flags", "changes", "problem"),
    [
        (["--from-step=3"], {}, "has no checkpoint of step 3; use one of 4, 6, or start over with --fresh"),
        (["--from-step=4", "--fresh"], {}, "leave one out"),
        (["--from-step=4"], {"train.optimizer.lr": 1e-4}, "resume anyway with --accept-changes"),
    ],
)
def test_a_refused_rewind_changes_nothing(job, flags, changes, problem):
    (run := job()).start()
    before = contents(run.output.root)
    with pytest.raises(JobError, match=problem):
        job(changes).start(flags=flags)
    assert contents(run.output.root) == before
