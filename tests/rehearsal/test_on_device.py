"""`vime rehearse --on-device`, with the CPU's stand-ins for the devices."""

import copy
import json
from pathlib import Path

import pytest
import torch

from tests.support.jobs import ENVIRONMENT, Script, kill_all, pids_whose
from tests.support.specs import make_job, write_spec
from vime.cli.main import main
from vime.cli.rehearse import _read_job
from vime.compile.render import render
from vime.rehearsal.exercised import features
from vime.rehearsal.launch import Launch
from vime.rehearsal.on_device.derive import derive, derive_with_inputs
from vime.rehearsal.on_device.hook import Drawn
from vime.rehearsal.on_device.outcomes import Outcome
from vime.rehearsal.on_device.plain_update import load_plain, score
from vime.rehearsal.on_device.report import Report
from vime.rehearsal.on_device.trials import compare, plain_update
from vime.rehearsal.rehearse import compile_launches
from vime.runtime.system.errors import JobError
from vime.spec.lint import lint
from vime.spec.loading.loader import load
from vime.spec.planning.layout import nodes_of

SPECS = sorted((Path(__file__).parents[2] / "specs").glob("*-*.yaml"))
MOE = next(path for path in SPECS if path.stem == "qwen3-30b-a3b")
EVERY_TERM = {
    "model.dtype": "bfloat16",
    "model.reference": "/models/other",
    "rollout.temperature": 0.7,
    "algorithm": {"kl_loss_coef": 0.1, "entropy_coef": 0.02},
}


def miniature(job, folder):
    return Launch.compile(derive(job, folder).spec({}), folder / "start").job


@pytest.mark.parametrize("path", SPECS, ids=lambda path: path.stem)
def test_a_reference_job_keeps_its_hardware_and_features(tmp_path, path):
    real = load(path, ["cluster.cann_path=/opt/cann"]).job
    small = miniature(real, tmp_path)
    assert lint([str(tmp_path / "start.yaml")]).findings == []
    assert (small.cluster.hardware, small.cluster.cann_path) == (real.cluster.hardware, "/opt/cann")
    assert (small.env, small.model.dtype, small.container) == (real.env, "bfloat16", False)
    assert features(small) | {"algorithm": ""} == features(real) | {"algorithm": ""}
    on_the_driver = {"dynamic_sampling", "overlong"}
    assert small.algorithm.model_dump(exclude=on_the_driver) == real.algorithm.model_dump(exclude=on_the_driver)
    assert set(small.cluster.nodes[0].devices) <= set(nodes_of(real)[0].devices)
    config = json.loads(Path(small.model.path, "config.json").read_text())
    text = config.get("text_config", config)
    assert (text.get("qk_nope_head_dim", text["head_dim"]), config["dtype"]) == (128, "bfloat16")
    assert "/opt/cann/ascend-toolkit" in (tmp_path / "start/shared/launch.sh").read_text()


@pytest.mark.parametrize("path", SPECS, ids=lambda path: path.stem)
def test_a_reference_jobs_own_inputs_are_tried_on_its_hardware(tmp_path, path):
    real = load(path).job
    small = compile_launches(derive_with_inputs(real, tmp_path, False), 15000)[0].job
    assert (small.cluster.hardware, features(small)) == (real.cluster.hardware, features(real))
    assert (small.reward, small.data.prompt_key) == (real.reward, real.data.prompt_key)


