"""The head's record of the workers, which their heartbeats keep up to date."""

import errno
import time
from dataclasses import replace
from functools import cache
from socketserver import TCPServer
from typing import Any, NamedTuple

from ..system.environment import own_address
from ..system.errors import CrashError, JobError, JobStopped
from ..system.network import resolve
from ..system.verdict import Verdict
from . import protocol
from .config import NodeConfig
from .protocol import SILENCE_SECONDS, HeadState, WorkerState

_resolved = cache(resolve)


class _Heartbeat(NamedTuple):
    state: WorkerState
    received_at: float
    knows_verdict: bool

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() - self.received_at > SILENCE_SECONDS


class Roster:
    def __init__(self, config: NodeConfig, token: str, attempt: str) -> None:
        self.config, self.head = config, HeadState(attempt)
        self._latest: dict[str, _Heartbeat] = {}  # the server's threads write to it, so iterate over a copy
        self._interrupted: dict[str, str] = {}  # by round: a worker that was started again during it
        self._problem: JobError | None = None
        self._server: TCPServer | None = None
        self._rejected: set[str] = set()
        if config.workers:
            port = config.ports["supervisor"]
            try:
                self._server = protocol.serve((own_address(), port), token, self._answer, self._rejected)
            except OSError as error:
                problem = f"port {port} is taken ({error.strerror}); choose another cluster.ports.base"
                if error.errno == errno.EADDRNOTAVAIL:
                    problem = f"no interface has {own_address()}; run this host's own script, or correct cluster.nodes"
                self._problem = JobError(f"on {config.node}, {problem}")

    def announce(self, **changes: Any) -> None:
        """Changes the state that the workers get with their next heartbeat."""
        self.head = replace(self.head, **changes)

    def _answer(self, worker: WorkerState) -> HeadState:
        name, head, previous = worker.node, self.head, self._latest.get(worker.node)
        if worker.digest != self.config.digest:
            refusal = JobError(
                f"{name} holds another compilation of the job than {self.config.node} "
                f"({worker.digest}, not {self.config.digest}); give every node the same generated folder"
            )
            if previous is None and name in self.config.workers:  # not another job's node, on the same port
                self._latest[name] = _Heartbeat(worker, time.monotonic(), knows_verdict=True)
                self._problem = self._problem or refusal
            return replace(head, verdict=Verdict.of(refusal))
        if previous and previous.state.process != worker.process and previous.state.has_joined:
            self._interrupted[previous.state.round] = name
        self._latest[name] = _Heartbeat(worker, time.monotonic(), knows_verdict=bool(head.verdict))
        return head

    def workers(self) -> list[WorkerState]:
        return [heartbeat.state for heartbeat in self._latest.copy().values()]

    def missing(self) -> list[str]:
        """The workers that have not joined this round."""
        joined = {worker.node for worker in self.workers() if worker.has_joined and worker.round == self.head.round}
        return [name for name in self.config.workers if name not in joined]

    def silent_since(self, moment: float) -> list[str]:
        return [name for name, heartbeat in self._latest.copy().items() if heartbeat.received_at < moment]

    def stop_reason(self) -> str | None:
        return next((worker.stop_reason for worker in self.workers() if worker.stop_reason), None)

    def require_health(self) -> None:
        """Raises if a worker has failed, is lost, or cannot join. A loss counts once: only in the worker's round."""
        if self._problem:
            raise self._problem
        if name := self._interrupted.get(self.head.round):
            raise self.lost(f"{name} was started again while the job ran")
        for name, heartbeat in self._latest.copy().items():
            verdict, is_in_round = heartbeat.state.verdict, heartbeat.state.round == self.head.round
            if verdict and not verdict.is_crash:
                raise (JobStopped if verdict.state == "stopped" else JobError)(verdict.reason)
            if verdict and is_in_round:
                raise CrashError(verdict.reason)
            if heartbeat.is_overdue and is_in_round:
                raise self.lost(f"{name} has been silent for {SILENCE_SECONDS} s: its host or the network is down")
        for name in self._with_wrong_token():
            raise JobError(f"{name} has another RAY_AUTH_TOKEN than {self.config.node}; export the same on every node")

    def lost(self, cause: str) -> CrashError:
        return CrashError(self.config.describe_lost_node(cause, self.head.num_restarts))

    def _with_wrong_token(self) -> list[str]:
        """The workers that have only ever sent a wrong token. Others do not count, so no outsider can end a job."""
        unknown = (name for name in self.config.workers if name not in self._latest)
        hosts = {name: self.config.addresses[name] for name in unknown} if self._rejected else {}
        return [name for name, host in hosts.items() if host and _resolved(host) in self._rejected]

    def publish(self, verdict: Verdict, patience: float) -> None:
        """Waits until every reachable worker has the verdict, and closes the server."""
        self.announce(verdict=verdict)
        deadline = time.monotonic() + patience
        if self._server:
            while self._uninformed() and time.monotonic() < deadline:
                time.sleep(0.05)
            self._server.shutdown()
            self._server.server_close()

    def _uninformed(self) -> set[str]:
        latest = self._latest.copy().items()
        done = {name for name, beat in latest if beat.knows_verdict or beat.state.is_leaving or beat.is_overdue}
        return set(self.config.workers) - done - set(self._with_wrong_token())
