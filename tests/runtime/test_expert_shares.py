"""Each sending rank gets exactly the experts of its workers, from whichever ranks hold them."""

import asyncio
import os
from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.models import make_model
from tests.support.parity import parity_job, slow
from tests.support.ranks import ForkedRanks
from tests.support.specs import make_job
from tests.support.vllm import TOLERANCE, serving
from vime.runtime.system.environment import SCRATCH_VARIABLE
from vime.runtime.trainers.experts import rounds
from vime.runtime.transports.completeness import EXPERT
from vime.spec.planning.shares import Share, worker_shares

EIGHT_WIDE = {"cluster.devices_per_node": 32, "rollout.devices": 8, "rollout.devices_per_engine": 8}


def experts_by_worker(num_experts, changes):
    job = make_job(EIGHT_WIDE | {"rollout.expert_parallel": True} | changes)
    return [share.experts(num_experts) for share in worker_shares(job)]


@pytest.mark.heavy
@pytest.mark.parametrize("num_experts", [5, 16, 20, 63])
@pytest.mark.parametrize(("num_ranks", "num_shares"), [(1, 1), (3, 2), (4, 4), (24, 8)])
def test_shares_are_equally_long_and_cover_vllms_placement(num_experts, num_ranks, num_shares):
    from vllm.model_executor.model_loader.ep_weight_filter import compute_local_expert_ids

    shares = experts_by_worker(num_experts, {"train.devices": num_ranks})
    held = [compute_local_expert_ids(num_experts, 8, worker) for worker in range(8)]
    assert all(own <= set(share) <= set(range(num_experts)) for own, share in zip(held, shares, strict=True))
    assert {len(share) for share in shares} == {sum(map(len, held[: 8 // num_shares]))}


@pytest.mark.parametrize(
    "changes",
    [
        {"rollout.expert_parallel": False},
        {"rollout.engine_args": {"expert-placement-strategy": "round_robin"}},
        {"rollout.engine_args": {"additional_config": '{"eplb_config": {"expert_map_path": "/map.json"}}'}},
        {"rollout.engine_args": {"additional_config.eplb_config.expert_map_path": "/map.json"}},
    ],
)
def test_every_worker_is_sent_all_experts_unless_their_placement_is_known(changes):
    assert experts_by_worker(16, changes) == [range(16)] * 8


def test_a_rank_uses_its_own_copy_and_the_other_receivers_are_spread_over_the_copies():
    [moves] = rounds([[(0, 1), (2, 3)]], dict.fromkeys([3, 4, 5], Share()))
    assert [(move.source, move.receiver) for move in moves] == [(2, 3), (3, 3), (0, 4), (1, 4), (2, 5), (3, 5)]


def test_ranks_that_want_the_same_experts_pass_them_along():
    """Two of 16 ranks hold a layer, as under a pipeline. Sending every copy themselves would take them 240 turns."""
    plan = list(rounds([[[expert // 16]] for expert in range(32)], dict.fromkeys(range(16), Share())))
    got = [{move.receiver: move.expert for move in moves} for moves in plan]
    assert all(sorted(each[rank] for each in got) == list(range(32)) for rank in range(16))
    for last, moves in zip(got, plan[1:], strict=False):
        assert all(last[move.source] == move.expert for move in moves if move.part is None)
    sends = [Counter(move.source for move in moves if move.source != move.receiver) for moves in plan]
    assert sum(max(each.values()) for each in sends) <= 2 * 32


def exported(rank, shares):
    return {name: tensor.clone().numpy() for name, tensor in rank.export(shares)}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("backend", "num_ranks", "parallel"),
    [
        ("fsdp", 4, {}),
        ("megatron", 4, {"pipeline": 2, "expert_tensor": 2}),
        slow("megatron", 4, {"expert": 2}),
    ],
)
def test_a_rank_exports_the_experts_of_its_share_and_no_others(tmp_path, backend, num_ranks, parallel):
    model = make_model(tmp_path, "qwen3_moe")
    saved = load_file(model / "model.safetensors")
    with ForkedRanks(parity_job(model, num_ranks, {"train.backend": backend, "train.parallel": parallel})) as ranks:
        results = ranks.call(exported, {0: Share(0, 1, 2), 2: Share(0, 1, 2), 3: Share(1, 1, 2)})
    for tensors, experts in zip(results, ["01", "", "01", "23"], strict=True):
        wanted = {name for name in saved if not (found := EXPERT.search(name)) or found[1] in experts}
        np.testing.assert_equal(tensors, {name: saved[name] for name in wanted})


def connect_in_small_buckets(rank, endpoints, scratch):
    os.environ[SCRATCH_VARIABLE] = scratch  # a forked rank has the environment of the first test that forked one
    rank.connect(endpoints)
    rank.transport.bucket_bytes = 20_000  # less than an expert


@pytest.mark.heavy
@pytest.mark.slow
@pytest.mark.parametrize(
    ("placement", "backend", "num_ranks"),
    [("decoupled", "fsdp", 2), ("colocated", "megatron", 2), ("decoupled", "fsdp", 1)],
)
def test_a_trainers_weights_reach_expert_parallel_vllm(tmp_path, placement, backend, num_ranks):
    other = make_model(tmp_path / "other", "qwen3_moe", seed=1)
    changes = {
        "placement": placement,
        "cluster.devices_per_node": 4,
        "model.weights": other,
        "train": {"steps": 1, "backend": backend, "devices": num_ranks},
        "rollout.devices": 2,
        "rollout.devices_per_engine": 2,
        "rollout.expert_parallel": True,
    }
    # The engine connects a second time, and then takes its weights from the real ranks.
    with serving(tmp_path, "qwen3_moe", changes) as servers, ForkedRanks(servers.compiled) as ranks:
        ranks.call(connect_in_small_buckets, servers.endpoints, os.environ[SCRATCH_VARIABLE])

        async def update(pool):
            async with pool.updating(1):
                await asyncio.to_thread(ranks.call, "send_weights")

        assert servers.gap_to(other) > 0.5
        servers.run(update)
        assert servers.gap_to(other) < TOLERANCE
