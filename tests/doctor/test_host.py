"""The checks of the network, the environment, memory and disk."""

import os
import re
import shutil
import socket
import sys
from types import SimpleNamespace

import pytest

from vime.runtime.doctor import host, network
from vime.runtime.doctor.base import Site
from vime.runtime.doctor.software import check_packages

A2 = {"cluster.hardware": "a2", "container": False}
BIG = A2 | {"model.path": "/models/Qwen3-32B", "train.offload.optimizer": True, "train.steps": 100}


def one_node(**fields):
    return {"cluster.nodes": [{"name": "a", "address": "127.0.0.1"} | fields]}


TWO_NODES = {"cluster.nodes": [{"name": "a", "address": "127.0.0.1"}, {"name": "b", "address": "127.0.0.2"}]}


def test_the_address_and_the_interface(node, monkeypatch):
    assert node.check("address", one_node(interface="lo")) == ""
    said = node.check("address", one_node(address="203.0.113.1"))
    assert re.fullmatch("error: this host does not have the address 203.0.113.1, only .*127.0.0.1.*", said)
    assert re.fullmatch("error: .*no interface eth99.* to lo", node.check("address", one_node(interface="eth99")))
    monkeypatch.setattr(network, "interfaces_by_address", lambda: {"127.0.0.1": "eth7"})
    assert node.check("address", one_node(interface="lo")).startswith("warning: 127.0.0.1 belongs to eth7")


def test_a_taken_port_counts_only_on_the_node_that_needs_it(node):
    port = node.keys["cluster.ports.base"]
    assert node.check("ports", TWO_NODES) == ""
    with socket.create_server(("127.0.0.1", port)), socket.create_server(("127.0.0.2", port)):
        assert re.fullmatch(rf"error: port {port} \(ray\) is taken.*", node.check("ports", TWO_NODES))
        assert node.check("ports", TWO_NODES, "b") == ""


def test_a_pinned_port_is_moved_by_its_own_key(node):
    with socket.create_server(("127.0.0.1", node.keys["cluster.ports.base"])):
        assert node.check("ports").endswith("choose another cluster.ports.base")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        said = node.check("ports", {"cluster.ports.ray": taken.getsockname()[1]})
    assert "choose another cluster.ports.ray" in said and "cluster.ports.base" not in said


def test_the_supervisor_may_hold_its_own_port(node):
    with socket.create_server(("127.0.0.1", node.keys["cluster.ports.base"] + 2)):
        assert "(supervisor) is taken" in node.check("ports", TWO_NODES)
        os.environ["VIME_SCRATCH"] = str(node.folder)
        assert node.check("ports", TWO_NODES) == ""


@pytest.mark.parametrize(("reserved", "expected"), [("", "warning: .*1024-65535.*"), ("10000-21999", "")])
def test_ports_that_the_kernel_gives_away(node, monkeypatch, reserved, expected):
    monkeypatch.setattr(network, "KERNEL_SETTINGS", node.folder)
    (node.folder / "ip_local_port_range").write_text("1024\t65535\n")
    (node.folder / "ip_local_reserved_ports").write_text(f"{reserved}\n")
    assert re.fullmatch(expected, node.check("ports"))


def test_a_proxy_matters_only_for_inner_hosts_that_the_job_does_not_list(node):
    service, slurm = {"reward": {"url": "http://203.0.113.7/score"}}, {"cluster.slurm.nodes": 2}
    os.environ["VIME_NODE_ADDRESS"] = "203.0.113.2"
    assert node.check("proxies", service) == ""
    os.environ |= {"HTTP_PROXY": "http://203.0.113.9:3128", "no_proxy": "203.0.113.0/24"}
    assert node.check("proxies", service).startswith("warning: http_proxy is set, so requests to the reward")
    assert "this node at 203.0.113.2" in node.check("proxies", slurm, "node-1")
    assert node.check("proxies", TWO_NODES, "b") == ""
    os.environ["no_proxy"] = "203.0.113.2,203.0.113.7"
    assert node.check("proxies", service) + node.check("proxies", slurm, "node-1") == ""


