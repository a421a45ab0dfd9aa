"""Engines with several nodes or data-parallel ranks. Here every node is on loopback; tests/jobs has real hosts."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.ranks import free_port
from tests.support.vllm import PROMPT, SAMPLING, TOLERANCE, check_updates_in_flight, serving, weights_of
from vime.runtime.system.environment import ENGINE_STORES_VARIABLE
from vime.runtime.system.errors import CrashError

pytestmark = pytest.mark.heavy
slow = pytest.mark.slow


def engine(nodes, tensor, data, experts=True):
    """One colocated engine on all of a cluster."""
    cluster = {"cluster.platform.nodes": nodes} if nodes > 1 else {}
    return cluster | {
        "placement": "colocated",
        "cluster.devices_per_node": tensor * data // nodes,
        "rollout.devices_per_engine": tensor * data,
        "rollout.data_parallel": data,
        "rollout.expert_parallel": experts,
    }


def take_turn(servers):
    """What a colocated step does to the engines. Returns the model that they then hold."""
    model = servers.new_model()

    async def action(pool):
        await pool.sleep()
        await pool.wake("weights")
        async with pool.updating(1):
            servers.send(weights_of(model))
        await pool.wake("kv_cache")

    servers.run(action)
    return model


def requests_by_rank(servers):
    endpoint = servers.endpoints[0]
    text = endpoint._exchange("GET", "/metrics", None, timeout=60)[1].decode()
    counts = re.findall(r'^vllm:request_prompt_tokens_count\{engine="(\d+)".*\} (\S+)$', text, re.MULTILINE)
    return [int(float(count)) for _, count in sorted(counts)]


def test_data_parallel_ranks_on_two_nodes(tmp_path):
    with serving(tmp_path, "qwen3_moe", engine(nodes=2, tensor=1, data=2)) as servers:
        second, first = servers.hosts

        async def call_the_second_rank(pool):
            return [await pool.generate_on(pool.replicas[1], PROMPT, SAMPLING | {"seed": 0}) for _ in range(2)]

        servers.run(call_the_second_rank)
        assert requests_by_rank(servers) == [0, 2]

        assert servers.gap_to(take_turn(servers)) < TOLERANCE
        assert servers.gap_to(servers.first_model) > 0.5

        roots = [psutil.Process(host.process.pid) for host in servers.hosts]
        processes = [each for root in roots for each in (root, *root.children(recursive=True))]
        listening = {c.laddr.ip for process in processes for c in process.net_connections() if not c.raddr}
        assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}

        os.killpg(second.process.pid, signal.SIGKILL)
        with pytest.raises(CrashError, match=r"(?s)engine 0 on node-1 was killed.*engine-0-node-1\.log.*engine-0\.log"):
            second.watch()
        assert first.log.name == "engine-0.log"


def test_a_process_that_vllm_spawns_binds_its_stores():
    """On an NPU vLLM spawns its processes, and multiprocessing runs the main module again in each."""
    script = f"""
import runpy, psutil, torch.distributed as dist
runpy.run_module("vime.runtime.engines.vllm_plugin.serve", run_name="__mp_main__")
store = next(dist.rendezvous("tcp://127.0.0.1:{free_port()}", 0, 1))
print(*(each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"))
"""
    env = os.environ | {ENGINE_STORES_VARIABLE: "engine-0"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True).split() == ["127.0.0.1"]


@slow
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        pytest.param("qwen3", engine(nodes=2, tensor=2, data=1, experts=False), id="dense-tensor-across-nodes"),
        pytest.param("qwen3_moe", engine(nodes=1, tensor=1, data=2, experts=False), id="experts-split-by-columns"),
        pytest.param("qwen3_moe", engine(nodes=1, tensor=2, data=2), id="tensor-and-data-on-one-node"),
        pytest.param("qwen3_moe", engine(nodes=2, tensor=1, data=4), id="two-ranks-on-each-node"),
        pytest.param("qwen3_moe", engine(nodes=4, tensor=2, data=2), id="each-rank-on-two-nodes"),
        pytest.param("deepseek_v3", engine(nodes=2, tensor=2, data=2), id="shared-experts"),
        pytest.param("qwen3_5_moe", engine(nodes=2, tensor=1, data=2), id="linear-attention"),
    ],
)
def test_each_layout_takes_its_weights(tmp_path, model_type, changes):
    with serving(tmp_path, model_type, changes) as servers:
        assert servers.gap_to(servers.first_model) < TOLERANCE
        for _ in range(2):
            assert servers.gap_to(take_turn(servers)) < TOLERANCE
        assert servers.gap_to(servers.first_model) > 0.5


@slow
def test_an_update_reaches_requests_in_flight_on_every_rank(tmp_path):
    changes = engine(nodes=1, tensor=1, data=2) | {
        "placement": "decoupled",
        "cluster.devices_per_node": 3,
        "train.devices": 1,
        "rollout.max_response_tokens": 300,
        "rollout.engine_args": {"max_num_seqs": 4},
    }
    with serving(tmp_path, "qwen3_moe", changes) as servers:
        check_updates_in_flight(servers, SAMPLING | {"max_tokens": 300}, num_requests=12)


@slow
def test_a_dead_worker_on_the_second_node_is_seen_though_the_server_is_healthy(tmp_path):
    with ThreadPoolExecutor() as threads, serving(tmp_path, "qwen3_moe", engine(nodes=2, tensor=2, data=1)) as servers:
        second, first = servers.hosts
        (worker,) = [each for each in psutil.Process(second.process.pid).children() if "Worker" in each.name()]
        worker.kill()
        with pytest.raises(CrashError, match=r"(?s)engine 0 on node-1 exited.*died unexpectedly"):
            threads.submit(second.watch).result(timeout=120)
        assert first.endpoint.is_healthy()
