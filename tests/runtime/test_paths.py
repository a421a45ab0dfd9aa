"""A hook that changes the working folder changes no path of the job."""

import os
import sys

import pytest

from tests.support.models import make_tokenizer
from tests.support.rollouts import ROWS, write_rows
from tests.support.specs import make_job
from vime.runtime.driver.inputs import Inputs
from vime.spec.planning.paths import node_paths, with_absolute_paths

RELATIVE = {
    "output_root": "runs",
    "model.path": "./model",
    "data.path": ["rows.jsonl", "more/../rows.jsonl"],
    "eval": {"data": {"a.b": "rows.jsonl"}},
    "python_path": ["hooks"],
}


@pytest.fixture(autouse=True)
def start_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_every_path_that_lint_knows_is_made_absolute(tmp_path):
    more = {"model.reference": "./old", "model.chat_template": "chat.jinja", "tracking.tensorboard.path": "events"}
    job = make_job(RELATIVE | more)
    absolute = with_absolute_paths(job)
    assert [path for _, path in node_paths(absolute)] == [str(tmp_path / path) for _, path in node_paths(job)]
    assert absolute.model.weights == str(tmp_path / "model")
    assert absolute.model.chat_template == str(tmp_path / "chat.jinja")


def test_a_hub_id_is_no_path():
    assert with_absolute_paths(make_job({"model.path": "Qwen/Qwen3-4B"})).model.path == "Qwen/Qwen3-4B"


def test_inputs_load_after_a_hook_has_moved_as_it_was_imported(tmp_path):
    for name in ("hooks", "more"):
        (tmp_path / name).mkdir()
    (tmp_path / "hooks/moving.py").write_text("import os\nos.chdir('hooks')\nscore = max")
    make_tokenizer().save_pretrained(tmp_path / "model")
    write_rows(tmp_path / "rows.jsonl", ROWS)
    inputs = Inputs.load(make_job(RELATIVE | {"reward": {"function": "moving.score"}}))
    assert (inputs.source.num_rows, len(inputs.eval_sets["a.b"])) == (2 * len(ROWS), len(ROWS))
    assert os.getcwd() == str(tmp_path / "hooks")  # the hook keeps the folder that it chose
