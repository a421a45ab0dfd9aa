"""Our transports and our worker against vLLM-Ascend's own receivers and worker."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from vime.runtime.system.errors import JobError

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def run():
    """Calls a case in a process of its own, since importing the cases changes torch."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda name, *arguments: process.submit(call, name, *arguments).result()


def call(name, *arguments):
    modules = map(importlib.import_module, ("tests.ascend.transfer_cases", "tests.ascend.worker_cases"))
    return next(getattr(module, name) for module in modules if hasattr(module, name))(*arguments)


def of_workers(states, part):
    return [state[part] for state in states]


@pytest.mark.parametrize("placement", ["decoupled", "colocated"])
@pytest.mark.parametrize("has_experts", [False, True], ids=["everything", "own experts"])
def test_every_worker_loads_every_update(run, placement, has_experts, tmp_path):
    (first, first_sent), (second, second_sent) = run("transfer", placement, tmp_path, None, has_experts)
    assert first_sent != second_sent
    assert (of_workers(first, "values"), of_workers(second, "values")) == (first_sent, second_sent)
    assert of_workers(first, "num_streams") == [0] * 4
    if placement == "decoupled":  # a broadcast for each bucket, of at most 250 bytes or one tensor
        sizes = (5 * 48, 48) if has_experts else (512, 8 + 192, 96 + 12)
        assert of_workers(first, "broadcasts") == [sizes] * 4


def test_colocated_workers_on_different_nodes_each_open_the_handle_of_their_own_nodes_rank(run, tmp_path):
    """Every node has the same one device, so only the address tells their handles apart."""
    changes = {"cluster": {"hardware": "a3", "devices": [8], "platform": {"nodes": 4}}, "train.devices": 4}
    for states, sent in run("transfer", "colocated", tmp_path, None, True, changes):
        assert of_workers(states, "values") == sent


@pytest.mark.parametrize("field", ["tensor_sizes", pytest.param("is_checkpoint_format", marks=pytest.mark.slow)])
def test_a_misspelt_field_fails(run, field, tmp_path):
    with pytest.raises((AssertionError, JobError), match=f"unexpected keyword argument '{field}x'"):
        run("transfer", "colocated", tmp_path, field)


def test_a_group_that_would_send_nothing_is_refused(run):
    with pytest.raises(JobError, match=r"cannot load libhccl\.so"):
        run("open_group_without_the_library")


def test_experts_survive_sleep_only_with_our_repairs(run):
    assert run("after_sleep", True) == ([2, 4, 6], [0, 1, 0, 1])
    assert run("after_sleep", False) == ([2, 6, 4], [-1] * 4)


def test_latent_attentions_rope_survives_sleep_only_with_our_repairs(run):
    assert run("latent_rope_after_sleep", True) == (1, [1, 1])
    assert run("latent_rope_after_sleep", False) == (1, [0, 0])


def test_a_routers_bias_keeps_its_precision_only_with_our_repairs(run):
    assert run("router_bias_after_update", True, 8.015625) == 8.015625
    assert run("router_bias_after_update", False, 8.015625) == 8


def test_log_probabilities_follow_the_temperature_only_with_our_repairs(run):
    assert run("drawn_and_reported", True) == ({1}, pytest.approx([0.1, 0.9]))
    assert run("drawn_and_reported", False) == ({1}, pytest.approx([0.25, 0.75]))


def test_a_tokens_operators_grow_with_the_requests_and_change_streams_only_without_our_repairs(run):
    (few, _), (many, num_switches) = (run("cost_of_a_token", True, count) for count in (2, 256))
    assert 0 < few == many and num_switches == 0
    (few, _), (many, num_switches) = (run("cost_of_a_token", False, count) for count in (2, 256))
    assert many - few == 254 and num_switches == 1


def test_a_worker_passes_over_other_workers_experts_only_with_our_repairs(run):
    assert run("update_parallel_experts", True) == [[[1], [2]]] * 2
    with pytest.raises(AttributeError, match="weight_loader"):
        run("update_parallel_experts", False)


def test_a_worker_that_would_not_be_sent_its_experts_refuses_to_connect(run):
    run("connect_with_placement", "linear")
    with pytest.raises(ValueError, match="holds other experts than weight sync would send"):
        run("connect_with_placement", "round_robin")


def test_vllm_takes_our_arguments(run, tmp_path):
    assert run("parsed_arguments", "decoupled", tmp_path) == ("hccl", False)
    assert run("parsed_arguments", "colocated", tmp_path) == ("npu_ipc", True)


@pytest.mark.parametrize(
    ("engine_args", "graphs"),
    [
        ({}, ("FULL_DECODE_ONLY", None)),
        ({"compilation-config": '{"cudagraph_capture_sizes": [8]}'}, ("FULL_DECODE_ONLY", [8])),
        ({"compilation_config": {"cudagraph_mode": "PIECEWISE"}}, ("PIECEWISE", None)),
    ],
)
def test_graphs_hold_whole_steps_unless_the_spec_names_a_mode(run, tmp_path, engine_args, graphs):
    assert run("parsed_graphs", engine_args, tmp_path) == graphs
