"""Starts and monitors an engine's process on one of its nodes. It runs as a Ray actor."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

from vime.runtime.devices import EngineLaunch, device_of
from vime.runtime.engines import vllm
from vime.runtime.models.files import model_folder
from vime.runtime.output.paths import Output
from vime.runtime.system.environment import own_address
from vime.runtime.system.errors import CrashError, JobError
from vime.runtime.system.heartbeat import report_progress
from vime.runtime.system.processes import describe_exit, log_tail, spawn
from vime.runtime.transports.endpoint import SECRET_VARIABLE, Endpoint
from vime.spec.backends.engine_args import max_num_seqs
from vime.spec.job_file import JobFile
from vime.spec.planning.layout import EngineLayout


class EngineHost:
    """One node's process of an engine. The first node runs the server, and any other only vLLM's workers."""

    def __init__(
        self, compiled: JobFile, engine: EngineLayout, secret: str, node_rank: int = 0, first_address: str = ""
    ) -> None:
        self.compiled, self.engine, self.node_rank = compiled, engine, node_rank
        self.part = engine.parts[node_rank]
        self.name = f"engine {engine.index} on {self.part.node}"
        address = first_address if node_rank else own_address()
        self.endpoint = Endpoint(f"engine {engine.index} on {engine.node}", address, engine.port, secret)
        suffixes = ["", *(f"-{part.node}" for part in engine.parts[1:])]
        self.logs = [Output.of(compiled.job).logs / f"engine-{engine.index}{suffix}.log" for suffix in suffixes]
        self.log = self.logs[node_rank]
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> Endpoint:
        """Starts the process. On the first node, it returns once the whole engine is healthy."""
        launch = device_of(self.compiled, self.part.node).engine_launch(self.engine)
        command, env = self._command(launch)
        env = os.environ | launch.env | env | {SECRET_VARIABLE: self.endpoint.secret}
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            self.log_start = log.tell()  # an earlier run's lines come before
            self.process = spawn(command, env=env, output=log)
        timeout = self.compiled.job.stall_timeout
        deadline = time.monotonic() + timeout
        while not self.node_rank and not self.endpoint.is_healthy():
            report_progress(f"starting {self.endpoint.name}")
            if self.process.poll() is not None:
                raise JobError(self._failure(f"{describe_exit(self.process.returncode)} while starting"))
            if time.monotonic() > deadline:
                raise JobError(self._failure(f"was not healthy within stall_timeout ({timeout} s)"))
            time.sleep(0.2)
        return self.endpoint

    def watch(self) -> None:
        """Monitors the process. It never returns, and raises when that exits, hangs or reports a failure."""
        assert self.process is not None
        if self.node_rank:  # an idle server stays healthy when these workers die
            raise CrashError(self._failure(describe_exit(self.process.wait())))
        # Shorter than stall_timeout, whose error could not name the engine.
        timeout, answered_at = self.compiled.job.stall_timeout // 2, time.monotonic()
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                raise CrashError(self._failure(describe_exit(self.process.wait(1))))
            is_healthy = self.endpoint.is_healthy()
            if is_healthy is False:
                raise CrashError(self._failure("reports that it is no longer healthy"))
            if is_healthy:
                answered_at = time.monotonic()
            elif time.monotonic() - answered_at > timeout:
                raise CrashError(self._failure(f"hangs: no answer in {timeout} s, half of stall_timeout"))

    def close(self) -> None:
        if self.process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def _command(self, launch: EngineLaunch) -> tuple[list[str], dict[str, str]]:
        job = self.compiled.job
        if job.rollout.backend == "vllm":
            return vllm.command(self.compiled, self.engine, self.endpoint.address, launch, self.node_rank)
        settings = {
            "model": str(model_folder(job.model.path)),
            "dtype": job.model.dtype,
            "config_overrides": job.model.config_overrides,
            "host": self.endpoint.address,
            "port": self.engine.port,
            "max_num_seqs": max_num_seqs(job),
            # Other runs must repeat exactly. An agent's calls arrive at any time anyway.
            "is_continuous": job.train.overlap > 1 or bool(job.rollout.agent),
        }
        return [sys.executable, "-P", "-m", "vime.runtime.engines.transformers.server", json.dumps(settings)], {}

    def _failure(self, what: str) -> str:
        message = f"{self.name} {what}. The end of {self.log}:\n{log_tail(self.log)}"
        if others := [log.name for log in self.logs if log != self.log]:
            message += f"\nThe engine's other nodes write to {', '.join(others)}"
        error = vllm.first_error(self.log.read_bytes()[self.log_start :].decode(errors="replace"))
        return f"{message}\nThe first error in that log: {error}" if error else message
