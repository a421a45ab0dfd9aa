"""Hooks for whole jobs, which a test steers through files in the folder that the job was started from."""

import asyncio
import itertools
import json
import os
import re
import sys
import zlib
from pathlib import Path

CALLS = itertools.count()


async def score(args, sample):
    """Varies from sample to sample, so that every step moves the weights."""
    status = Path(args.job.output, "status.json")
    rows = re.findall(r"\d\+\d", sample.prompt)
    while any(Path(f"hold-{name}").exists() for name in [f"after-{json.loads(status.read_text())['step']}", *rows]):
        Path("held").touch()
        await asyncio.sleep(0.05)
    if Path("raise").exists() and sample.label == 7:
        raise ValueError("no sevens")
    return zlib.crc32(sample.response.encode()) % 5 / 4


async def fail_once_a_checkpoint_exists(args, sample):
    if Path("raise-in-eval").exists() and Path(args.job.output, "checkpoints").exists():
        raise ValueError("the judge is down")
    return 1


async def score_and_record_environment(args, sample):
    names = [*args.job.env, *args.job.secrets, "HOME"]
    Path("environment.json").write_text(json.dumps({name: os.environ[name] for name in names}))
    return await score(args, sample)


async def score_and_count_calls(args, sample):
    """Once a step, appends the number of calls and returns that the driver has made so far to a file."""
    if not sys.getprofile():
        sys.setprofile(lambda *_: next(CALLS))
    if sample.index == 0:
        with open("calls", "a") as file:
            print(next(CALLS), file=file)
    return await score(args, sample)


async def score_and_break_sync(args, sample):
    """The first sync is over by now. Every later one does nothing."""
    from vime.runtime.driver.handover import Handover

    async def keep_the_weights(handover, version):
        pass

    Handover.weights_to_engines = keep_the_weights
    return await score(args, sample)


def flat_for_small_sums(args, sample):
    return 1 if sample.label < 3 else sample.index % 2


def ranked_advantage(rewards):
    return (rewards > rewards.mean()) - 0.5


def reinforce_loss(log_probs, advantages):
    return -advantages * log_probs if not Path("wrong-shape").exists() else log_probs.sum()
