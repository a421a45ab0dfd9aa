"""The job's main process. It puts trainer and engines on Ray, and runs the loop until it ends or one dies."""

import asyncio
import json
import logging
import os
import signal
import sys
from collections.abc import Coroutine
from contextlib import aclosing, closing, suppress
from pathlib import Path
from typing import Any

import ray

from vime.runtime.checkpoints.manifest import Manifest
from vime.runtime.checkpoints.store import discard_partials
from vime.runtime.engines.group import EngineGroup
from vime.runtime.engines.pool import EnginePool
from vime.runtime.entry import START_FILE, reporting_verdict
from vime.runtime.errors import CrashError
from vime.runtime.flat_groups import FlatGroupsWatch
from vime.runtime.garbage import collect_rarely
from vime.runtime.inputs import Inputs
from vime.runtime.journal import Journal, start_logging
from vime.runtime.loop import train
from vime.runtime.output import Output
from vime.runtime.run import Run
from vime.runtime.supervisor.plan import RUNTIME_ENV_FILE, own_address
from vime.runtime.supervisor.records import owns
from vime.runtime.supervisor.verdict import Verdict
from vime.runtime.tracking import Tracking
from vime.runtime.trainers.group import TrainerGroup
from vime.spec.job_file import JobFile

log = logging.getLogger("vime.driver")


async def drive(compiled: JobFile, start: Manifest, attempt: str, stop: asyncio.Event) -> Verdict:
    job, output = compiled.job, Output.of(compiled.job)
    log.info(f"starting {job.rollout.backend} and {job.train.backend} with {job.model.path}")
    trainer, servers = TrainerGroup(compiled), EngineGroup(compiled)
    checkpoint = output.checkpoint(start.step) if start.step else None

    async def start_trainer() -> None:
        await trainer.create()
        if not job.is_colocated:
            await trainer.start(checkpoint)

    starting = asyncio.gather(servers.start(), start_trainer())
    # Lets those calls go out. Users' hooks are imported on this thread, which the data then keeps busy.
    await asyncio.sleep(0.1)
    inputs = Inputs.load(job)
    endpoints, _ = await starting

    async def learn() -> int:
        async with aclosing(inputs), EnginePool(endpoints) as engines:
            if job.is_colocated:  # the engines have measured an empty device, and now make room
                await engines.sleep()
                await trainer.start(checkpoint)
            await trainer.connect(endpoints)
            with Tracking(job, start.step) as tracking:
                listeners = [tracking.record, FlatGroupsWatch(job).record]
                with closing(Journal(output, attempt, start.step, inputs.num_steps, listeners)) as journal:
                    run = Run(compiled, inputs, trainer, engines, journal, start, stop)
                    await train(run)
                    return run.trained.number

    num_steps = await _unless_an_engine_dies(learn(), servers)
    return Verdict("succeeded", f"{num_steps} steps are done; the model is in {output.model}")


async def _unless_an_engine_dies(work: Coroutine[Any, Any, int], servers: EngineGroup) -> int:
    working, watching = asyncio.create_task(work), asyncio.create_task(servers.watch())
    await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    if working.done() and isinstance(working.exception(), CrashError):
        await asyncio.wait([watching], timeout=5)  # a dead engine's log says more than a broken connection
    if watching.done():
        watching.result()
    return working.result()


def main(job_file: Path, attempt: str) -> None:
    collect_rarely()
    compiled = JobFile.read(job_file)
    output = Output.of(compiled.job)
    start_logging(output)
    ray.init(
        f"{own_address()}:{compiled.layout.ports.ray}",
        runtime_env=json.loads(job_file.with_name(RUNTIME_ENV_FILE).read_bytes()),
        log_to_driver=False,
        logging_level=logging.ERROR,
        _node_ip_address=own_address(),
    )
    start = Manifest.model_validate_json(job_file.with_name(START_FILE).read_bytes())
    # Not asyncio.run: at its end, it would wait for a hook that ignores being cancelled.
    loop, stop = asyncio.new_event_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)  # after the first failure, the rest only echo it
    try:
        raise loop.run_until_complete(drive(compiled, start, attempt, stop))
    finally:
        if owns(output.root, attempt):
            discard_partials(output)  # on a full disk, this makes room to say what happened


if __name__ == "__main__":
    with reporting_verdict(Path(sys.argv[1])):
        main(Path(sys.argv[1]), sys.argv[2])
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(0)  # the supervisor ends the actors, and a hook's threads must not keep the job alive