@pytest.mark.parametrize(
    ("variables", "changes", "expected"),
    [
        ({"VLLM_ASCEND_ENABLE_NZ": "1"}, {}, ""),  # launch.sh overwrites it
        ({"TASK_QUEUE_ENABLE": "2"}, {"rollout.eager": False}, ""),  # and this one
        ({"ASCEND_LAUNCH_BLOCKING": "0", "VLLM_PLUGINS": "ascend,vime"}, {}, ""),
        ({"ASCEND_LAUNCH_BLOCKING": "1"}, {"env.ASCEND_LAUNCH_BLOCKING": "1"}, ""),
        ({"ASCEND_LAUNCH_BLOCKING": "1"}, {}, "warning: the inherited ASCEND_LAUNCH_BLOCKING=1.*"),
        ({"ASCEND_LAUNCH_BLOCKING": "1"}, {"rollout.eager": False}, "error: .*vLLM refuses.*\n.*"),
        ({"HCCL_DETERMINISTIC": "1"}, {}, "error: the inherited HCCL_DETERMINISTIC is '1'.*"),
        ({"VLLM_PLUGINS": "ascend"}, {}, "error: VLLM_PLUGINS=ascend keeps.*"),
        ({}, {"env.VLLM_PLUGINS": "ascend"}, "error: VLLM_PLUGINS=ascend .*; remove it from env"),
        ({"VLLM_ASCEND_ENABLE_FLASHCOMM1": "1"}, {}, "error: the inherited VLLM_ASCEND_ENABLE_FLASHCOMM1 .*; unset it"),
        ({"VLLM_ASCEND_ENABLE_FLASHCOMM1": "1"}, {"rollout.devices_per_engine": 2}, ""),
        ({"VLLM_VERSION": "0.9.1"}, {}, "error: the inherited VLLM_VERSION .*; unset it"),
        ({}, {"secrets": ["A_KEY"]}, "error: the spec's secrets name A_KEY.*"),
        ({"A_KEY": "x"}, {"secrets": ["A_KEY"]}, ""),
    ],
)
def test_inherited_variables(node, variables, changes, expected):
    os.environ.update(variables)
    assert re.fullmatch(expected, node.check("variables", A2 | changes))


def test_packages(node, monkeypatch):
    megatron = {"train.backend": "megatron"}
    assert node.check("packages", megatron) == ""
    monkeypatch.setitem(sys.modules, "megatron.core", None)
    assert re.fullmatch("error: train.backend needs megatron.core.*", node.check("packages", megatron))
    assert node.check("packages") == ""
    monkeypatch.setitem(sys.modules, "ray", None)
    assert node.check("packages") == "error: this Python lacks ray; install vime[runtime]"


def test_a_tracker_needs_its_package(node, monkeypatch):
    assert node.check("packages", {"tracking.tensorboard": {}}) == ""
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    assert "error: tracking.tensorboard needs tensorboardX" in node.check("packages", {"tracking.tensorboard": {}})


def test_another_vimes_compilation_is_a_warning(node):
    compiled = node.site().compiled.model_copy(update={"vime_version": "0.0.1"})
    [(severity, text)] = check_packages(Site(compiled, compiled.layout.head))
    assert (severity, text[:28]) == ("warning", "vime 0.0.1 compiled this job")


@pytest.fixture
def free_space(monkeypatch):
    def set_to(gib):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 50, free=int(gib * 2**30)))

    return set_to


@pytest.mark.parametrize(
    ("available_gib", "limit", "shared_gib", "expected"),
    [
        (1000, "max", 64, ""),
        (200, "max", 64, "warning: .*host memory.*200.0 GiB is free.*"),
        (1000, str(100 << 30), 64, "warning: .*100.0 GiB is free.*"),
        (1000, "max", 1 / 16, "warning: /dev/shm has 64 MiB free.*"),
    ],
)
def test_memory(node, monkeypatch, free_space, available_gib, limit, shared_gib, expected):
    (node.folder / "meminfo").write_text(f"MemFree:  1 kB\nMemAvailable:   {available_gib << 20} kB\n")
    (node.folder / "limit").write_text(f"{limit}\n")
    monkeypatch.setattr(host, "MEMORY_INFO", node.folder / "meminfo")
    monkeypatch.setattr(host, "MEMORY_LIMITS", [node.folder / "limit"])
    free_space(shared_gib)
    assert re.fullmatch(expected, node.check("memory", BIG))


@pytest.mark.parametrize(
    ("gib", "changes", "expected"),
    [
        (1400, {}, ""),
        (1200, {"train.backend": "fsdp"}, ""),
        (1000, {"train.backend": "fsdp"}, "warning: .*3 x 366.1 GiB.*"),
        (1000, {}, r"warning: .*1,000.0 GiB free.*3 x 427.2 GiB.*lower checkpoint.keep.*"),
        (500, {"checkpoint.keep": 1}, "warning: .*; free some space, or change output_root"),
        (1000, {"checkpoint.keep": 1}, ""),
        (1200, {"checkpoint.keep": "all"}, "warning: .*10 x 427.*"),
        (500, {"train.steps": 10}, ""),
        (1000, {"algorithm.name": "dapo", "train.steps": None, "train.epochs": 1}, "warning: .*3 x 427.2 GiB.*"),
        (300, {}, "error: .*300.0 GiB free.*"),
        (300, {"checkpoint": False}, ""),
    ],
)
def test_disk_for_the_checkpoints_of_32_billion_parameters(node, free_space, gib, changes, expected):
    free_space(gib)
    assert re.fullmatch(expected, node.check("output", BIG | changes))


def test_checkpoints_that_are_there_need_no_more_room(node, free_space):
    for step in (10, 20):
        (node.folder / f"runs/tiny/checkpoints/step-{step}").mkdir(parents=True)
    free_space(500)
    assert node.check("output", BIG) == ""


def test_an_output_that_cannot_be_written(node, monkeypatch):
    assert node.check("output") == ""
    assert re.fullmatch("error: .*rows.jsonl is no folder.*", node.check("output", {"output_root": node.data}))
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    assert node.check("output").startswith(f"error: this user cannot write to {node.folder};")
