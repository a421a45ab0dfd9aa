"""Our names, signatures and variables against the pinned wheels. test_vllm_ascend.py covers fields and routes."""

import ast
import importlib.util
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import vime
from tests.ascend.contract import module_tree, problem, uses
from tests.ascend.jobs import ascend_job
from tests.support.specs import make_job_file
from tools.fetch_ascend_wheels import sources
from vime.runtime.devices.ascend.vllm import vllm_launch
from vime.spec.planning import environment

SOURCES = [
    text
    for path in Path(vime.__file__).parent.rglob("*.py")
    if re.search(r"(import|from) (torch_npu|vllm_ascend)", text := path.read_text())
]
# Only CANN reads these, and its source is in no wheel.
CANN_VARIABLES = {
    *("DISABLE_L2_CACHE", "HCCL_CONNECT_TIMEOUT", "HCCL_IF_IP", "HCCL_SOCKET_IFNAME"),
    *("HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_NPU_SOCKET_PORT_RANGE"),
}
OTHER_READERS = {
    "vllm": "envs.py",
    "ray": "_private/accelerators/npu.py",
    "megatron.core": "tensor_parallel/layers.py",
}


def all_uses():
    return set().union(*map(uses, SOURCES))


def test_the_wheels_have_every_name_and_signature_that_we_use():
    assert {"npu_fusion_attention", "ipc_collect", "PyHcclCommunicator", "get_ip"} < {u.path[-1] for u in all_uses()}
    assert sorted(filter(None, map(problem, all_uses()))) == []


def misspelt(words, first=0):
    for index in range(first, len(words)):
        yield (*words[:index], words[index][:-1], *words[index + 1 :])


def test_misspelling_any_of_them_fails():
    for use in all_uses():
        wrong = [replace(use, path=path) for path in misspelt(use.path, 1)]
        wrong += [replace(use, keywords=keywords) for keywords in misspelt(use.keywords)]
        assert [each for each in wrong if not problem(each)] == []


def test_a_missing_argument_fails():
    found = uses("from torch_npu import npu; npu.set_device()")
    assert list(filter(None, map(problem, found))) == [
        "torch_npu.npu.set_device: missing a required argument: 'device'"
    ]


@cache
def known_variables():
    folders = {name: importlib.util.find_spec(name.partition(".")[0]) for name in OTHER_READERS}
    others = [
        Path(next(iter(folders[name].submodule_search_locations)), *name.split(".")[1:], file)
        for name, file in OTHER_READERS.items()
    ]
    files = [*sources().rglob("*.py"), *others]
    return {name for file in files for name in re.findall(r"""["']([A-Z][A-Z\d_]+)["']""", file.read_text())}


def variables(compiled):
    job, layout = compiled.job, compiled.layout
    listed = environment.shared_variables(job, layout.ports) + environment.node_variables(job, layout.head)
    return {*(each.name for each in listed), *environment.address_variables(job)} | set(
        environment.interface_variables(job)
    )


def test_every_variable_that_we_set_for_ascend_has_a_reader():
    compiled = ascend_job("colocated")
    names = variables(compiled) - variables(make_job_file())
    names |= set(vllm_launch(compiled.job, compiled.layout.engines[0]).env)
    assert names - known_variables() == CANN_VARIABLES
    assert {name[:-1] for name in names} & known_variables() == set()


def test_our_worker_comes_with_what_vllm_ascend_sets_beside_its_own():
    branch = next(
        node
        for node in ast.walk(module_tree(("vllm_ascend", "platform")))
        if isinstance(node, ast.If) and "worker_cls == 'auto'" in ast.unparse(node.test)
    )
    assignments = [node for node in ast.walk(branch) if isinstance(node, ast.Assign)]
    theirs = {node.targets[0].attr: node.value.value for node in assignments}
    compiled = ascend_job("decoupled")
    ours = vllm_launch(compiled.job, compiled.layout.engines[0]).vllm_args
    assert theirs.pop("worker_cls").startswith("vllm_ascend.")
    assert theirs == {"all2all_backend": ours["all2all_backend"]}


def test_torch_npu_registers_our_collective(device):
    registry = sources() / "torch_npu" / "_init" / "registry" / "distributed.py"
    assert re.search(rf'register_backend\(\s*"{device.collective}"', registry.read_text())
