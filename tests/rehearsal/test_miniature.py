"""What a job is shrunk to. Nothing is launched."""

import json
from pathlib import Path

import pytest

from tests.support.models import CHATML, edit_json, make_model, make_tokenizer
from tests.support.specs import make_job
from vime.rehearsal.hook import SETTINGS_VARIABLE, STAND_IN_REWARD
from vime.rehearsal.rehearse import compile_launches, derive
from vime.runtime.data.dataset import Dataset
from vime.runtime.models.tokenizer import load_tokenizer, tokenizer_of
from vime.runtime.system.errors import JobError
from vime.runtime.system.network import SPARE_BLOCKS, reserved_port_block
from vime.spec.lint import lint
from vime.spec.loading.loader import load
from vime.spec.models.cluster import PORTS_PER_JOB, Ports
from vime.spec.planning.layout import Layout

SPECS = sorted((Path(__file__).parents[2] / "specs").glob("*-*.yaml"))
MOE = next(path for path in SPECS if path.stem == "qwen3-30b-a3b")


def shrunk(job, folder, calls_urls=False):
    """The first launch's job, and the table."""
    mini = derive(job, folder, calls_urls)
    return compile_launches(mini, 15000)[0].job, mini.table


def features(job):
    layout, shape = Layout.of(job), job.model.shape
    return {
        **{name: degree > 1 if type(degree) is int else degree for name, degree in job.train.parallel},
        "first_stage_layers": bool(job.train.parallel.first_stage_layers),
        "last_stage_layers": bool(job.train.parallel.last_stage_layers),
        "replicas": layout.data_parallel > 1,
        "several engines": len(layout.engines) > 1,
        "wide engines": (job.rollout.tensor_parallel > 1, job.rollout.data_parallel > 1),
        "several updates": layout.updates_per_step > 1,
        "trainer": (job.train.backend, job.train.recompute, job.train.offload),
        "algorithm": job.algorithm.model_dump(exclude={"overlong": {"buffer_tokens"}}),
        "engine": (job.rollout.backend, job.rollout.expert_parallel, job.placement),
        "model": (shape.model_type, shape.tie_word_embeddings, shape.num_experts > 0),
        "data": (job.data.prompt_key, job.data.label_key, job.data.prompt_suffix, job.reward),
    }


@pytest.mark.parametrize("path", SPECS, ids=lambda path: path.stem)
def test_a_reference_job_keeps_its_features_in_a_few_processes(tmp_path, path):
    real = load(path).job
    small, table = shrunk(real, tmp_path)
    assert features(small) == features(real)
    assert max(small.train.devices, small.rollout.devices) <= 4 * small.train.parallel.pipeline
    assert [lint([str(tmp_path / name)]).findings for name in ("start.yaml", "resume.yaml")] == [[], []]
    assert Path(small.output).is_relative_to(tmp_path)
    assert ("nodes" in table.shrunk) == (len(Layout.of(real).nodes) > 1)

    tokenizer = load_tokenizer(small.model.path)
    data, *_ = [Dataset(small, *rows, tokenizer) for rows in small.all_rows.items()]
    assert (len(data), data[0].label) == (16, "7")
    assert Path(small.data.path[0]).suffix == Path(real.data.path).suffix
    assert real.data.path in table.replaced["data"]


@pytest.mark.parametrize(
    "parallel",
    [
        "{tensor: 2, pipeline: 2, expert: 2, expert_tensor: 2, first_stage_layers: 20}",
        "{tensor: 1, pipeline: 4, context: 2, expert: 2, first_stage_layers: 10, last_stage_layers: 10}",
        "{tensor: 2, pipeline: 2, context: 2, expert: 4, last_stage_layers: 20}",
        "{tensor: 1, expert: 8}",
    ],
)
def test_every_kind_of_parallelism_is_kept(tmp_path, parallel):
    real = load(MOE, [f"train.parallel={parallel}"]).job
    assert features(shrunk(real, tmp_path)[0]) == features(real)


def test_a_model_and_data_that_are_here_are_used(tmp_path):
    model = make_model(tmp_path / "real", "llama", num_hidden_layers=5, tie_word_embeddings=True)
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "1+1=?", "label": 2}\n')
    small, table = shrunk(make_job({"model.path": model, "data.path": [str(rows), "/absent.jsonl"]}), tmp_path)
    config = json.loads(Path(small.model.path, "config.json").read_text())
    assert (config["model_type"], config["num_hidden_layers"], config["tie_word_embeddings"]) == (
        "llama",
        2,
        True,
    )
    assert config["rope_parameters"]["rope_theta"] == 1e6
    assert load_tokenizer(small.model.path).get_vocab() == make_tokenizer().get_vocab()
    assert (small.data.path, small.data.max_prompt_tokens) == ((str(rows),), 64)
    assert "/absent.jsonl" in table.replaced["data"]
    assert "tokenizer" in table.exercised


