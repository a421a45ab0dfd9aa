"""Both ends of each transport, with threads for ranks. tests/runtime/vllm has them against real servers."""

import json
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from safetensors.torch import save_file

from tests.support.specs import make_job_file
from vime.runtime.models.checkpoint import trained_shapes
from vime.runtime.system.errors import JobError
from vime.runtime.transports import gloo, shared_memory
from vime.runtime.transports.base import buckets, packed
from vime.runtime.transports.completeness import whole_model, with_share
from vime.runtime.transports.endpoint import Endpoint
from vime.runtime.transports.receiver import join_sender, receive_bucket
from vime.runtime.transports.rendezvous import Seat
from vime.runtime.transports.vllm_api.sending import SHARE, own_fields
from vime.spec.planning.layout import EngineLayout, Slot
from vime.spec.planning.shares import Share

WEIGHTS = {
    "model.embed_tokens.weight": torch.arange(32.0).reshape(8, 4),
    "model.layers.0.self_attn.q_proj.weight": torch.arange(12.0).reshape(3, 4).T,  # gloo ignores strides
    "model.layers.0.self_attn.k_proj.weight": torch.arange(8.0).reshape(2, 4).bfloat16(),
    "model.norm.weight": torch.nn.Parameter(torch.ones(4)),
}


def bucket_names(names, limit):
    return [[name for name, _ in bucket] for bucket in buckets(((n, torch.zeros(1)) for n in names), limit)]


def test_buckets_fill_up_to_the_limit():
    assert bucket_names("abcde", limit=8) == [["a", "b"], ["c", "d"], ["e"]]
    assert bucket_names("ab", limit=1) == [["a"], ["b"]]


def test_a_tensor_that_fills_a_bucket_leaves_before_the_next_is_gathered():
    tensors = iter([("large", torch.zeros(3)), ("next", torch.zeros(1))])
    assert [name for name, _ in next(buckets(tensors, limit=8))] == ["large"]
    assert next(tensors)[0] == "next"


def test_a_packed_bucket_can_be_viewed_in_each_tensors_type():
    tensors = {"odd": torch.ones(3, dtype=torch.bfloat16), "bias": torch.arange(2.0)}
    [bucket] = buckets(tensors.items())
    parts = packed(bucket).split([tensor.nbytes for _, tensor in bucket])
    viewed = {name: part.view(tensor.dtype) for (name, tensor), part in zip(bucket, parts, strict=True)}
    torch.testing.assert_close(viewed, tensors)


class Engine(HTTPServer):
    """Takes weights as an engine's workers do, and keeps what each of them got."""

    def __init__(self, num_workers):
        super().__init__(("127.0.0.1", 0), Routes)
        self.workers = [{} for _ in range(num_workers)]
        self.num_updates = 0
        self.endpoint = Endpoint("engine", *self.server_address, secret="")
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def load(self, worker, **update):
        self.workers[worker].update(receive_bucket(update, self.groups[worker], into={}))


class Routes(BaseHTTPRequestHandler):
    def do_POST(self):
        engine, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/update_weights":
            engine.num_updates += 1
            at_once(lambda worker: engine.load(worker, **own_fields(body["update_info"], worker)), len(engine.workers))
        else:
            own = [own_fields(body["init_info"], worker) for worker in range(len(engine.workers))]
            engine.shares = [Share(*fields.pop(SHARE, ())) for fields in own]
            engine.groups = at_once(lambda worker: join_sender(own[worker]), len(own))
        self.send_response(200)
        self.end_headers()


def at_once(function, count):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, range(count)))


