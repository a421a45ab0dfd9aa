"""Engines that span nodes or have data-parallel ranks: their layout, rules, memory, plan and suggestions."""

import itertools
import re

import pytest

from tests.support.lint import CPU, DENSE, MOE, findings_for, report_for
from tests.support.specs import make_job, write_spec
from vime.cli.main import main
from vime.compile.render import render
from vime.runtime.supervisor.config import NodeConfig
from vime.spec.job_file import JobFile
from vime.spec.planning import dispatch, memory
from vime.spec.planning.layout import Layout, engine_devices_by_node
from vime.spec.planning.paths import models_by_node
from vime.spec.planning.suggest import suggest

BARE = {
    "name": "big",
    "output_root": "/shared/runs",
    "cluster": {"hardware": "a2", "host_memory": "1.5TiB", "slurm": {"nodes": 16}},
    "model": {"path": "/models/Qwen3-235B-A22B"},
    "data": {"path": "/data/rows.jsonl"},
    "reward": "math",
    "rollout": {"max_response_tokens": 8192},
    "train": {"steps": 10},
}
BIG = BARE | {
    "rollout": BARE["rollout"]
    | {"devices_per_engine": 16, "data_parallel": 4, "expert_parallel": True, "memory_fraction": 0.8},
    "train": BARE["train"]
    | {"parallel": {"tensor": 4, "expert": 64}, "offload": {"optimizer": True}, "max_tokens_per_device": 9216},
}
COLOCATED = {"placement": "colocated"}
ON_VLLM = CPU | {"output_root": "/shared/runs", "rollout": CPU["rollout"] | {"backend": "vllm"}}


def nodes(*sizes):
    return [{"name": f"n{i}", "address": f"192.0.2.{i + 1}", "devices": list(range(n))} for i, n in enumerate(sizes)]


def test_an_engines_ranks_run_through_its_nodes_in_order():
    layout = Layout.of(make_job({}, BIG))
    engine = layout.engines[1]
    assert [(part.node, part.devices) for part in engine.parts] == [(f"node-{i}", tuple(range(8))) for i in (10, 11)]
    assert [(slot.node, slot.device) for slot in engine.slots[7:9]] == [("node-10", 7), ("node-11", 0)]
    assert (layout.engine_devices("node-7"), layout.engine_devices("node-11")) == ([], list(range(8)))


def test_the_rules_see_the_shares_that_the_layout_gives():
    num_split = 0
    for sizes, trainer, width in itertools.product([(4, 4, 4), (3, 1, 6, 2), (2,) * 6], (1, 2, 4), (1, 2, 4, 8)):
        keys = {"train.devices": trainer, "rollout.devices": 8, "rollout.devices_per_engine": width}
        job = make_job(keys | {"cluster.nodes": nodes(*sizes)}, ON_VLLM)
        split = [engine for engine in Layout.of(job).engines if engine.other_parts]
        assert engine_devices_by_node(job) == [[len(part.devices) for part in engine.parts] for engine in split]
        assert len({engine.node for engine in split}) == len(split)  # they have the same rendezvous ports
        num_split += len(split)
    assert num_split > 20


def test_each_node_is_checked_for_its_own_ports_and_for_the_model():
    compiled = JobFile.of(make_job({"cluster.ports.base": 21000}, BIG))

    def ports_of(node):
        ports = NodeConfig({"job.json": compiled.to_json().encode()}, node).listening_ports()
        return {name: port for name, port in ports.items() if name.startswith("engine")}

    assert ports_of("node-8") == {"engine 0": 21100, "engine_rendezvous": 21164, "engine_handshake": 21165}
    assert ports_of("node-9") == ports_of("node-0") == {}
    assert [need.reads_weights for need in models_by_node(compiled)["node-9"]] == [True]


