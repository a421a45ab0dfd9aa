"""Saving and resuming, and starting from Megatron's own checkpoints."""

import argparse
import itertools
import queue

import psutil
import pytest
import torch

from tests.runtime.megatron.jobs import ALL_OFFLOADS, assert_refused, megatron_job, resumed_and_unbroken
from tests.support.models import make_model
from tests.support.parity import PlainTrainer, assert_step_matches, largest_difference, make_groups, slow
from tests.support.ranks import ForkedRanks, RankError

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize(
    ("kind", "saved", "resumed"),
    [
        (
            "odd vocabulary",
            {"num_ranks": 4, "tensor": 2, "pipeline": 2},
            {"num_ranks": 3, "changes": {"train.offload": ALL_OFFLOADS}},
        ),
        (
            "moe",
            {"num_ranks": 3, "changes": {"train.offload": ALL_OFFLOADS}},
            {"num_ranks": 4, "tensor": 2, "expert": 2, "expert_tensor": 2},
        ),
        pytest.param(
            "moe",
            {"num_ranks": 4, "expert": 2, "expert_tensor": 2},
            {"num_ranks": 4, "pipeline": 2, "context": 2},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "odd vocabulary",
            {"num_ranks": 1},
            {"num_ranks": 8, "tensor": 2, "pipeline": 2},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_checkpoint_resumes_under_another_layout(models, tmp_path, kind, saved, resumed):
    compiled = megatron_job(models[kind], **saved)
    plain = PlainTrainer(compiled.job)
    with ForkedRanks(compiled) as ranks:
        assert_step_matches(ranks, plain, make_groups(compiled.job))
        ranks.call("save", tmp_path / "step-1")
        assert not [child for rank in ranks.processes for child in psutil.Process(rank.pid).children()]
    with ForkedRanks(megatron_job(models[kind], **resumed)) as ranks:
        ranks.call("load", tmp_path / "step-1")
        assert_step_matches(ranks, plain, make_groups(compiled.job, seed=1))


@pytest.mark.parametrize("offload", [False, True], ids=["on the device", "offloaded"])
def test_a_resumed_bfloat16_run_repeats_an_unbroken_one_bit_for_bit(models, tmp_path, offload):
    changes = {"model.dtype": "bfloat16", "train.offload.optimizer": offload}
    compiled = megatron_job(models["moe"], 2, changes, expert=2)
    assert largest_difference(*resumed_and_unbroken(compiled, tmp_path)) == 0


def save_as_megatron_does(rank, folder, naming):
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    filesystem_async._get_write_results_queue = queue.Queue  # or it leaves a manager process behind
    weights = rank.trainer.policy.gpt.sharded_state_dict(metadata=naming)
    dist_checkpointing.save({"model": weights, "args": argparse.Namespace()}, str(folder))


@pytest.mark.parametrize(
    ("kind", "shape", "naming", "tracker", "subfolder"),
    [
        ("odd vocabulary", {"vocab_size": 67, "tie_word_embeddings": True}, {}, None, ""),
        slow("moe", {"model_type": "qwen3_moe"}, {"non_homogeneous_layers": True}, "release", "release"),
        ("moe", {"model_type": "qwen3_moe"}, {"singleton_local_shards": True}, "12\n", "iter_0000012"),
    ],
    ids=["stacked and padded", "by layer", "by expert"],
)
def test_torch_dist_starting_weights(models, tmp_path, kind, shape, naming, tracker, subfolder):
    source, converted = make_model(tmp_path / "source", seed=1, **shape), tmp_path / "torch_dist"
    (converted / subfolder).mkdir(parents=True)
    if tracker:
        (converted / "latest_checkpointed_iteration.txt").write_text(tracker)
    parallel = {"expert": 2} if kind == "moe" else {"tensor": 2}
    with ForkedRanks(megatron_job(source, 2, **parallel)) as ranks:
        ranks.call(save_as_megatron_does, converted / subfolder, naming)
    compiled = megatron_job(models[kind], 2, {"model.weights": converted}, pipeline=2)
    with ForkedRanks(compiled) as ranks:
        assert_step_matches(ranks, PlainTrainer(compiled.job, source, source), make_groups(compiled.job))


def test_a_checkpoint_that_does_not_fit_is_refused(models, tmp_path):
    with ForkedRanks(megatron_job(models["dense"])) as ranks:
        ranks.call("save", tmp_path)
        (tmp_path / "file").touch()
        with pytest.raises(RankError, match="CrashError: cannot write the checkpoint"):
            ranks.call("save", tmp_path / "file" / "step-1")
    weights = {"model.weights": tmp_path}
    assert_refused(megatron_job(models["moe"], 1, weights), r"the checkpoint \S+ lacks decoder\.layers")
    assert_refused(megatron_job(models["tied"], 1, weights), r"\S+ is \(2, .* but \(4, ")
    assert_refused(megatron_job(models["odd vocabulary"], 1, weights), r"\S+ is \(64, 64\) .* but \(67, 64\)")
    (data,) = tmp_path.glob("*.distcp")
    data.write_bytes(data.read_bytes()[:1000])
    assert_refused(megatron_job(models["dense"], 1, weights), "cannot read the checkpoint")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("7")
    assert_refused(megatron_job(models["dense"], 1, weights), r"\S+iter_0000007 is not a whole torch_dist")


def cover_every_range(_):
    from vime.runtime.trainers.megatron.checkpoint import Block, ParameterSlice

    parameter = torch.arange(1.0, 19).view(6, 3)
    lower_half = ParameterSlice(parameter, Block("w", (2, 8, 9), (1, 4, 3), parameter[None, 3:], True), True)
    for first, end in itertools.combinations(range(19), 2):
        whole, expected = torch.zeros(2, 8, 9), torch.zeros(2, 8, 9)
        for block in lower_half.state_blocks("m", parameter.flatten()[first:end], first):
            place = tuple(slice(at, at + size) for at, size in zip(block.offset, block.data.shape, strict=True))
            whole[place] += block.data
        expected[1, 4:7, 3:6] = (parameter * (parameter > first) * (parameter <= end))[3:]
        assert torch.equal(whole, expected), (first, end)


def test_any_range_of_optimizer_state_is_cut_into_blocks_that_cover_it_once(models):
    with ForkedRanks(megatron_job(models["dense"])) as ranks:
        ranks.call(cover_every_range)
