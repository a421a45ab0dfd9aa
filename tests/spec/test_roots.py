"""`model.root` and `data.root`: a job moves between sites by its `extends` line."""

import pytest

from tests.support.lint import DENSE
from tests.support.specs import make_job
from vime.spec.job_file import JobFile
from vime.spec.loading.loader import load
from vime.spec.planning.paths import data_paths

JOB = """
extends: {site}.yaml
name: moved
model: {{path: Qwen/Qwen3-4B, reference: /fixed/reference}}
data:
  sources: {{math: [./a.jsonl, b/*.parquet], code: {{path: c.jsonl, weight: 2}}}}
eval:
  data: {{aime: aime.jsonl}}
reward: math
train: {{steps: 5}}
"""


@pytest.mark.parametrize("site", ["north", "south"])
def test_relative_paths_are_under_the_sites_roots(tmp_path, site):
    roots = f"model: {{root: /{site}/models}}\ndata: {{root: /{site}/data/}}\n"
    (tmp_path / f"{site}.yaml").write_text(f"cluster: {{hardware: a2}}\n{roots}")
    (tmp_path / "job.yaml").write_text(JOB.format(site=site))
    job = load(tmp_path / "job.yaml").job
    assert (job.model.path, job.model.reference) == (f"/{site}/models/Qwen/Qwen3-4B", "/fixed/reference")
    assert job.model.architecture.hidden_size == 2560
    paths = [path for _, path in data_paths(job)]
    assert paths == [f"/{site}/data/{name}" for name in ("a.jsonl", "b/*.parquet", "c.jsonl", "aime.jsonl")]


def test_a_stored_job_is_not_joined_to_a_relative_root_again(tmp_path):
    job = make_job(
        {"model.root": "models", "model.path": "Qwen3-4B", "data": {"root": "rows", "path": "a.jsonl"}}, DENSE
    )
    (tmp_path / "job.json").write_text(JobFile.of(job).to_json())
    stored = JobFile.read(tmp_path / "job.json").job
    assert (stored.model.path, stored.data.path) == ("./models/Qwen3-4B", "rows/a.jsonl")