def test_the_plan_and_the_readme_show_the_engines_and_their_ports(tmp_path, capsys):
    main(["plan", str(write_spec(tmp_path / "job.yaml", {"cluster.ports.base": 21000}, BIG))])
    plan = capsys.readouterr().out
    assert "4 x vllm on 16 devices of 2 nodes: tensor 4 x data 4, each rank with a cache" in plan
    assert re.search(r"node-15( +E3){8}", plan)
    assert re.search(r"engine_rendezvous\s21164,\s+engine_handshake\s21165", plan)
    readme = render(make_job({"cluster.ports.base": 21000}, BIG))["README.md"]
    assert "| 21164-21165 | all |" in readme and readme.count("0-7 (part of engine 3)") == 2
    assert "21164" not in render(make_job({"cluster.ports.base": 21000}, MOE))["README.md"]


def on_nodes(*sizes, trainer, width, ranks=1):
    keys = {"train.devices": trainer, "rollout.devices_per_engine": width, "rollout.data_parallel": ranks}
    return keys | {"cluster.nodes": nodes(*sizes)}


@pytest.mark.parametrize(
    ("base", "changes", "expected", "words"),
    [
        (BIG, {}, None, ""),
        (BIG, {"rollout.data_parallel": 1}, None, ""),
        (BIG, {"rollout.data_parallel": 8, "env.HCCL_BUFFSIZE": "260"}, None, ""),
        (ON_VLLM, on_nodes(2, 2, 2, 2, trainer=2, width=6, ranks=3), None, ""),
        (ON_VLLM, on_nodes(1, 1, 1, 1, 1, trainer=1, width=4, ranks=2), None, ""),
        (DENSE, {"rollout.engine_args.master_port": 29000}, None, ""),
        (DENSE, {"rollout.data_parallel": 2}, "error engine-data-parallel", "devices_per_engine to 2"),
        (BIG, {"rollout.data_parallel": 3}, "error engine-data-parallel", "data_parallel = 1, 2, 4, 8 or 16"),
        (CPU, {"rollout.data_parallel": 2}, "error backend-setting", "cannot honour rollout.data_parallel"),
        (ON_VLLM, on_nodes(4, 4, trainer=2, width=6), "error engine-placement", "2 + 4 devices of 2 nodes"),
        (
            ON_VLLM,
            on_nodes(3, 3, 3, trainer=3, width=6, ranks=3),
            "error engine-placement",
            "data_parallel = 1, 2 or 6",
        ),
        (ON_VLLM, on_nodes(2, 1, trainer=1, width=2), "warning engine-placement", "would fit in one"),
        (
            MOE,
            COLOCATED | {"rollout.devices_per_engine": 16, "runtime": "upstream"},
            "error engine-placement",
            "upstream",
        ),
        (
            BIG,
            {"rollout.devices": 48, "rollout.devices_per_engine": 24, "rollout.data_parallel": 3},
            "error engine-heads",
            "128 experts",
        ),
        (BIG, {"rollout.engine_args.data-parallel-rank": 1}, "error engine-argument", "vime derives"),
        (BIG, {"rollout.engine_args.data_parallel_size": 2}, "error derived-argument", "set rollout.data_parallel"),
        (
            BIG,
            {"rollout.engine_args.decode_context_parallel_size": 2},
            "error engine-context-split",
            "rank of 4 devices",
        ),
        (BIG, {"cluster.ports.ray": 21165, "cluster.ports.base": 21000}, "error port-clash", "engine_handshake"),
        (BIG, {"rollout.data_parallel": 8}, "warning dispatch-buffer", "to 192, or set env.HCCL_BUFFSIZE to 260"),
        (BIG, {"rollout.data_parallel": 1, "rollout.devices_per_engine": 8}, "error engine-memory", "--suggest"),
    ],
)
def test_lint(base, changes, expected, words):
    found = [each for each in findings_for(changes, base) if each.rule not in ("small-cache", "idle-devices")]
    assert [f"{each.severity} {each.rule}" for each in found] == [expected] * bool(expected)
    assert all(words in f"{each.message}; {each.hint}" for each in found)


