"""Mixed data: each source's share, order, columns and reward, and an exact resume."""

from collections import Counter

import pytest

from tests.support.loop import LoopJob, learnt, stopping_at
from tests.support.models import make_model
from tests.support.rollouts import write_rows
from vime.runtime.data.mixture import source_at
from vime.runtime.system.errors import JobError


@pytest.mark.parametrize("weights", [[1], [3, 1], [0.1, 0.2, 0.7], [1e-3, 1, 1, 250], [7, 7, 7], [1e9, 3e9]])
def test_every_stretch_has_each_sources_share_and_no_draw_is_skipped(weights):
    counts = Counter()
    for position in range(1500):
        source, num_drawn = source_at(position, weights)
        assert num_drawn == counts[source]
        counts[source] += 1
        assert all(abs(counts[at] - (position + 1) * weight / sum(weights)) < 1.5 for at, weight in enumerate(weights))


def test_a_far_position_follows_its_neighbour():
    draws = [source_at(10**12 + offset, [3, 1]) for offset in range(4)]
    assert sorted(draws) == [(0, 75 * 10**10 + at) for at in range(3)] + [(1, 25 * 10**10)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def job(model, tmp_path):
    write_rows(tmp_path / "math.jsonl", [{"prompt": f"{n}+1=", "label": n} for n in range(6)])
    write_rows(tmp_path / "code.jsonl", [{"task": f"{n}+1=", "answer": n} for n in range(10, 13)])

    def make(weights=(3, 1), changes=None, name="job", order=1):
        math = {"path": str(tmp_path / "math.jsonl"), "weight": weights[0]}
        code = {"path": str(tmp_path / "c*.jsonl"), "weight": weights[1], "prompt_key": "task", "label_key": "answer"}
        sources = dict([("math", math), ("code", code | {"prompt_suffix": " go", "reward": "exact"})][::order])
        keys = {"data.path": None, "data.sources": sources, "data.shuffle": True, "rollout.prompts_per_step": 4}
        (folder := tmp_path / name).mkdir(exist_ok=True)
        return LoopJob(
            model, folder, keys | (changes or {}), lambda sample: (sample.source == "math") + sample.index % 2
        )

    return make


def drawn(run, count):
    source = run.inputs.source.starting_at(0)
    return [source.draw() for _ in range(count)]


def test_a_source_has_its_own_columns_suffix_and_reward(job):
    kinds = {(p.source, p.text[p.text.index("+") :], p.reward, *p.row) for p in drawn(job(), 8)}
    assert kinds == {
        ("math", "+1=\na:", "last_number", "prompt", "label"),
        ("code", "+1= go\na:", "exact", "task", "answer"),
    }


def test_each_source_gives_all_its_rows_before_any_again_in_a_seeded_order(job):
    def labels(run):
        return [prompt.label for prompt in drawn(run, 24)]

    math = [label for label in labels(job()) if label < 10]
    assert [sorted(math[at : at + 6]) for at in (0, 6, 12)] == [list(range(6))] * 3 and math[:6] != math[6:12]
    assert labels(job()) == labels(job(order=-1)) != labels(job(changes={"seed": 1}))


def test_without_weights_an_epoch_has_every_row_once(job):
    run = job((None, None), {"train.steps": None, "train.epochs": 2})
    assert sorted(prompt.label for prompt in drawn(run, 9)) == [*range(6), 10, 11, 12]
    assert run.inputs.source.num_steps() == 2 * 9 // 4


def test_each_source_has_its_share_and_reward_as_metrics(job):
    (run := job()).start()
    expected = {"math/share": 0.75, "math/reward": 1.5, "code/share": 0.25, "code/reward": 0.5}
    assert all({name: line[f"source/{name}"] for name in expected} == expected for line in run.metrics)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_resume_is_exact(job, overlap):
    keys = {"train.overlap": overlap}
    (unbroken := job(changes=keys, name="unbroken")).start()
    assert job(changes=keys).start(stopping_at("train", 3)).state == "stopped"
    (resumed := job(changes=keys, order=-1)).start()
    assert learnt(resumed) == learnt(unbroken)


def test_a_resume_notices_another_weight_and_a_new_shard(job, tmp_path):
    job().start(stopping_at("train", 3))
    with pytest.raises(JobError, match=r"data\.sources\.code\.weight: 1\.0 -> 2\.0"):
        job((3, 2)).start()
    write_rows(tmp_path / "code-2.jsonl", [{"task": "13+1=", "answer": 13}])
    with pytest.raises(JobError, match=r"data\.sources\.code\.path: "):
        job().start()
