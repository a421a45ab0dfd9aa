"""`vime export`, on the checkpoints of the first release."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.models import edit_json
from vime.cli.main import main
from vime.runtime.models.loading import load_model

JOBS = Path(__file__).parents[1] / "stored/52ffd45/jobs"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(copy := shutil.copytree(JOBS, tmp_path / "jobs"))
    return copy


def weights(folder):
    return load_model(Path(folder), "float32").state_dict()


@pytest.mark.parametrize("name", ["fsdp", "megatron", "overlap"])
def test_each_weight_is_a_few_updates_from_its_start_in_any_number_of_shards(name, capsys):
    assert main(["export", f"runs/{name}", "-o", "whole"]) == 0
    assert main(["export", f"runs/{name}", "-o", "shards", "--shard-size", "4k"]) == 0
    assert capsys.readouterr().out.startswith(f"wrote step {3 if name == 'overlap' else 2} to whole")
    assert len(list(Path("shards").glob("*.safetensors"))) > 4
    start, whole, shards = map(weights, ("model", "whole", "shards"))
    assert all(torch.equal(whole[name], shards[name]) for name in start)
    # A weight in the wrong place would be about 0.1 away.
    assert all(0 < (whole[name] - start[name]).abs().max() < 0.01 for name in start)


@pytest.mark.heavy
def test_it_needs_neither_ray_nor_megatron():
    hidden = "import sys; sys.modules.update(ray=None, megatron=None); from vime.cli.main import main; sys.exit(main())"
    subprocess.run([sys.executable, "-c", hidden, "export", "runs/megatron", "-o", "out"], check=True)
    assert Path("out/config.json").exists()


def test_best_is_the_checkpoint_with_the_highest_metric(capsys):
    shutil.copytree("runs/fsdp/checkpoints/step-2", "runs/fsdp/checkpoints/step-1")
    stored = json.loads((path := Path("runs/fsdp/job.json")).read_text())
    stored["job"]["checkpoint"]["best"] = "reward"
    edit_json(path, **stored)
    Path("runs/fsdp/metrics.jsonl").write_text('{"step": 1, "reward": 2}\n{"step": 2, "reward": 1}\n')
    assert main(["export", "runs/fsdp", "-o", "best", "--step", "best"]) == 0
    assert capsys.readouterr().out == "wrote step 1 to best\n"


def test_a_starting_model_that_has_moved_can_be_named(capsys):
    Path("model").rename("moved")
    assert main(["export", "runs/fsdp", "-o", "out"]) == 1
    assert "give the whole starting model with --model" in capsys.readouterr().err
    assert main(["export", "runs/fsdp", "-o", "out", "--model", "moved"]) == 0


def test_another_starting_model_is_refused_and_a_later_template_is_not_used(capsys):
    stored = json.loads((path := Path("runs/fsdp/job.json")).read_text())
    stored["job"]["model"]["chat_template"] = "added-at-a-later-resume.jinja"
    edit_json(path, **stored)
    edit_json(Path("model/config.json"), rms_norm_eps=0.5)
    Path("out/.partial-of-a-killed-export").mkdir(parents=True)
    assert main(["export", "runs/fsdp", "-o", "out"]) == 1
    assert "trained with another starting model than this one; give that with --model" in capsys.readouterr().err
    assert main(["export", "runs/fsdp", "-o", "out", "--accept-changes"]) == 0
    assert Path("out/chat_template.jinja").read_text() == Path("model/chat_template.jinja").read_text()


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["runs/fsdp", "-o", "model"], "model already exists; give a new or an empty folder"),
        (["runs", "-o", "out"], "runs has no job.json; give a job's output"),
        (["runs/fsdp", "-o", "out", "--step", "7"], "has no checkpoint of step 7; give --step one of 2"),
        (["runs/fsdp", "-o", "out", "--step", "best"], "the job has no checkpoint.best"),
        (["runs/megatron", "-o", "out"], "step-2 is damaged: trainer/__1_0.distcp is not as it was saved"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(capsys, words, problem):
    with open("runs/megatron/checkpoints/step-2/trainer/__1_0.distcp", "r+b") as file:
        file.seek(2000)
        file.write(b"damage")
    assert main(["export", *words]) == 1
    assert problem in capsys.readouterr().err and not Path("out").exists()
