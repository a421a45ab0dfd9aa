"""`vime export` gives the files that the trainer itself writes as model/, whatever layout saved the checkpoint."""

import pytest

from tests.support.parity import make_groups, parity_job, slow, train
from tests.support.ranks import ForkedRanks
from vime.cli.main import main
from vime.runtime.output.checkpoints.manifest import Manifest
from vime.runtime.output.checkpoints.settings import learning_settings
from vime.runtime.output.checkpoints.store import TRAINER
from vime.runtime.output.paths import Output

pytestmark = pytest.mark.heavy


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("backend", "kind", "dtype", "num_ranks", "parallel"),
    [
        ("megatron", "moe", "bfloat16", 4, {"tensor": 2, "pipeline": 2, "expert": 2}),
        ("megatron", "deepseek", "bfloat16", 2, {"tensor": 2, "expert": 2}),
        ("fsdp", "qwen3.5", "bfloat16", 3, {}),
        slow("fsdp", "moe", "bfloat16", 3, {}),
        slow("fsdp", "moonlight", "bfloat16", 2, {}),
        slow("megatron", "moonlight", "float32", 2, {"pipeline": 2}),
        slow("megatron", "glm", "bfloat16", 2, {"expert": 2}),
        slow("megatron", "odd vocabulary", "float32", 4, {"tensor": 2, "pipeline": 2}),
        slow("megatron", "qwen2", "float32", 2, {"tensor": 2}),
        slow("megatron", "moe", "float32", 2, {"tensor": 2, "expert_tensor": 2}),
        slow("megatron", "llama 3", "bfloat16", 2, {}),
        slow("fsdp", "tied", "float32", 1, {}),
    ],
)
def test_an_export_equals_the_trainers_model(models, tmp_path, backend, kind, dtype, num_ranks, parallel):
    keys = {"train.backend": backend, "train.parallel": parallel, "model.dtype": dtype, "output_root": tmp_path}
    compiled = parity_job(models[kind], num_ranks, keys | {"model.config_overrides": {"rms_norm_eps": 1e-4}})
    output = Output.of(compiled.job)
    with ForkedRanks(compiled) as ranks:
        train(ranks, make_groups(compiled.job))
        ranks.call("save", output.checkpoint(1) / TRAINER)
        ranks.call("write_model", output.model)
    Manifest(step=1, settings=learning_settings(compiled.job)).seal(output.checkpoint(1))
    output.job_file.write_text(compiled.to_json())
    assert main(["export", str(output.root), "-o", str(tmp_path / "exported")]) == 0
    assert contents(tmp_path / "exported") == contents(output.model)