def test_only_hooks_whose_folder_is_absent_are_replaced(tmp_path):
    (tmp_path / "mine.py").touch()
    hooks = {"reward": {"function": "theirs.score"}, "rollout.generate": "mine.generate"}
    small, table = shrunk(make_job(hooks | {"python_path": [str(tmp_path), "/absent/hooks"]}), tmp_path)
    assert small.reward.function == STAND_IN_REWARD
    assert "theirs.score" in table.replaced["reward"]
    assert json.loads(small.env[SETTINGS_VARIABLE])["generate"] == "mine.generate"

    small, _ = shrunk(make_job(hooks | {"python_path": [str(tmp_path)]}), tmp_path)
    assert small.reward.function == "theirs.score"


@pytest.mark.parametrize("calls_urls", [False, True])
def test_a_reward_url_is_called_only_when_asked(tmp_path, calls_urls):
    url = "http://127.0.0.1:9/score"
    small, _ = shrunk(make_job({"reward": {"url": url}, "eval.data.held": "/held.jsonl"}), tmp_path, calls_urls)
    assert [small.reward.url, small.eval.sets["held"].reward.url] == [url if calls_urls else None] * 2


def test_a_reward_url_is_not_called_without_its_token(tmp_path, monkeypatch):
    monkeypatch.delenv("SCORER_TOKEN", raising=False)
    job = make_job(
        {"reward": {"url": "http://127.0.0.1:9/score", "token": "SCORER_TOKEN"}, "secrets": ["SCORER_TOKEN"]}
    )
    with pytest.raises(JobError, match="needs the secret SCORER_TOKEN; export it"):
        shrunk(job, tmp_path, calls_urls=True)


