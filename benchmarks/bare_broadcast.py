"""The floor for a weight sync: the model's bytes as one tensor, from one process to another over gloo."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median

import torch

from benchmarks.figures import Figure
from benchmarks.runs import ADDITION, Run
from vime.runtime.hugging_face import load_model
from vime.runtime.model_files import model_folder
from vime.runtime.supervisor.network import free_port_block
from vime.runtime.transports.gloo import join_group
from vime.spec.loader import load

ROUNDS = 9


def sync_figure(work: str, run: Run) -> Figure:
    model = load(ADDITION).job.model
    num_bytes = sum(weight.nbytes for weight in load_model(model_folder(model.path), model.dtype).parameters())
    ours, bare = run.median("sync_seconds"), broadcast_seconds(num_bytes)
    return Figure.at_most(work, ours / bare, 1.5, f"{ours:.3f} s, {bare:.3f} s for {num_bytes / 1e6:.0f} MB")


def broadcast_seconds(num_bytes: int) -> float:
    port = free_port_block()
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        return max(pool.map(_take_part, [0, 1], [port] * 2, [num_bytes] * 2))


def _take_part(rank: int, port: int, num_bytes: int) -> float:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    group, tensor, seconds = join_group("127.0.0.1", port, rank, 2), torch.ones(num_bytes, dtype=torch.uint8), []
    for _ in range(ROUNDS):
        group.barrier().wait()
        start = time.monotonic()
        group.broadcast(tensor, 0).wait()
        seconds.append(time.monotonic() - start)
    return median(seconds)