@pytest.fixture
def engines(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    servers = [Engine(num_workers=2), Engine(num_workers=2)]
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


def two_engines_of_two_devices(placement, changes=None):
    compiled = make_job_file(
        {
            "placement": placement,
            "cluster.devices_per_node": 4 if placement == "colocated" else 8,
            "rollout.devices_per_engine": 2,
        }
        | (changes or {})
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        ports = compiled.layout.ports.model_copy(update={"weight_sync": probe.getsockname()[1]})
    return compiled.model_copy(update={"layout": compiled.layout.model_copy(update={"ports": ports})})


TRANSPORTS = [("decoupled", gloo.GlooBroadcast), ("colocated", shared_memory.SharedMemoryHandles)]


@pytest.mark.parametrize(("placement", "kind"), TRANSPORTS)
def test_every_worker_gets_every_tensor_and_every_rank_drains_its_export(engines, placement, kind):
    compiled = two_engines_of_two_devices(placement)

    def run_rank(rank):
        transport, export = kind(compiled, rank, bucket_bytes=1), iter(WEIGHTS.items())
        transport.connect([engine.endpoint for engine in engines])
        transport.send(export)
        return list(export)

    assert at_once(run_rank, 4) == [[]] * 4
    for engine in engines:
        assert engine.num_updates == len(WEIGHTS)
        for received in engine.workers:
            torch.testing.assert_close(received, WEIGHTS, rtol=0, atol=0)


@pytest.mark.parametrize(("placement", "kind"), TRANSPORTS)
def test_with_expert_parallelism_each_worker_gets_only_its_senders_tensors(engines, placement, kind):
    compiled = two_engines_of_two_devices(placement, {"rollout.expert_parallel": True})

    def run_rank(rank):
        transport = kind(compiled, rank, bucket_bytes=1)
        transport.connect([engine.endpoint for engine in engines])
        share = transport.shares.get(rank)
        transport.send((f"expert {number}", torch.tensor([rank])) for number in (share.experts(4) if share else ()))

    at_once(run_rank, 4)
    senders = [(0, 1), (2, 3)] if placement == "colocated" else [(0, 2), (0, 2)]
    for engine, (first, second) in zip(engines, senders, strict=True):
        assert engine.workers == [{"expert 0": first, "expert 1": first}, {"expert 2": second, "expert 3": second}]
        assert [share.experts(4) for share in engine.shares] == [range(2), range(2, 4)]


@pytest.mark.parametrize(("placement", "kind"), TRANSPORTS)
def test_a_sender_holds_one_bucket_at_a_time(engines, placement, kind):
    alive, counts = weakref.WeakSet(), []

    def export():
        for index in range(20):
            storage = (tensor := torch.zeros(1)).untyped_storage()
            alive.add(storage)
            counts.append(len(alive))
            yield str(index), tensor

    transport = kind(two_engines_of_two_devices(placement), 0, bucket_bytes=4 * 4)
    transport.connect([engine.endpoint for engine in engines])
    transport.send(export())
    assert 4 <= max(counts) <= 5  # a bucket, and the tensor being made


def test_the_next_bucket_is_gathered_while_the_engines_load_the_last(engines):
    is_gathered, waits, load = threading.Event(), [], engines[0].load

    def load_slowly(worker, **bucket):
        load(worker, **bucket)
        waits.append(is_gathered.wait(10))

    def export():
        yield from ((name, torch.zeros(1)) for name in "abc")
        is_gathered.set()

    engines[0].load = load_slowly
    transport = gloo.GlooBroadcast(two_engines_of_two_devices("decoupled"), 0, bucket_bytes=8)
    transport.connect([engine.endpoint for engine in engines])
    transport.send(export())
    assert waits == [True] * 4  # two buckets for two workers, all loaded by the time that `send` returns


def test_workers_on_two_nodes_each_read_the_memory_of_a_rank_on_their_own(engines, monkeypatch):
    slots = (Slot(node="a", device=0), Slot(node="b", device=0))
    monkeypatch.setattr(EngineLayout, "slots", slots)
    compiled = two_engines_of_two_devices("colocated")
    layout = compiled.layout.model_copy(update={"trainer": slots, "engines": compiled.layout.engines[:1]})

    def run_rank(rank):
        transport = shared_memory.SharedMemoryHandles(compiled.model_copy(update={"layout": layout}), rank, 1)
        transport.connect([engines[0].endpoint])
        transport.send((name, torch.tensor([rank])) for name in "ab")

    at_once(run_rank, 2)
    assert engines[0].workers == [{"a": 0, "b": 0}, {"a": 1, "b": 1}]


def test_a_colocated_engine_that_no_rank_would_serve_is_refused():
    compiled = make_job_file({"placement": "colocated", "train.devices": 1, "rollout.devices": 2})
    with pytest.raises(JobError, match="no trainer rank on its device"):
        shared_memory.SharedMemoryHandles(compiled, 0)


def test_shared_memory_that_ends_early_is_refused(tmp_path):
    (tmp_path / "short").write_bytes(bytes(7))
    with pytest.raises(ValueError, match="ends before w does"):
        shared_memory.read(tmp_path / "short", [("w", torch.empty(2))])


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(JobError, match=rf"127.0.0.1:{port} .*cluster.ports.base"):
            Seat("127.0.0.1", port, num_groups=1, group=0, size=1, rank=0).open_store()


def write_checkpoint(folder, tied):
    """In two files, with what real checkpoints hold besides the weights."""
    shards = {
        "a.safetensors": {name: torch.zeros(tensor.shape) for name, tensor in WEIGHTS.items()},
        "b.safetensors": {"lm_head.weight": torch.zeros(8, 4), "model.rotary_emb.inv_freq": torch.zeros(2)},
    }
    for file, tensors in shards.items():
        save_file(tensors, folder / file)
    weight_map = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps({"tie_word_embeddings": tied}))
    return folder


def test_a_whole_model_passes_without_its_tied_output_matrix(tmp_path):
    folder = write_checkpoint(tmp_path, tied=True)
    for _ in range(2):
        assert [name for name, _ in whole_model(WEIGHTS.items(), trained_shapes(folder), folder)] == list(WEIGHTS)


@pytest.mark.parametrize(
    ("extra", "complaint"),
    [
        ([], "lack 1 of its tensors, first lm_head.weight"),
        ([("lm_head.weight", torch.zeros(16, 4))], r"shape \[16, 4\] instead of \[8, 4\]"),
        ([("output_layer.weight", torch.zeros(8, 4))], "output_layer.weight is not in it"),
        ([("model.norm.weight", torch.zeros(4))], "model.norm.weight .* came twice"),
    ],
)
def test_anything_but_the_whole_model_is_refused(tmp_path, extra, complaint):
    with pytest.raises(JobError, match=complaint):
        list(whole_model([*WEIGHTS.items(), *extra], trained_shapes(write_checkpoint(tmp_path, tied=False)), tmp_path))


def test_a_sender_must_have_exactly_its_share_of_the_experts(tmp_path):
    names = ["mlp.shared_experts.up_proj.weight", *(f"mlp.experts.{number}.up_proj.weight" for number in range(4))]
    shapes = with_share({name: [1] for name in names}, Share(1, 1, 2))
    assert list(shapes) == [names[0], *names[3:]]
    with pytest.raises(JobError, match=r"experts\.1\.up_proj\.weight is not in it"):
        list(whole_model([(name, torch.zeros(1)) for name in names[2:]], shapes, tmp_path))


def test_a_model_without_safetensors_is_refused(tmp_path):
    with pytest.raises(JobError, match=r"model\.safetensors is missing"):
        trained_shapes(tmp_path)
