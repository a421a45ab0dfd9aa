"""A verl user's job from start to end: mixed Parquet, a compute_score, the best checkpoint, export and going back."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

pytestmark = pytest.mark.heavy

COMPUTE_SCORE = """
import zlib

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert ground_truth == str(2 * extra_info["index"])
    return {"score": zlib.crc32(solution_str.encode()) % 2, data_source: 1, "pred": solution_str}
"""
ROWS = [
    {
        "data_source": "odd" if n % 2 else "even",
        "prompt": [{"role": "user", "content": f"{n}+{n}="}],
        "reward_model": {"style": "rule", "ground_truth": str(2 * n)},
        "extra_info": {"index": n},
    }
    for n in range(8)
]


def weights(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "manifest.json"}


@pytest.fixture
def job(workspace):
    job = workspace()
    (job.inputs / "verl_reward.py").write_text(COMPUTE_SCORE)
    pq.write_table(pa.Table.from_pylist(ROWS), data := job.inputs / "train-0.parquet")
    keys = {
        "data.path": job.inputs / "train-*.parquet",
        "reward": {"function": "verl_reward.compute_score"},
        "eval": {"data": {"held": str(data)}, "every": 1, "samples_per_prompt": 2},
        "checkpoint": {"every": 1, "keep": "all", "best": "eval/held/pass@2"},
    }
    job.compile(keys)
    return job


def test_a_run_is_rescored_exported_and_taken_back(job):
    job.start().assert_succeeds()
    first, final = job.metrics, weights(job.output / "model")
    assert job.processes() == []
    assert all(line["grad_norm"] > 0 and line["eval/held/reward/odd"] == 1 for line in first[1:])

    rescored = job.vime("score", "job.yaml", *(job.output / "rollouts").iterdir())
    assert rescored.returncode == 0 and "all 7 files" in rescored.stdout and rescored.stdout.endswith(", 0 changed\n")

    job.compile({"train.steps": 2})
    assert "going back to step 2" in job.start("--from-step", "2").assert_succeeds().text
    assert job.metrics == first[:3] and weights(job.output / "previous/model") == final
    for output, model in ((job.output, weights(job.output / "model")), (job.output / "previous", final)):
        assert job.vime("export", output, "-o", folder := job.folder / f"from-{output.name}").returncode == 0
        assert weights(folder) == model
    assert weights(job.output / "model") != final


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.slow)])
def test_a_job_of_no_steps_evaluates_without_a_trainer(job, engine):
    job.compile({"train.steps": 0, "rollout.backend": engine, "cluster.devices_per_node": 1})
    assert f"starting {engine} with" in job.start().assert_succeeds().text
    [line] = job.metrics
    assert (line["step"], line["eval/held/rows"]) == (0, 8) and 0 < line["eval/held"] <= line["eval/held/pass@2"]
    assert json.loads((job.output / "status.json").read_text())["state"] == "succeeded"
    assert "0 of 0" in (status := job.vime("status", job.output).stdout) and "held 0." in status
    assert job.vime("report", job.output).returncode == 0 and job.processes() == []