def test_nothing_reaches_the_real_jobs_trackers_or_devices(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    overrides = [
        "tracking={wandb: {}, swanlab: {}, tensorboard: {path: /shared/events}}",
        "secrets=[WANDB_API_KEY]",
        "env={WANDB_MODE: online, HF_HOME: /absent/cache, LANGUAGE: zh}",
        "rollout.engine_args={quantization: ascend, enable_prefix_caching: false}",
    ]
    small, table = shrunk(load(MOE, overrides).job, tmp_path)
    tracking = small.tracking
    assert (tracking.wandb.mode, tracking.swanlab.mode, tracking.tensorboard.path) == (
        "offline",
        "offline",
        None,
    )
    assert (set(small.env), small.secrets) == ({"LANGUAGE", SETTINGS_VARIABLE}, ())
    assert set(small.rollout.engine_args) == {"enable_prefix_caching", "max_num_seqs"}
    for left_out in ("WANDB_API_KEY", "HF_HOME", "HCCL_DETERMINISTIC", "quantization"):
        assert left_out in table.render(100)


def test_two_rehearsals_never_share_ports(monkeypatch):
    monkeypatch.setattr("random.SystemRandom.sample", lambda self, bases, count: bases[::-1])
    with reserved_port_block() as first, reserved_port_block() as second:
        assert second + 1000 <= first <= 32768 - 1000


def test_a_rehearsal_never_takes_the_default_ports():
    assert all(abs(base - Ports().base) >= PORTS_PER_JOB for base in SPARE_BLOCKS)


@pytest.mark.parametrize(
    ("function", "is_replaced"),
    [("namesake.score", True), ("namesake.gone.score", True), ("namesake.a.score", True), ("namesake.a.other", False)],
)
def test_a_module_that_only_shares_a_hooks_name_is_not_taken_for_it(tmp_path, monkeypatch, function, is_replaced):
    (tmp_path / "site/namesake").mkdir(parents=True)
    (tmp_path / "site/namesake/a.py").write_text("def other(args, sample): ...")
    monkeypatch.syspath_prepend(tmp_path / "site")
    small, _ = shrunk(make_job({"reward": {"function": function}, "python_path": ["/absent/hooks"]}), tmp_path)
    assert small.reward.function == (STAND_IN_REWARD if is_replaced else function)


def test_only_what_has_changed_is_listed_as_shrunk(tmp_path):
    _, table = shrunk(make_job(), tmp_path)
    assert not table.shrunk.keys() & {"trainer", "engines", "nodes"}
    assert table.shrunk["a step"] == "samples of each 4 -> 2"


def test_overrides_and_the_template_are_rehearsed(tmp_path):
    (template := tmp_path / "chat.jinja").write_text(CHATML)
    yarn = {"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 2048}
    overrides = {"rope_scaling": yarn, "num_experts_per_tok": 6}
    changes = {"model.config_overrides": overrides, "data.max_prompt_tokens": 4000}
    for path, is_here in ((template, True), (tmp_path / "absent.jinja", False)):
        (folder := tmp_path / path.stem).mkdir()
        small, table = shrunk(make_job(changes | {"model.chat_template": path}), folder)
        assert small.model.config_overrides == overrides | {"num_experts_per_tok": 4}
        assert small.rollout.max_context_tokens == 4096  # the room for stand-ins ends at the model's limit
        assert (tokenizer_of(small.model).chat_template == CHATML) == is_here
        assert "chat template" in (table.exercised if is_here else table.replaced)


def test_a_model_that_the_trainer_would_refuse_is_not_rehearsed_in_a_kinder_form(tmp_path):
    edit_json(make_model(tmp_path / "fp8") / "config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(JobError, match="convert the checkpoint to bf16"):
        shrunk(make_job({"model.path": tmp_path / "fp8"}), tmp_path)


@pytest.mark.parametrize(("real", "small"), [(True, True), (8, 2)])
def test_a_job_that_runs_several_steps_ahead_still_runs_more_than_one_ahead(tmp_path, real, small):
    job, table = shrunk(make_job({"train.overlap": real}), tmp_path)
    assert job.train.overlap == small
    assert ("overlap 8 -> 2" in table.shrunk.get("a step", "")) == (real == 8)


def test_the_length_buffer_keeps_its_share_of_the_response(tmp_path):
    keys = {"rollout.max_response_tokens": 400, "algorithm": {"name": "dapo", "overlong": {"buffer_tokens": 100}}}
    small, _ = shrunk(make_job(keys), tmp_path)
    assert (small.rollout.max_response_tokens, small.algorithm.overlong.buffer_tokens) == (16, 4)


def test_the_algorithms_functions_are_used_if_they_are_here(tmp_path):
    (tmp_path / "mine.py").touch()
    functions = {"advantage": "theirs.advantage", "policy_loss": "mine.loss", "dynamic_sampling": "mine.keep"}
    algorithm = {key: {"function": path} for key, path in functions.items()}
    small, table = shrunk(make_job({"algorithm": algorithm, "python_path": [str(tmp_path), "/absent"]}), tmp_path)
    assert (small.algorithm.advantage, small.algorithm.policy_loss.function) == ("normalized", "mine.loss")
    assert "theirs.advantage" in table.replaced["advantage"]
    assert json.loads(small.env[SETTINGS_VARIABLE])["group_filter"] == "mine.keep"


def test_each_source_and_each_part_of_a_reward_gets_its_own_stand_in(tmp_path):
    (tmp_path / "here-1.csv").write_text("prompt,label,kind\n1+1=,2,a\n")
    cases = {"a": "math", "b": {"url": "http://127.0.0.1:9/"}}
    changes = {
        "data.path": None,
        "data.sources": {"here": str(tmp_path / "here-*.csv"), "away": {"path": "/away/shards", "label_key": "answer"}},
        "reward": {"sum": {"right": {"by": "kind", "cases": cases}, "form": "exact"}, "weights": {"form": 0.1}},
        "eval.data.held": {"path": "/held.jsonl", "samples_per_prompt": 32, "max_response_tokens": 300},
    }
    small, table = shrunk(make_job(changes), tmp_path)
    assert "here-*.csv" in table.exercised["data here"] and "/away/shards" in table.replaced["data away"]
    assert small.reward.sum["right"].cases["a"] == "math" and small.reward.weights == {"form": 0.1}
    assert not any(reward.url for reward in small.custom_rewards.values()) and "reward right b" in table.replaced
    assert (small.eval.sets["held"].samples_per_prompt, small.eval.sets["held"].max_response_tokens) == (2, 16)
    tokenizer = load_tokenizer(small.model.path)
    away = Dataset(small, "data.sources.away", small.data.mixed["away"], tokenizer)
    assert [(prompt.row["kind"], prompt.row["answer"]) for prompt in away][:2] == [("a", "7"), ("b", "8")]


@pytest.mark.parametrize("has_data", [False, True])
def test_verls_function_is_called_only_on_real_rows(tmp_path, has_data):
    (tmp_path / "theirs.py").write_text("def compute_score(data_source, solution_str, ground_truth): ...")
    if has_data:
        (tmp_path / "rows.csv").write_text("prompt,label\n1+1=,2\n")
    changes = {"reward": {"function": "theirs.compute_score"}, "python_path": [str(tmp_path)]}
    small, table = shrunk(make_job(changes | {"data.path": tmp_path / "rows.csv"}), tmp_path)
    assert (small.reward.function == "theirs.compute_score", "reward" not in table.replaced) == (has_data, has_data)
