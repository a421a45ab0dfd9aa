"""The floor for a weight sync: the model's bytes as one tensor, from one process to another over gloo."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks.figures import Figure
from benchmarks.runs import ADDITION, Run
from vime.runtime.models.files import model_folder
from vime.runtime.models.loading import load_model
from vime.runtime.system.environment import SCRATCH_VARIABLE
from vime.runtime.transports.gloo import join_group
from vime.runtime.transports.rendezvous import SYNC_TIMEOUT, open_store
from vime.spec.loading.loader import load

ROUNDS = 9


def sync_figure(work: str, run: Run, folder: Path, target: float) -> Figure:
    model = load(ADDITION).job.model
    num_bytes = sum(weight.nbytes for weight in load_model(model_folder(model.path), model.dtype).parameters())
    ours, bare = run.median("sync_seconds"), broadcast_seconds(num_bytes, folder)
    return Figure.at_most(work, ours / bare, target, f"{ours:.3f} s, {bare:.3f} s for {num_bytes / 1e6:.0f} MB")


def broadcast_seconds(num_bytes: int, folder: Path) -> float:
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        return max(pool.map(partial(_take_part, num_bytes, folder), [0, 1]))


def _take_part(num_bytes: int, folder: Path, rank: int) -> float:
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", SCRATCH_VARIABLE: str(folder)}  # they meet through a file there
    group = join_group(open_store("127.0.0.1", 0, rank, 2, SYNC_TIMEOUT), rank, 2)
    tensor, seconds = torch.ones(num_bytes, dtype=torch.uint8), []
    for _ in range(ROUNDS):
        group.barrier().wait()
        start = time.monotonic()
        group.broadcast(tensor, 0).wait()
        seconds.append(time.monotonic() - start)
    return median(seconds)
