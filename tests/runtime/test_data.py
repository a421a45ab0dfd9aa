import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.models import make_tokenizer
from tests.support.rollouts import write_rows
from tests.support.specs import make_job
from vime.runtime.data import dataset
from vime.runtime.data.prompt_source import PromptSource, count_steps
from vime.runtime.data.rows import read_rows
from vime.runtime.system.errors import JobError
from vime.spec.models.inputs import Rows
from vime.spec.models.rewards import CustomReward

TOKENIZER, JOB = make_tokenizer(), make_job()
ROWS = [{"prompt": "1+1=", "label": 2}, {"prompt": "é\u20282+2=", "label": 4}]
ONE, TWO = (json.dumps(row, ensure_ascii=False) for row in ROWS)
USER = {"role": "user", "content": "1+1="}


def load(path, reward="last_number", first_rows=None, tokenizer=TOKENIZER, **settings):
    paths = tuple(map(str, path)) if isinstance(path, list) else str(path)
    data = JOB.data.model_copy(update={"path": paths} | settings)
    rows = Rows(**{name: getattr(data, name) for name in Rows.model_fields.keys() - {"reward"}}, reward=reward)
    return dataset.Dataset(JOB.model_copy(update={"data": data}), "data", rows, tokenizer, first_rows)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "rows.jsonl"


