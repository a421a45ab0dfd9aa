"""The job's main process. It starts the trainer and the engines on Ray, and then runs the job."""

import asyncio
import io
import json
import logging
import os
import signal
import sys
import sysconfig
from collections.abc import Coroutine
from contextlib import aclosing, chdir, closing, suppress
from pathlib import Path
from typing import Any, NoReturn, TextIO

import ray

from vime.runtime.driver.engines import EngineGroup
from vime.runtime.driver.guards import FlatGroupsWatch
from vime.runtime.driver.inputs import Inputs
from vime.runtime.driver.lifecycle import run_evaluation, run_job
from vime.runtime.driver.stop import StoppableLoop
from vime.runtime.driver.trainers import TrainerGroup
from vime.runtime.driver.verification import settled_start
from vime.runtime.engines.pool import EnginePool
from vime.runtime.output.checkpoints.manifest import Manifest
from vime.runtime.output.checkpoints.store import discard_partials
from vime.runtime.output.console import start_logging
from vime.runtime.output.journal import Journal
from vime.runtime.output.paths import Output
from vime.runtime.output.tracking import Tracking
from vime.runtime.system.environment import RUNTIME_ENV_FILE, SCRATCH_VARIABLE, STOP_FILE, own_address
from vime.runtime.system.errors import CrashError
from vime.runtime.system.processes import collect_rarely, exit_at_once
from vime.runtime.system.records import owns
from vime.runtime.system.storage import StorageError
from vime.runtime.system.verdict import Verdict, leave_verdict, reporting_errors
from vime.spec.backends.engine_args import max_num_seqs
from vime.spec.job_file import JobFile
from vime.spec.planning.paths import with_absolute_paths

log = logging.getLogger("vime.driver")


async def drive(compiled: JobFile, start: Manifest, attempt: str, stop: asyncio.Event) -> Verdict:
    """Starts the trainer and the engines while it loads the data, and then trains or evaluates."""
    job, output = compiled.job, Output.of(compiled.job)
    log.info(f"starting {job.rollout.backend}{f' and {job.train.backend}' * job.trains} with {job.model.path}")
    trainer, servers = TrainerGroup(compiled), EngineGroup(compiled)
    checkpoint = output.checkpoint(start.step) if start.step else None

    async def start_trainer() -> None:
        await trainer.create()
        if job.trains and not job.is_colocated:
            await trainer.start(checkpoint)

    starting = asyncio.gather(servers.start(), start_trainer())
    # Lets Ray send those calls first, since importing the hooks and loading the data block this thread.
    await asyncio.sleep(0.1)
    inputs = Inputs.load(job)
    endpoints, _ = await starting

    async def learn() -> Verdict:
        async with aclosing(inputs), EnginePool(endpoints, max_num_seqs(job), job.rollout.data_parallel) as engines:
            if job.is_colocated:  # the engines have sized their KV caches on empty devices, and now free them
                await engines.sleep()
                await trainer.start(checkpoint)
            await trainer.connect(endpoints)
            with Tracking(job, start.step) as tracking:
                listeners = [tracking.record, FlatGroupsWatch(job).record]
                num_steps = inputs.source.num_steps(start.step, start.data_position)
                with closing(Journal(output, attempt, start.step, num_steps, listeners)) as journal:
                    if not job.trains:
                        return await run_evaluation(inputs, engines, journal, stop)
                    return await run_job(compiled, inputs, trainer, engines, journal, start, stop)

    return await _unless_an_engine_dies(learn(), servers)


async def _unless_an_engine_dies(work: Coroutine[Any, Any, Verdict], servers: EngineGroup) -> Verdict:
    working, watching = asyncio.create_task(work), asyncio.create_task(servers.watch())
    await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    if working.done() and isinstance(working.exception(), CrashError):
        await asyncio.wait([watching], timeout=5)  # a dead engine's log explains more than a broken connection
    if watching.done():
        working.cancel()
        await asyncio.wait([working])  # it completes a checkpoint that is being written
        watching.result()
    return working.result()


def _join_ray(compiled: JobFile, job_file: Path) -> None:
    # Ray puts the working folder first on its workers' path, where a vime/ would replace the installed package.
    with chdir(sysconfig.get_path("stdlib")):
        ray.init(
            f"{own_address()}:{compiled.layout.ports.ray}",
            runtime_env=json.loads(job_file.with_name(RUNTIME_ENV_FILE).read_bytes()),
            log_to_driver=False,
            logging_level=logging.ERROR,
            _node_ip_address=own_address(),
        )
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # every child that a hook forks would inherit Ray's handler


def _run(job_file: Path, attempt: str, terminal: TextIO) -> Verdict:
    collect_rarely()
    compiled = JobFile.read(job_file)
    compiled = compiled.model_copy(update={"job": with_absolute_paths(compiled.job)})
    output = Output.of(compiled.job)
    start_logging(compiled.job, terminal)
    _join_ray(compiled, job_file)
    stop_file = Path(os.environ[SCRATCH_VARIABLE], STOP_FILE)
    start = settled_start(compiled, job_file, attempt, stop_file)
    # Not asyncio.run: at its end, it would wait for a hook that ignores being cancelled.
    loop = StoppableLoop(stop_file)
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)  # after the first failure, the others only repeat it
    try:
        return loop.run_until_complete(drive(compiled, start, attempt, loop.stop_request))
    finally:
        if not isinstance(sys.exception(), StorageError):
            with suppress(OSError):
                if owns(output.root, attempt):
                    discard_partials(output)  # on a full disk, this makes room for the status


def main() -> NoReturn:
    """The entry point. The supervisor's arguments are job.json, the attempt's id, and a descriptor of the terminal."""
    job_file, attempt, descriptor = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    os.set_inheritable(descriptor, False)
    terminal = io.TextIOWrapper(io.FileIO(descriptor, "w"), sys.stderr.encoding, "backslashreplace", write_through=True)
    with reporting_errors(job_file):
        leave_verdict(job_file, _run(job_file, attempt, terminal))
    logging.shutdown()
    exit_at_once(0)  # the supervisor ends the actors, and a hook's threads must not keep the job alive