@pytest.mark.parametrize(
    ("changes", "megabytes"),
    [
        ({}, 2 * (64 * 16 * 8 * 4096 * 2 + 2 * 2**20) / 2**20),
        ({"cluster.hardware": "a3"}, 2 * 64 * (128 * 8704 + 8 * 8192) / 2**20),
        ({"rollout.devices_per_engine": 8}, 0),  # an A2 gathers the tokens
        ({"rollout.expert_parallel": False}, 0),
    ],
)
def test_the_dispatch_buffer(changes, megabytes):
    assert dispatch.needed_megabytes(make_job(changes, BIG)) == megabytes


def test_ranks_share_the_experts_and_each_has_the_rest():
    job, one_rank = make_job({}, BIG), make_job({"rollout.devices_per_engine": 4, "rollout.data_parallel": 1}, BIG)
    ours, alone = (memory.generating(each, job.model.shape).parts for each in (job, one_rank))
    expert_bytes = 94 * 128 * 3 * 4096 * 1536 * 2
    assert alone["engine weights"] - ours["engine weights"] == expert_bytes // 4 - expert_bytes // 16
    assert ours["KV cache"] == alone["KV cache"] == 2 * 94 * 128 * 2 * (1024 + 8192)  # one key-value head
    assert memory.cache_of(job).num_samples == 32 * 8 // 16


def test_a_dense_model_that_needs_two_nodes_is_told_so():
    changes = {"model.path": "/models/Qwen3-32B", "cluster.hardware": "a2-32g", "cluster.devices_per_node": 2}
    (found,) = [each for each in findings_for(changes, BARE) if each.rule == "engine-memory"]
    assert "raise rollout.devices_per_engine to 8" in found.hint


@pytest.mark.parametrize(
    "changes",
    [
        {"model.path": "/models/DeepSeek-V3", "cluster.hardware": "a3", "cluster.host_memory": "2TiB"},
        {"model.path": "/models/Qwen3.5-35B-A3B", "cluster.slurm.nodes": 4, "train.backend": "fsdp"},
        {"model.path": "/models/Moonlight-16B-A3B-Instruct", "cluster.slurm.nodes": 1, "rollout": {}},
        {"model.path": "/models/Qwen3-32B", "cluster.slurm.nodes": 1, "train.lora.rank": 32},
    ],
    ids=lambda changes: changes["model.path"].rpartition("/")[2],
)
def test_todays_models_get_a_layout(changes):
    changes = changes | {"train.optimizer.lr": 1e-5}
    before = report_for(changes, BARE)
    (first, *_) = suggest(before.specs[0])
    assert before.has_errors and report_for(changes, BARE, first.overrides).findings == []


def test_the_plan_counts_the_adapters(tmp_path, capsys):
    changes = {"model.path": "/models/Qwen3-32B", "train.lora": {"rank": 32, "alpha": 64}}
    main(["plan", str(write_spec(tmp_path / "job.yaml", changes, BARE))])
    assert "rank 32, alpha 64: 268,435,456 trained parameters (0.8%)" in capsys.readouterr().out


@pytest.mark.parametrize("placement", ["decoupled", "colocated"])
def test_235b_gets_engines_of_two_a2_nodes(placement):
    before = report_for({"placement": placement}, BARE)
    suggestions = suggest(before.specs[0])
    assert before.has_errors and len(suggestions) == 3
    rollout = suggestions[0].job.rollout
    assert (rollout.devices_per_engine, rollout.tensor_parallel, rollout.expert_parallel) == (16, 4, True)
    for suggestion in suggestions:
        assert report_for({"placement": placement}, BARE, suggestion.overrides).findings == []


def test_an_engine_that_fits_in_a_node_is_suggested_there():
    (first, *_) = suggest(report_for({"cluster.hardware": "a3", "cluster.slurm.nodes": 8}, BARE).specs[0])
    assert engine_devices_by_node(first.job) == [] and first.job.rollout.data_parallel == 1
