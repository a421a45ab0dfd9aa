"""The supervisor of every node but the head: it joins each of the head's rounds, until the head sends a verdict."""

import contextlib
import secrets
import shutil
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..system import records
from ..system.environment import JOB_FILE, head_address, own_address
from ..system.errors import CrashError, JobError, JobStopped
from ..system.verdict import Verdict
from . import protocol
from .config import RESUME_HINT
from .runner import NodeRunner

# A network file system may show another host's new file this much later.
SHARED_STORAGE_SECONDS = 65


class _RoundOver(Exception):
    """Interrupts a wait: the head has ended the job, has begun another round, or is lost."""


class Worker:
    def __init__(self, runner: NodeRunner, doctor: Sequence[str] | None) -> None:
        self.runner, self.config, self.doctor = runner, runner.config, doctor
        self.state = protocol.WorkerState(self.config.node, self.config.digest, secrets.token_hex(8))
        self.head, self.heard_at = protocol.HeadState(), time.monotonic()
        self.printed: tuple[str, ...] = ()  # the head's messages that are printed already
        self.num_restarts, self.is_checked = 0, False
        self.problem: JobError | None = None  # found by the heartbeat's thread

    def run(self) -> Verdict:
        self.runner.say(f"waiting for the head, {self.config.head} at {head_address()}")
        self.runner.release_terminal()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        try:
            while not self.head.verdict:
                with contextlib.suppress(_RoundOver):
                    self._follow_round()
        except Exception as error:
            return self._leave(Verdict.of(error, self.config.node))
        return self._leave(self.head.verdict)

    def _follow_round(self) -> None:
        runner = self.runner
        runner.clear(self.state.verdict)
        if self.head.round != self.state.round:
            self.state = replace(self.state, round=self.head.round, has_joined=False, verdict=None)
        runner.wait(lambda: self.state.round and not self.state.verdict, self._watch)  # or else for the next round
        if not self.is_checked:
            self._require_shared_output()
            runner.logs = []
            runner.add_log(runner.log)
            runner.check(self.doctor, self._watch)
            self.is_checked = True
        runner.wait(lambda: self.head.is_ray_up and self.head.round == self.state.round, self._watch)
        runner.start_ray(self._watch)
        self.state.has_joined = True
        runner.say(f"joined {self.config.head}, which shows the job's progress")
        runner.wait(lambda: False, self._watch)

    def _require_shared_output(self) -> None:
        deadline = time.monotonic() + min(SHARED_STORAGE_SECONDS, self.config.join_timeout / 2)
        output, attempt = self.config.output, self.head.attempt
        self.runner.wait(lambda: records.owns(output, attempt) or time.monotonic() > deadline, self._watch)
        if not records.owns(output, attempt):
            raise JobError(
                f"{self.config.node} does not see what {self.config.head} writes to {output}; "
                "output_root must be storage that all nodes share"
            )
        if not records.is_locked(output):
            self.runner.say(
                f"warning: locks on {output} do not reach other hosts (is it mounted nolock or localflock?), so "
                "only the head's host can refuse a second start, or tell `vime status` that the job is alive"
            )

    def _watch(self) -> None:
        head, stop = self.head, self.runner.stop_request
        for line in head.messages:
            if line not in self.printed:
                self.runner.say(line)
        self.printed = head.messages
        if head.verdict or head.round != self.state.round:
            raise _RoundOver
        if self.problem:
            raise self.problem
        if stop.reason and (stop.is_urgent or not head.attempt):
            raise JobStopped(stop.reason)
        self._require_head(silence=time.monotonic() - self.heard_at)
        try:
            self.runner.require_ray()
        except CrashError as error:
            # This node's Ray also exits when the head's does. Only the head knows which came first.
            self.state.verdict = Verdict.of(error)

    def _require_head(self, silence: float) -> None:
        head, timeout = self.config.head, self.config.join_timeout
        if self.head.attempt and silence > protocol.SILENCE_SECONDS:
            self._await_lost_head(silence)
        if not self.head.attempt and silence > timeout:
            raise JobError(
                f"the head, {head}, did not answer at {head_address()}:{self.config.ports['supervisor']} within "
                f"cluster.join_timeout ({timeout} s); start its script, and open the ports in the job's README"
            )

    def _await_lost_head(self, silence: float) -> None:
        """With a restart left, gives up this round once, and then allows the head `join_timeout` to come back."""
        config, limit = self.config, f"cluster.join_timeout ({self.config.join_timeout} s)"
        cause = f"the head, {config.head}, has been silent for {protocol.SILENCE_SECONDS} s"
        if self.num_restarts >= config.restarts:
            raise JobError(config.describe_lost_node(f"{cause}: its host or the network is down", self.num_restarts))
        if silence > protocol.SILENCE_SECONDS + config.join_timeout:
            fix = f"repair its host or the network, {RESUME_HINT}"
            raise JobError(f"the head, {config.head}, did not come back within {limit}; {fix}")
        if reason := self.runner.stop_request.reason:
            raise JobStopped(reason)
        # The head may not have noticed the silence. This verdict makes it begin a new round too.
        cut_off = Verdict("failed", f"{config.node} lost contact with the head, {config.head}", is_crash=True)
        if self.state.verdict != cut_off:
            self.state = replace(self.state, verdict=cut_off)
            self.runner.say(f"{cause}; waiting for it to come back, for up to {limit}")
            raise _RoundOver

    def _send_heartbeats(self) -> None:
        while not self.state.is_leaving:
            self._call_head()
            time.sleep(protocol.HEARTBEAT_SECONDS)

    def _call_head(self) -> None:
        config, runner = self.config, self.runner
        state = replace(
            self.state,
            num_restarts=self.num_restarts,
            stop_reason=runner.stop_request.reason,
            progress=runner.progress(),
        )
        try:
            head = protocol.exchange(own_address(), (head_address(), config.ports["supervisor"]), runner.token, state)
        except protocol.WrongToken:
            self.problem = JobError(
                f"{config.node} has another RAY_AUTH_TOKEN than {config.head}; export the same on every node"
            )
        except OSError:
            return
        else:
            is_new_head = self.head.attempt not in ("", head.attempt)
            if is_new_head and self.num_restarts >= config.restarts:
                cause = f"the head, {config.head}, was started again while the job ran"
                self.problem = JobError(config.describe_lost_node(cause, self.num_restarts))
            else:
                self.num_restarts = max(self.num_restarts + is_new_head, head.num_restarts)
                self.heard_at, self.head = time.monotonic(), head

    def _leave(self, verdict: Verdict) -> Verdict:
        self.state = replace(self.state, verdict=verdict, is_leaving=True)
        if not self.head.verdict and not self.problem:
            self._call_head()
        self.runner.end_processes()
        with contextlib.suppress(OSError):
            if not records.owns(self.config.output, self.head.attempt):
                self.runner.logs = []
        self.runner.clear(verdict)
        # An older Ray keeps its files under the head's path on every node. Only the head's own folder has a job file.
        if self.head.ray_folder and not Path(self.head.ray_folder, JOB_FILE).exists():
            shutil.rmtree(self.head.ray_folder, ignore_errors=True)
        return verdict