@pytest.mark.parametrize(
    "content",
    [
        f"{ONE}\n{TWO}".encode(),
        f"{ONE}\r\n\r\n  \r\n{TWO}\r\n".encode("utf-8-sig"),
        f"{ONE}\r{TWO}\r".encode(),
        f"{ONE}\r\n{TWO}\r\n".encode("utf-16"),
        f"{ONE}\n{TWO}\n".encode("utf-32"),
        f"{ONE}\n{TWO}\n".encode("utf-16-le"),
        f"[\n{ONE},\n{TWO},\n]\n".encode(),
        f"\ufeff{ONE}\n\ufeff{TWO}\n".encode(),
        f"{ONE},\n{TWO},\n".encode(),
        json.dumps(ROWS).encode("utf-8-sig"),
        json.dumps(ROWS, indent=2).encode("utf-16"),
        "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    ],
    ids=[
        *("plain", "windows", "cr", "powershell", "utf-32", "utf-16 without a mark", "array with a last comma"),
        *("joined", "commas", "array", "indented array", "jq"),
    ],
)
def test_files_are_read_however_they_were_saved(file, content):
    file.write_bytes(content)
    assert [(p.text, p.label) for p in load(file)] == [("u:1+1=\na:", 2), ("u:é\u20282+2=\na:", 4)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{ONE}\n\n{TWO[:-5]}".encode(), "row 3 is not valid JSON"),
        (f"{ONE}\n{TWO}{ONE}".encode(), "row 2 has text after its value"),
        (f"{ONE}\n[1]".encode(), "row 2 is not a JSON object"),
        (f"{ONE}\n{TWO}".encode("cp1252", "ignore"), "row 2 is not UTF-8"),
        (f"[{ONE}, {TWO}".encode(), "is truncated, after row 2"),
        (f"[{ONE}]\n[{TWO}]".encode(), "has text after its array"),
        (b'{"prompt": "a", "label": 1, "label": 2}', "row 1 cannot be read: the key 'label' appears twice"),
        (rb'{"prompt": "\ud83d", "label": 1}', "row 1: the prompt has half of a surrogate pair"),
        (b"\n", "holds no rows"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (b"PAR1 and no more", "truncated, damaged or not Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(file, content, message):
    file.write_bytes(content)
    with pytest.raises(JobError, match=f"rows.jsonl.*{message}"):
        load(file)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": None}, "has null for 'prompt'"),
        ({"prompt": " "}, "the prompt is empty"),
        ({"prompt": 12}, "neither text nor a list of messages"),
        ({"prompt": []}, "no message whose role is user"),
        ({"prompt": [{"from": "human", "value": "a"}]}, "needs a role and a content"),
        ({"prompt": [{"role": "System", "content": "a"}, USER]}, "has the role 'System'"),
        ({"prompt": [{"role": "user", "content": [{"image": "a.png"}]}]}, "only text can be used"),
        ({"prompt": [USER, {"role": "assistant", "content": "2"}]}, "would give the answer away"),
        ({"prompt": json.dumps([USER])[:-3]}, "looks like messages saved as text"),
        ({"label": ""}, "cannot be scored by last_number: the label '' is empty"),
        ({"label": float("nan")}, "not a finite number"),
    ],
)
def test_a_bad_row_is_refused_with_its_number(file, change, message):
    with pytest.raises(JobError, match=f"rows.jsonl, row 2.*{message}"):
        load(write_rows(file, [ROWS[0], ROWS[0] | change]))


def test_a_wrong_key_is_answered_with_the_columns(file):
    write_rows(file, [{"question": "a", "reward_model": {"ground_truth": "1"}}])
    message = "has no 'prompt', only 'question', 'reward_model.ground_truth'; set data.prompt_key"
    with pytest.raises(JobError, match=message):
        load(file)
    with pytest.raises(JobError, match=r"cannot read the data file .*missing.parquet: No such file"):
        load(file.with_name("missing.parquet"))


@pytest.mark.parametrize(
    "prompt",
    [
        "1+1=",
        [USER],
        json.dumps([USER]),
        str([USER]),
        [USER | {"content": [{"type": "text", "text": "1+1="}]}],
    ],
)
def test_every_form_of_a_prompt_gives_the_same_tokens(file, prompt):
    write_rows(file, [{"prompt": prompt, "label": 2}])
    data = load(file, prompt_suffix="?", chat_template={"opening": "so"})
    assert data[0].tokens == data[-1].tokens == TOKENIZER.encode("u:1+1=?\na:so")


def test_the_suffix_goes_to_the_last_user_message(file):
    write_rows(file, [{"prompt": [USER, {"role": "assistant", "content": "3"}, USER], "label": 2}])
    assert load(file, prompt_suffix="?")[0].text == "u:1+1=\na:3\nu:1+1=?\na:"
    with pytest.raises(JobError, match=r"holds messages, which need .*data\.chat_template: true"):
        load(file, chat_template=False)


def test_text_is_not_put_through_the_template_twice(file):
    (tokenizer := make_tokenizer()).add_tokens(["<|im_start|>"], special_tokens=True)
    write_rows(file, [{"prompt": "<|im_start|>u", "label": 2}])
    with pytest.raises(JobError, match="already has a chat template's markers"):
        load(file, tokenizer=tokenizer)
    assert load(file, tokenizer=tokenizer, chat_template=False)[0].text == "<|im_start|>u"


def test_parquet_and_json_lines_follow_each_other_with_nested_columns(file):
    rows = [{"prompt": [USER], "reward_model": {"ground_truth": [str(n)]}, "metadata": '{"a": 1}'} for n in range(3)]
    pq.write_table(pa.Table.from_pylist(rows), parquet := file.with_name("a.parquet"), row_group_size=2)
    write_rows(file, [{"prompt": "1+1=", "reward_model": '{"ground_truth": [0]}'}])
    data = load([parquet, file], label_key="reward_model.ground_truth.0")
    file.unlink()  # a running job no longer needs its files
    assert [(p.label, p.metadata) for p in data] == [
        ("0", {"a": 1}),
        ("1", {"a": 1}),
        ("2", {"a": 1}),
        (0, {}),
    ]
    assert [p.origin for p in data][2:] == [f"{parquet}, row 3", f"{file}, row 1"]
    assert {p.text for p in data} == {"u:1+1=\na:"}


def test_a_users_reward_needs_no_label_unless_one_was_named(file):
    write_rows(file, [{"prompt": "a"}])
    assert load(file, CustomReward(function="my.score"))[0].label is None
    for reward, key in [(CustomReward(function="my.score"), "answer"), ("math", "label")]:
        with pytest.raises(JobError, match=f"has no '{key}'"):
            load(file, reward, label_key=key)


def test_long_rows_are_dropped_aloud(file, caplog):
    write_rows(file, [{"prompt": "a" * n, "label": n} for n in (4, 6, 5)])
    assert [p.label for p in load(file, max_prompt_tokens=10)] == [4, 5]
    assert "dropped 1 of 3 rows" in caplog.text and "row 2, with 11" in caplog.text
    with pytest.raises(JobError, match="No row is left"):
        load(file, max_prompt_tokens=3)


def test_a_quick_check_reads_only_the_first_rows(file):
    file.write_text(f"{ONE}\n{TWO}\nnot json")
    assert len(load([file, file], first_rows=2)) == 4


def test_many_rows_take_little_memory_and_report_progress(file, monkeypatch):
    write_rows(file, [{"prompt": f"{n:040}", "label": n} for n in range(8192)])
    monkeypatch.setattr(dataset, "report_progress", (reports := []).append)
    load(file, first_rows=1)
    tracemalloc.start()
    data = load(file)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 40 * len(data) and peak < 2 << 20  # the rows as objects would take 4 MiB
    assert (len(data), data[8191].label, len(reports)) == (8192, 8191, 17)


class Numbers(list):
    rows = None


def order(changes, num_rows, steps):
    source = PromptSource(make_job(changes), [Numbers(range(num_rows))])
    return [source.draw() for _ in range(steps * 4)]


def test_each_epoch_takes_every_row_once_in_an_order_that_the_seed_fixes():
    rows = order({}, 10, 5)
    assert rows == [3, 8, 6, 4, 9, 1, 5, 2, 0, 7, 3, 9, 7, 6, 4, 1, 8, 2, 5, 0]
    assert sorted(rows[:10]) == sorted(rows[10:]) == list(range(10))
    assert order({"seed": 1}, 10, 5) != rows
    assert order({"data.shuffle": False}, 6, 2) == [0, 1, 2, 3, 4, 5, 0, 1]


def test_epochs_become_whole_steps():
    job = make_job({"train": {"epochs": 3}})
    assert count_steps(job, 10) == 7
    with pytest.raises(JobError, match="3 usable rows, and a step takes 4"):
        count_steps(job, 3)


@pytest.mark.parametrize("narrow", [pa.float16(), pa.float32()])
def test_a_narrow_float_is_the_decimal_that_was_saved(tmp_path, narrow):
    def table(kind):
        flat = pa.array([0.1, None, 32768.0, 1e4]).cast(kind)
        lists = pa.ListArray.from_arrays(range(5), flat)
        nested = pa.StructArray.from_arrays([lists, pa.array([0.1 + 0.2] * 4)], ["truth", "wide"])
        return pa.table({"flat": flat, "nested": nested, "map": pa.MapArray.from_arrays(range(5), ["a"] * 4, flat)})

    pq.write_table(table(narrow), path := tmp_path / "rows.parquet")
    assert [row.columns for row in read_rows(str(path))] == table(pa.float64()).to_pylist(maps_as_pydicts="strict")
