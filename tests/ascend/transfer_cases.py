"""Our transports against vLLM-Ascend's receivers. Each rank and each worker is a process on a stand-in NPU."""

import asyncio
import json
import math
import multiprocessing
import os
import pkgutil
import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import torch
import torch.distributed as dist

from tests.ascend.engines import HIDDEN, AscendWorker, ExpertLayer, Hccl, Model, load_worker, values
from tests.ascend.jobs import ascend_job
from tests.support.ranks import free_port
from vime.runtime.devices.ascend.device import AscendDevice
from vime.runtime.devices.ascend.vllm import vllm_launch
from vime.runtime.engines import vllm as vllm_engine
from vime.runtime.engines.pool import EnginePool
from vime.runtime.engines.vllm_plugin.serve import parse
from vime.runtime.system.environment import NODE_ADDRESS_VARIABLE
from vime.runtime.trainers.experts import with_experts
from vime.runtime.trainers.fsdp.export import export
from vime.runtime.trainers.fsdp.shards import ShardedWeight
from vime.runtime.transports.endpoint import Endpoint
from vime.spec.planning.environment import node_variables

FORKS = multiprocessing.get_context("fork")
DEADLINE = 120


class Process:
    """An object in a forked process."""

    def __init__(self, make, *arguments):
        self.pipe, theirs = FORKS.Pipe()
        self.process = FORKS.Process(target=self._serve, args=(theirs, make, arguments), daemon=True)
        self.process.start()

    @staticmethod
    def _serve(pipe, make, arguments):
        held = None
        while True:
            method, keywords = pipe.recv()
            try:
                held = held or make(*arguments)
                result = getattr(held, method)(**keywords) if isinstance(method, str) else method(held, **keywords)
                pipe.send((True, result))
            except Exception:
                pipe.send((False, traceback.format_exc()))


def call_all(processes, method, **keywords):
    for each in processes:
        each.pipe.send((method, keywords))
    results, waiting = {}, [each.pipe for each in processes]
    while waiting:
        ready = multiprocessing.connection.wait(waiting, DEADLINE)
        assert ready, f"{method} hangs"
        succeeded, results[ready[0]] = ready[0].recv()
        assert succeeded, results[ready[0]]
        waiting.remove(ready[0])
    return [results[each.pipe] for each in processes]


def address_of(compiled, node):
    return f"127.0.0.{1 + list(compiled.layout.nodes_by_name).index(node)}"


def start_worker(compiled, engine, rank):
    """With expert parallelism, it holds only a layer of experts, and is a data-parallel replica."""
    slot = engine.slots[rank]
    node_rank, part = next((index, part) for index, part in enumerate(engine.parts) if part.node == slot.node)
    os.environ[NODE_ADDRESS_VARIABLE] = address_of(compiled, slot.node)
    launch, address = vllm_launch(compiled.job, part), address_of(compiled, engine.node)
    os.environ.update(launch.env | vllm_engine.command(compiled, engine, address, launch, node_rank)[1])
    torch.npu.set_device(index := part.devices.index(slot.device))
    assert pkgutil.resolve_name(":".join(launch.vllm_args["worker_cls"].rsplit(".", 1))) is AscendWorker
    backend = launch.vllm_args["weight_transfer_config"]
    if compiled.job.rollout.expert_parallel:
        with torch.device("npu", index):
            worker = load_worker(True, backend, model=ExpertLayer(rank), replica=rank)
    else:
        worker = load_worker(True, backend, rank)
    torch.npu.Stream = mock.Mock(wraps=torch.npu.Stream)
    return worker


def start_rank(compiled, rank):
    ranks = compiled.layout.trainer
    node = compiled.layout.nodes_by_name[ranks[rank].node]
    device = AscendDevice(compiled, node.name)
    os.environ[NODE_ADDRESS_VARIABLE] = address_of(compiled, node.name)
    os.environ.update({variable.name: variable.value for variable in node_variables(compiled.job, node)})
    torch.npu.device_count = lambda: len(node.devices)
    device.activate(ranks[rank].device)
    store = dist.FileStore(f"{os.environ['TEST_FOLDER']}/trainer", len(ranks))
    dist.init_process_group(device.collective, store=store, rank=rank, world_size=len(ranks))
    transport = device.transport(rank)
    transport.bucket_bytes = 250  # less than the embedding, and than a worker's experts
    return transport


