"""Reward functions as users write them, and some that misbehave."""

import ctypes
import os
import subprocess
import time
from pathlib import Path

import numpy as np

from vime.runtime.system.workers.server import UNTIMED


def parts(args, sample):
    return {"score": 0.5, "is_long": np.bool_(len(sample.response) > 2), "prediction": "7", "missing": None}


async def halved_math(args, sample):
    return await args.score(sample, "math") / 2


async def recursive(args, sample):
    return await args.score(sample)


def no_key(args, sample):
    return {"accuracy": 1}


def fails_on_odd_labels(args, sample):
    return 1 / (1 - sample.label % 2)


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    is_right = solution_str == ground_truth
    return {"score": 2 * is_right + extra_info["index"], "acc": is_right, data_source: 1, "pid": os.getpid()}


def like_verls_gsm8k(solution_str, ground_truth, method="strict"):
    return float(solution_str == ground_truth)


def needs_more(data_source, solution_str, ground_truth, sandbox_url):
    return 0


def uses_args(args, sample):
    sample.remove_sample, sample.metadata["seen"] = True, True
    return len(args.tokenizer.encode(sample.response)) * args.factor


def obeys(args, sample):
    """Does each thing that the response names, and writes the ids of its processes to the file in the label."""
    pids = [os.getpid()]
    if "fork" in sample.response and not (pids.append(os.fork()) or pids[-1]):
        time.sleep(600)
    if "daemon" in sample.response:
        pids.append(int(subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True)))
    Path(f"{sample.label}.partial").write_text(" ".join(map(str, pids)))
    os.rename(f"{sample.label}.partial", sample.label)
    if "load" in sample.response:
        with UNTIMED.get()():
            time.sleep(2.5)
    if "hang" in sample.response:
        time.sleep(600)
    if "segfault" in sample.response:
        ctypes.string_at(0)
    if "exit" in sample.response:
        os._exit(3)
    if "raise" in sample.response:
        raise ValueError("no")
    return 1