@pytest.mark.parametrize("path", SPECS, ids=lambda path: path.stem)
def test_job_json_stands_for_the_spec(tmp_path, path):
    real = load(path).job
    (compiled := tmp_path / "job.json").write_text(render(real)["job.json"])
    assert _read_job(str(compiled), ["seed=5"]).model_dump() == real.model_dump() | {"seed": 5}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--only=graphs"], "--only needs --on-device"),
        (["-o", "there"], "--output needs --on-device"),
        (["--on-device", "--only=graphs", "--call-reward-url"], "add --only inputs"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(capsys, words, said):
    assert main(["rehearse", str(MOE), *words]) == 2
    assert said in capsys.readouterr().err


def nodes(*devices, here=None):
    return [
        {"name": f"n{at}", "address": f"127.0.0.{1 if at == here else at + 2}", "devices": ids}
        for at, ids in enumerate(devices)
    ]


def test_the_node_is_the_one_whose_address_this_host_has(tmp_path):
    changes = {"cluster.nodes": nodes([0, 1], [4, 5, 6, 7], here=1)}
    [node] = miniature(make_job(changes), tmp_path).cluster.nodes
    assert (node.name, node.devices) == ("n1", (4, 5, 6, 7))
    with pytest.raises(JobError, match="address of none"):
        derive(make_job({"cluster.nodes": nodes([0, 1], [2, 3])}), tmp_path)


@pytest.mark.parametrize("devices", [[2, 3], [0, 1, 2, 3]], ids=str)
def test_a_slurm_job_is_shrunk_to_the_devices_of_one_node(tmp_path, devices):
    cluster = {"nodes": None, "slurm": {"nodes": 32 // len(devices)}, "devices": devices}
    overrides = [f"cluster.{key}={json.dumps(value)}" for key, value in cluster.items()]
    more = ["rollout.devices_per_engine=2", "train.parallel.pipeline=2"]
    small = miniature(load(MOE, overrides + more).job, tmp_path)
    assert [(node.address, list(node.devices)) for node in small.cluster.nodes] == [("127.0.0.1", devices)]
    assert small.train.parallel.tensor == len(devices) // 2


def test_one_device_is_too_few_for_a_decoupled_job(tmp_path):
    with pytest.raises(JobError, match="placement=colocated"):
        derive(make_job({"cluster.nodes": nodes([0], [0])}), tmp_path)


def answered(job, model, is_evaluation):
    samples = []
    for index in range(8):
        tokens = torch.randint(257, (20 + index,), generator=torch.Generator().manual_seed(index)).tolist()
        fields = {"is_evaluation": is_evaluation, "group": index // 4, "reward": index % 3}
        samples.append(sample := Drawn(**fields, tokens=tokens, log_probs=[0] * 16))
        with torch.no_grad():
            sample.log_probs = score(job, model, tokens, 16)[0].tolist()
    return samples


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    """A step in bfloat16, as a device would make it, and a function that names the checks it fails."""
    job = miniature(make_job(EVERY_TERM), tmp_path_factory.mktemp("step"))
    start = load_plain(job.model.weights)
    model = copy.deepcopy(start).bfloat16()
    samples = answered(job, model, False)
    metrics = plain_update(job, model, samples) | {"logprob_gap": 0.0}
    later = answered(job, model, True)

    def failed(change=lambda name, step: step, *, figures=None, drawn=samples + later):
        trained = copy.deepcopy(model).float()
        for (name, weight), before in zip(trained.named_parameters(), start.parameters(), strict=True):
            weight.data = before.data + change(name, weight.data - before.data)
        checks = compare(job, drawn, metrics | (figures or {}), trained)
        return {check.name for check in checks if not check.passes}

    failed.metrics, failed.samples = metrics, samples
    return failed


def test_rounding_alone_passes(step):
    assert step() == set()


def only_in(tensor, change):
    return lambda name, step: change(step) if tensor in name else step


@pytest.mark.parametrize(
    ("change", "check"),
    [
        (lambda name, step: 0 * step, "update's direction"),
        (lambda name, step: 1.2 * step, "update's size"),
        (only_in("1.self_attn.k_proj", lambda step: torch.cat(step.chunk(2)[::-1])), "worst tensor's update"),
        (only_in("0.self_attn.q_norm", torch.zeros_like), "worst tensor's update"),
    ],
    ids=["skipped", "mis-scaled", "swapped shards", "one small tensor skipped"],
)
def test_a_wrong_update_fails(step, change, check):
    assert check in step(change)


def test_stale_engines_and_wrong_figures_fail(step):
    stale = [sample.model_copy(update={"is_evaluation": True}) for sample in step.samples]
    doubled = {name: 2 * step.metrics[name] for name in ("grad_norm", "loss", "entropy", "kl")}
    assert step(drawn=step.samples + stale, figures=doubled | {"logprob_gap": float("nan")}) == {
        *("weight sync", "gradient norm", "loss", "entropy", "kl", "trainer's log-probabilities")
    }


def test_without_torch_npu_the_error_and_the_report_say_what_to_do(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["rehearse", str(MOE), "--on-device"]) == 1
    [report], said = tmp_path.iterdir(), capsys.readouterr().err
    assert f"wrote the report {report.name}" in said
    for text in (said, report.read_text()):
        assert "torch-npu is not installed" in text
        assert f"inside the job's image, {load(MOE).job.container.image}" in text
    for part in ("on a2: FAILED", torch.__version__, "npu-smi is not on PATH"):
        assert part in report.read_text()


def test_a_report_has_the_ends_of_the_logs_and_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", "s3cr3t")
    monkeypatch.setenv("HF_TOKEN", "hf_unlisted")
    (logs := tmp_path / "runs/tiny/logs").mkdir(parents=True)
    ending = f"{'.' * 296}s3cr3t\nhf_unlisted in-the-spec http://me:pw@proxy:80 {'ab' * 32}\nlast words"
    (logs / "engine-0.log").write_text("first words\n" + "more\n" * 100 + ending)
    report = Report(make_job({"secrets": ["MINE"], "env": {"MY_API_KEY": "in-the-spec"}}))
    report.outcomes["update"] = Outcome(error="it said s3cr3t")
    report.add_logs("update", tmp_path)
    text = report.render()
    assert "it said <hidden>" in text
    assert "<hidden> <hidden> http://<hidden>@proxy:80 <hidden>\n  last words" in text
    assert "s3c" not in text
    assert "first words" not in text


@pytest.mark.heavy
@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"model.architecture": "qwen3.5-35b-a3b", "train.lora.rank": 8, "train.optimizer.lr": 1e-5},
        {"model.architecture": "moonlight-16b-a3b"},
    ],
    ids=["dense", "lora", "latent attention"],
)
def test_the_stand_in_devices_agree_with_the_cpu(tmp_path, changes):
    spec = write_spec(tmp_path / "job.yaml", EVERY_TERM | changes)
    script = Script(["vime", "rehearse", spec, "--on-device", "--only=update", "--keep", "kept"], tmp_path, ENVIRONMENT)
    try:
        assert script.wait(880) == 0, script.text
        assert pids_whose("cwd", tmp_path) == []
    finally:
        kill_all(pids_whose("cwd", tmp_path))
    [report] = tmp_path.glob("vime-tiny-*.txt")
    assert "tiny on cpu: passed" in report.read_text()
    assert report.read_text().count(" ok ") == 10
