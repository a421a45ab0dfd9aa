"""A rehearsal on a machine whose CPU cannot run the job's Megatron or vLLM."""

import re
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.jobs import ENVIRONMENT, Script, kill_all, pids_whose
from vime.rehearsal.rehearse import compile_launches, derive
from vime.runtime.system.errors import JobError
from vime.spec.loading.loader import load
from vime.spec.planning.layout import Layout

SPECS = sorted((Path(__file__).parents[2] / "specs").glob("*-*.yaml"))
MOE, DENSE = (next(path for path in SPECS if path.stem == name) for name in ("qwen3-30b-a3b", "qwen3-4b"))
NEITHER = {"vllm": None, "megatron-core": None}


@pytest.fixture
def shrunk(tmp_path, monkeypatch):
    def shrink(job, versions):
        installed = metadata.Distribution.discover

        def discover(*, name=None, **context):
            if name not in versions:
                return installed(name=name, **context)
            return iter([SimpleNamespace(version=versions[name], metadata={"Name": name})] if versions[name] else [])

        monkeypatch.setattr(metadata.Distribution, "discover", discover)
        mini = derive(job, tmp_path, False)
        return compile_launches(mini, 15000)[0].job, mini.table

    return shrink


@pytest.mark.parametrize(
    ("versions", "trainer", "engine"),
    [
        ({}, None, None),
        ({"vllm": None}, None, "vllm is not installed"),
        ({"vllm": "0.9.2+cpu"}, None, "vllm is 0.9.2+cpu, and vime supports only 0.23.0"),
        ({"megatron-bridge": None}, "megatron-bridge is not installed", None),
        ({"vllm": "0.23.0+empty", "torch-npu": "2.10.0"}, "set up for NPUs", "vllm 0.23.0+empty is not a CPU build"),
    ],
    ids=["both are here", "no vLLM", "another vLLM", "no Bridge", "the Ascend image"],
)
def test_only_a_backend_that_cannot_run_is_replaced_and_the_table_says_why(shrunk, versions, trainer, engine):
    small, table = shrunk(load(DENSE).job, versions)
    assert small.train.backend == ("fsdp" if trainer else "megatron")
    assert small.rollout.backend == ("transformers" if engine else "vllm")
    for role, backend, why in (("trainer", "megatron", trainer), ("engine", "vllm", engine)):
        assert why in table.replaced[role] if why else role not in table.replaced
        assert (backend in table.unknown) == bool(why)


@pytest.mark.parametrize("path", SPECS, ids=lambda path: path.stem)
def test_a_reference_job_keeps_its_placement_replicas_and_model(shrunk, path):
    real = load(path).job
    small, _ = shrunk(real, NEITHER)
    assert (small.placement, small.train.offload) == (real.placement, real.train.offload)
    assert small.model.shape.model_type == real.model.shape.model_type
    assert (Layout.of(small).data_parallel > 1) >= (Layout.of(real).data_parallel > 1)


def test_settings_that_only_the_replaced_backend_takes_are_listed(shrunk):
    settings = {
        "train.parallel.pipeline": 2,
        "train.parallel.first_stage_layers": 20,
        "train.recompute": "selective",
        "train.backend_args.moe_router_dtype": "fp32",
        "rollout.eager": False,
        "rollout.memory_fraction": 0.7,
        "rollout.engine_args.enable_prefix_caching": False,
    }
    _, table = shrunk(load(MOE, [f"{key}={value}" for key, value in settings.items()]).job, NEITHER)
    listed = re.findall(r"[\w.]+", f"{table.unknown['megatron']} {table.unknown['vllm']}")
    assert {*settings, "train.parallel.expert", "rollout.devices_per_engine"} <= set(listed)


def test_a_model_that_megatron_would_refuse_is_still_refused(shrunk):
    with pytest.raises(JobError, match="megatron cannot compute a qwen3_5 model"):
        shrunk(load(DENSE, ["model.architecture=qwen3.5-4b"]).job, NEITHER)


@pytest.mark.heavy
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_job_rehearses_among_the_ascend_images_packages_without_a_driver(tmp_path):
    for name, version in {"torch_npu": "2.10.0", "vllm": "0.23.0+empty"}.items():
        (info := tmp_path / f"site/{name}-{version}.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (tmp_path / f"site/{name}.py").write_text('raise ImportError("libascend_hal.so: no such file")')
    (tmp_path / "site/torch_npu-2.10.0.dist-info/entry_points.txt").write_text(
        "[torch.backends]\ntorch_npu = torch_npu:_autoload\n"
    )
    script = Script(["vime", "rehearse", DENSE], tmp_path, ENVIRONMENT | {"PYTHONPATH": str(tmp_path / "site")})
    try:
        assert script.wait(880) == 0, script.text
    finally:
        kill_all(pids_whose("cwd", tmp_path))
    for said in ("starting transformers and fsdp", "resuming from step 2", "fsdp for megatron", "not a CPU build"):
        assert said in " ".join(script.text.split())  # the table wraps at the terminal's width
