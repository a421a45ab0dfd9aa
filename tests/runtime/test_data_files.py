"""Data as people have it: every format gives the same rows, and folders and patterns give the right files."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.runtime.test_data import load
from tests.support.rollouts import write_rows
from vime.runtime.data.files import data_files
from vime.runtime.data.rows import read_rows
from vime.runtime.system.errors import JobError

ROWS = [{"prompt": 'say "é",\tthen;\nstop', "label": "007"}, {"prompt": "NA", "label": "1e3"}]


def as_csv(encoding="utf-8", **dialect):
    writer = csv.DictWriter(text := io.StringIO(), ROWS[0], **dialect)
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue().encode(encoding)


def as_arrow(new_writer=pa.ipc.new_stream, rows=ROWS):
    table = pa.Table.from_pylist(rows)
    with new_writer(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=1)
    return sink.getvalue()


LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
FILES = {
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "lines.json": LINES,
    "rows.jsonl.gz": gzip.compress(LINES),
    "two-members.jsonl.gz": b"".join(map(gzip.compress, LINES.splitlines(keepends=True))),
    "array.json.gz": gzip.compress(json.dumps(ROWS).encode("utf-16")),
    "rows.csv": as_csv(),
    "ROWS.CSV.GZ": gzip.compress(as_csv()),
    "excel.csv": as_csv("utf-8-sig", lineterminator="\n").replace(b"\n", b"\r\n") + b",\r\n",
    "european.csv": as_csv(delimiter=";"),
    "index.csv": b',prompt, label\n0,"say ""\xc3\xa9"",\tthen;\nstop",007\n\n1,NA,1e3',
    "stated.csv": b"sep=|\r\n" + as_csv(delimiter="|"),
    "typed.csv": as_csv().replace(b",label", b", label").replace(b",007", b", 007"),
    "rows.tsv": as_csv(delimiter="\t"),
    "unicode-text.tsv": as_csv("utf-16", delimiter="\t"),
    "stream.arrow": as_arrow(),
    "file.arrow": as_arrow(pa.ipc.new_file),
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_rows(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert [row.columns for row in read_rows(str(tmp_path / name))] == ROWS


BAD_FILES = {
    "comma.csv": (b"prompt,label\na,1\n1,000 + 1?,2\n", "row 3 has 3 values for 2 columns; put a value"),
    "short.csv": (b"prompt,label\na\n", "row 2 has 1 values for 2 columns"),
    "trailing.csv": (b"prompt,label,\n1,000,2\n", "row 2 has a value beyond its last named column"),
    "open.csv": (b'prompt,label\na,1\n"b,2\nc,3\n', r"row 3 cannot be read \(unexpected end"),
    "quote.tsv": (b'prompt\tlabel\n"a" he said\t1\n', "row 2 cannot be read"),
    "twice.csv": (b"label,prompt,label\n1,a,2\n", "has the column 'label' twice"),
    "header.csv": (b"prompt,label\n", "holds no rows"),
    "latin.csv": ("prompt,label\na,1\né,2\n".encode("cp1252"), "row 3 is not UTF-8"),
    "cut.jsonl.gz": (gzip.compress(LINES)[:-9], "is truncated or damaged"),
    "cut.arrow": (as_arrow()[:-8], "is truncated, damaged or not Arrow after row 2"),
    "text.arrow": (LINES, "not Arrow"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_with_its_name_row_and_cause(tmp_path, name):
    (tmp_path / name).write_bytes(BAD_FILES[name][0])
    with pytest.raises(JobError, match=f"{name}.*{BAD_FILES[name][1]}"):
        list(read_rows(str(tmp_path / name)))


@pytest.fixture
def listed(tmp_path):
    def list_files(path, *names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(name.partition(".")[0])
        return [file.removeprefix(f"{tmp_path}/") for file in data_files(f"{tmp_path}/{path}")]

    return list_files


def test_a_folder_gives_its_shards_in_the_order_of_their_numbers(listed):
    others = ["README.md", "_SUCCESS", ".part-1.parquet.crc", ".cache/x.parquet", "dataset_info.json"]
    shards = ["part-2.parquet", "part-10.parquet", "year=2024/part-1.parquet"]
    assert listed("", *others, *reversed(shards)) == shards


@pytest.mark.parametrize(
    ("names", "problem", "pattern", "chosen"),
    [
        (["data/test-0.parquet", "data/train-0.parquet"], "splits test and train", "**/*train*.parquet", 1),
        (["train/0.jsonl", "validation/0.jsonl"], "splits train and validation", "**/*train*/**/*.jsonl", 0),
        (["rows.jsonl", "rows.jsonl.gz"], "has rows.jsonl.gz beside its .jsonl files", "**/*.jsonl", 0),
        (["0.jsonl", "b.jsonl.zst"], "has b.jsonl.zst beside its .jsonl files", "**/*.jsonl", 0),
        (["a-metadata.json", "the-rows-themselves.csv"], "has a-metadata.json beside its .csv", "**/*.csv", 1),
    ],
)
def test_an_ambiguous_folder_is_refused_with_a_pattern_that_works(listed, tmp_path, names, problem, pattern, chosen):
    with pytest.raises(JobError, match=problem) as refusal:
        listed("", *names)
    assert str(refusal.value).endswith(f"{tmp_path}/{pattern}")
    assert listed(pattern) == [names[chosen]]


def test_a_pattern_matches_each_file_once_and_a_real_name_is_no_pattern(listed):
    assert listed("**", "a/1.jsonl", "a/license_qa.jsonl", "_temporary/2.jsonl") == ["a/1.jsonl", "a/license_qa.jsonl"]
    assert listed("rows[1].jsonl", "rows[1].jsonl", "rows1.jsonl") == ["rows[1].jsonl"]
    with pytest.raises(JobError, match=r"no file matches .*\*\.parquet"):
        listed("*.parquet")


def test_a_saved_hugging_face_dataset_is_read_without_its_caches(tmp_path):
    (train := tmp_path / "train").mkdir()
    names = [f"data-0000{at}-of-00002.arrow" for at in range(2)]
    for name, row in zip([*names, "cache-1f.arrow"], [*ROWS, ROWS[0]], strict=True):
        (train / name).write_bytes(as_arrow(rows=[row]))
    (train / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    assert [prompt.row for prompt in load(train, "exact")] == ROWS
    with pytest.raises(JobError, match=f"holds the splits train, test; name one, such as {train}"):
        load(tmp_path)


@pytest.mark.parametrize(
    "columns",
    [
        {"images": [{"bytes": b"\x89PNG", "path": None}]},
        {"image": {"bytes": None, "path": "7"}},
        {"image_1": "figures/7.PNG"},
        {"videos": ["clip"]},
        {"image_url": "https://images.example/i/123"},
        {"img": "a.jpg"},
        {"image_base64": "iVBORw0KGgo"},
        {"image": "data:image/png;base64,AAAA"},
    ],
)
def test_a_row_with_an_image_is_refused_by_name(tmp_path, columns):
    [name] = columns
    rows = [{"prompt": "1+1=", "label": 2, name: None}, {"prompt": "<image> 1+1=", "label": 2, **columns}]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "rows.parquet")
    with pytest.raises(JobError, match=f"row 2 has '{name}', but vime trains on text alone"):
        load(path)


def test_an_empty_column_of_images_and_a_containers_image_are_text_rows(tmp_path):
    row = {"prompt": "1+1=", "label": 2, "images": [], "image": "python:3.11", "videos": "[]"}
    assert load(write_rows(tmp_path / "rows.jsonl", [row]))[0].row == row
