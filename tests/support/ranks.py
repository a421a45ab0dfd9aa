"""Trainer ranks as real processes on gloo, without Ray.

They are forked from a server that has imported the libraries once, which makes a rank cost a fraction of a second.
"""

import multiprocessing
import os
import queue
import socket
import threading
import traceback
import zlib
from multiprocessing.connection import wait
from pathlib import Path

from vime.runtime.devices import device_of
from vime.runtime.models.checkpoint import trained_shapes
from vime.runtime.trainers.rank import TrainerRank
from vime.runtime.transports.completeness import whole_model, with_share

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support.preload"])
DEADLINE = 300


class RankError(Exception):
    pass


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _serve(compiled, rank, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    actor = TrainerRank(compiled, rank)
    while True:
        action, args = pipe.recv()
        try:
            pipe.send((True, getattr(actor, action)(*args) if isinstance(action, str) else action(actor, *args)))
        except Exception:
            pipe.send((False, traceback.format_exc()))


def _export(actor):
    """Copies first: torch can never again free a storage that NumPy has seen."""
    return {name: tensor.float().clone().numpy(force=True) for name, tensor in actor.export()}


class ThreadedSenders:
    """Every trainer rank's transport, without a trainer. They wait for each other, so each call runs in threads."""

    def __init__(self, compiled, endpoints, bucket_bytes):
        self.folder = Path(compiled.job.model.path)
        ranks = enumerate(compiled.layout.trainer)
        self.transports = [device_of(compiled, slot.node).transport(rank) for rank, slot in ranks]
        for transport in self.transports:
            transport.bucket_bytes = bucket_bytes
        self._each(lambda _, transport: transport.connect(endpoints))

    def send(self, weights, checked=True):
        shapes = trained_shapes(self.folder)

        def send(rank, transport):
            expected = with_share(shapes, transport.shares.get(rank))
            tensors = [(name, tensor) for name, tensor in weights.items() if name in expected or name not in shapes]
            transport.send(whole_model(tensors, expected, self.folder) if checked else tensors)

        self._each(send)

    def _each(self, function):
        """Raises the first error. The ranks that it leaves waiting are daemons."""
        results = queue.Queue()

        def run(*arguments):
            try:
                results.put(function(*arguments))
            except Exception as error:
                results.put(error)

        for arguments in enumerate(self.transports):
            threading.Thread(target=run, args=arguments, daemon=True).start()
        for _ in self.transports:
            if error := results.get(timeout=DEADLINE):
                raise error


class ForkedRanks:
    """Stands where the driver's TrainerGroup does. Use it in a `with` block.

    `before_start` is a module-level function that each rank runs first, with its TrainerRank.
    """

    def __init__(self, compiled, before_start=None):
        ports = compiled.layout.ports.model_copy(update={"trainer": free_port(), "weight_sync": free_port()})
        self.compiled = compiled.model_copy(update={"layout": compiled.layout.model_copy(update={"ports": ports})})
        self.before_start = before_start
        self.pipes, self.processes = [], []

    def __enter__(self):
        try:
            for rank in range(len(self.compiled.layout.trainer)):
                ours, theirs = FORKS.Pipe()
                process = FORKS.Process(target=_serve, args=(self.compiled, rank, theirs))
                process.start()
                theirs.close()
                self.pipes.append(ours)
                self.processes.append(process)
            if self.before_start:
                self.call(self.before_start)
            self.replicas = self.call("start", "127.0.0.1")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()

    def call(self, action, *args):
        """Runs a TrainerRank's method by name, or a module-level function of a TrainerRank, on every rank."""
        return self._call_each(action, [args] * len(self.pipes))

    def _call_each(self, action, all_args):
        for pipe, args in zip(self.pipes, all_args, strict=True):
            pipe.send((action, args))
        results = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = wait(waiting, DEADLINE)
            assert ready, f"the ranks hang in {action}"
            succeeded, results[ready[0]] = ready[0].recv()
            if not succeeded:
                raise RankError(results[ready[0]])
        return [results[pipe] for pipe in self.pipes]

    def _by_replica(self, method, shares, argument):
        results = self._call_each(method, [(shares[replica], argument) for replica in self.replicas])
        return list(zip(self.replicas, results, strict=True))

    async def log_probs(self, shares, reference):
        return self._by_replica("log_probs", shares, reference)

    async def update(self, shares, lr):
        return self._by_replica("update", shares, lr)

    def saved_files(self, folder):
        """Saves a checkpoint, and returns the content of each rank's file, whose checksum must be right."""
        checksums = {path: value for own in self.call("save", folder) for path, value in own.items()}
        assert checksums == {path: zlib.crc32(path.read_bytes()) for path in folder.glob("*.distcp")}
        return [path.read_bytes() for path in checksums]

    def weights(self):
        """What the last rank exports, as fp32 arrays."""
        return self.call(_export)[-1]