class Routes(BaseHTTPRequestHandler):
    """vLLM hands a weight route's body to the worker's method of the same name."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        status, reply = 200, ""
        if "weight" in self.path:
            try:
                call_all(self.server.workers, self.path[1:], **self.server.change(body))
            except AssertionError as error:
                status, reply = 400, str(error)[-400:]
                print(error, flush=True)  # a sender that waits in a collective never reads the reply
        self.send_response(status)
        self.end_headers()
        self.wfile.write(reply.encode())

    def log_message(self, *arguments):
        pass


def send_model(transport, seed):
    transport.send((f"model.{name}", tensor.npu()) for name, tensor in Model(seed).named_parameters())


def stacked_experts(seed):
    torch.manual_seed(seed)
    count = ExpertLayer.NUM_EXPERTS
    return {"gate_up_proj": torch.randn(count, 6, HIDDEN), "down_proj": torch.randn(count, HIDDEN, 3)}


def send_experts(transport, seed):
    """Through FSDP's export. With six ranks, four hold one expert each."""
    device, length = torch.device("npu"), math.ceil(ExpertLayer.NUM_EXPERTS / dist.get_world_size())
    weights = [
        ShardedWeight(f"mlp.experts.{kind}", stack.shape, stack.dtype, stack[dist.get_rank() * length :][:length].npu)
        for kind, stack in stacked_experts(seed).items()
    ]
    transport.send(with_experts(export(weights, device, copy=True), transport.shares, device))


def expected_values(seed, has_experts):
    """What each of an engine's two workers should hold."""
    if not has_experts:
        return [values(Model(seed))] * 2
    gate_up, down = stacked_experts(seed).values()
    halves = zip(gate_up.unflatten(1, (2, 3)).chunk(2), down.unsqueeze(1).chunk(2), strict=True)
    return [{"w13_weight": w13.tolist(), "w2_weight": w2.tolist()} for w13, w2 in halves]


def state_of(worker):
    loaded = values(worker.model_runner.model)
    return {"values": loaded, "broadcasts": Hccl.broadcast_sizes, "num_streams": torch.npu.Stream.call_count}


def transfer(placement, folder, misspelt=None, has_experts=False, changes=None):
    """The state of four workers after each of two updates, and what they should hold."""
    os.environ["TEST_FOLDER"] = str(folder)
    compiled = ascend_job(placement, {"model.path": folder, "rollout.expert_parallel": has_experts} | (changes or {}))
    layout = compiled.layout
    ports = layout.ports.model_copy(update={"weight_sync": free_port()})
    compiled = compiled.model_copy(update={"layout": layout.model_copy(update={"ports": ports})})
    ranks = [Process(start_rank, compiled, rank) for rank in range(len(layout.trainer))]
    engines = [[Process(start_worker, compiled, each, rank) for rank in (0, 1)] for each in layout.engines]
    servers = [HTTPServer(("127.0.0.1", 0), Routes) for _ in engines]
    for server, workers in zip(servers, engines, strict=True):
        server.workers = workers
        server.change = lambda body: json.loads(json.dumps(body).replace(f'"{misspelt}"', f'"{misspelt}x"'))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoints = [Endpoint("engine", *server.server_address, secret="") for server in servers]
    workers = [worker for engine in engines for worker in engine]

    async def update(seed):
        async with EnginePool(endpoints) as pool, pool.updating(1):
            call_all(ranks, send_experts if has_experts else send_model, seed=seed)
        return call_all(workers, state_of), expected_values(seed, has_experts) * 2

    try:
        call_all(ranks, "connect", engines=endpoints)
        return [asyncio.run(update(seed)) for seed in (1, 2)]
    finally:
        for each in [*ranks, *workers]:
            each.process.kill()
            each.process.join()
        for server in servers:
            server.shutdown()
            server.server_close()


def open_group_without_the_library():
    compiled = ascend_job()
    with mock.patch("vllm_ascend.distributed.device_communicators.pyhccl.HCCLLibrary", side_effect=OSError):
        AscendDevice(compiled, "local").transport(0).open_group(dist.HashStore(), 2)


def arguments_for(compiled):
    engine = compiled.layout.engines[0]
    words, _ = vllm_engine.command(compiled, engine, "127.0.0.1", vllm_launch(compiled.job, engine))
    return parse(words[-2], json.loads(words[-1]))


def parsed_graphs(engine_args, folder):
    changes = {"model.path": folder, "rollout.eager": False, "rollout.engine_args": engine_args}
    config = arguments_for(ascend_job(changes=changes)).compilation_config
    return config.cudagraph_mode.name, config.cudagraph_capture_sizes


def parsed_arguments(placement, folder):
    arguments = arguments_for(ascend_job(placement, {"model.path": folder}))
    return arguments.weight_transfer_config.backend, arguments.enable_sleep_mode
