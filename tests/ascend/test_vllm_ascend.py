"""Our transports and our worker against vLLM-Ascend's own receivers and worker."""

import multiprocessing
import pkgutil
from concurrent.futures import ProcessPoolExecutor

import pytest

from vime.runtime.errors import JobError

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def run():
    """Calls a function of engines.py in a process of its own, since importing that changes torch."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda name, *arguments: process.submit(call, name, *arguments).result()


def call(name, *arguments):
    return pkgutil.resolve_name(f"tests.ascend.engines:{name}")(*arguments)


@pytest.mark.parametrize("placement", ["decoupled", "colocated"])
def test_every_worker_loads_every_update(run, placement, tmp_path):
    (first, first_sent), (second, second_sent) = run("transfer", placement, tmp_path)
    assert first_sent != second_sent
    assert (first, second) == ([first_sent] * 4, [second_sent] * 4)


@pytest.mark.parametrize("field", ["tensor_sizes", "is_checkpoint_format"])
def test_a_misspelt_field_fails(run, field, tmp_path):
    with pytest.raises((AssertionError, JobError), match=f"unexpected keyword argument '{field}x'"):
        run("transfer", "colocated", tmp_path, field)


def test_a_group_that_would_send_nothing_is_refused(run):
    with pytest.raises(JobError, match=r"cannot load libhccl\.so"):
        run("open_group_without_the_library")


def test_experts_survive_sleep_only_with_our_repairs(run):
    assert run("after_sleep", True) == ([2, 4, 6], [0, 1, 0, 1])
    assert run("after_sleep", False) == ([2, 6, 4], [-1] * 4)


def test_log_probabilities_follow_the_temperature_only_with_our_repairs(run):
    assert run("reported_probabilities", True) == pytest.approx([0.1, 0.9])
    assert run("reported_probabilities", False) == pytest.approx([0.25, 0.75])


def test_parallel_experts_take_a_broadcast_only_with_our_repairs(run):
    assert run("update_parallel_experts", True) == {"weight": [1] * 4}
    with pytest.raises(AttributeError, match="weight_loader"):
        run("update_parallel_experts", False)


def test_vllm_takes_our_arguments(run, tmp_path):
    assert run("parsed_arguments", "decoupled", tmp_path) == ("hccl", False)
    assert run("parsed_arguments", "colocated", tmp_path) == ("npu_ipc", True)
