"""The head's supervisor: it owns the output, runs the driver, restarts it after a crash and decides the verdict."""

import contextlib
import os
import secrets
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..system import records, storage
from ..system.environment import STOP_FILE
from ..system.errors import CrashError, JobError, JobStopped
from ..system.logs import JOB_LOG, Log, mask_secrets
from ..system.processes import describe_exit
from ..system.verdict import Verdict, take_verdict
from . import protocol
from .beacon import beacon
from .config import RESUME_HINT
from .roster import Roster
from .runner import NodeRunner

# After a stop, the driver may finish its update and save it, unless it makes no progress for this long.
GRACE_SECONDS = 120
# During a stop, the head prints this often what it is waiting for.
REMINDER_SECONDS = 5
# How long the head waits for the workers to fetch its verdict.
PUBLISH_SECONDS = 10


@dataclass(frozen=True)
class Programs:
    """A runtime's commands. Each is given job.json; one that ends the job leaves a verdict beside it."""

    prepare: Sequence[str]
    driver: Sequence[str]
    saved_step: Callable[[], int]  # the newest checkpoint's, or 0
    doctor: Sequence[str] | None = None


class Head:
    def __init__(self, runner: NodeRunner, programs: Programs, flags: Sequence[str]) -> None:
        self.runner, self.config, self.programs, self.flags = runner, runner.config, programs, flags
        self.attempt = secrets.token_hex(8)
        self.roster = Roster(self.config, runner.token, self.attempt)
        self.job_log: Log | None = None  # open while this start owns the output
        self.driver: subprocess.Popen[bytes] | None = None
        self.num_restarts = 0
        self.stop_reason: str | None = None  # set once the driver has been asked to save and stop
        self.stopped_at = self.next_reminder_at = 0.0
        self.has_driver_stopped = False  # cleanly, so that its verdict says what is saved

    def run(self) -> Verdict:
        with contextlib.ExitStack() as until_published:
            verdict = self._run_locked(until_published)
            # A node that a platform starts late would otherwise fail a job that had already finished.
            is_awaited = self.config.platform and verdict.state == "succeeded" and not self.job_log
            self.roster.publish(verdict, self.config.join_timeout if is_awaited else PUBLISH_SECONDS)
        return verdict

    def _run_locked(self, until_published: contextlib.ExitStack) -> Verdict:
        with contextlib.ExitStack() as held:
            try:
                held.callback(os.close, records.lock_output(self.config.output))
                if self.config.platform and self.config.workers:
                    token = None if os.environ.get("RAY_AUTH_TOKEN", "").strip() else self.runner.token
                    until_published.enter_context(beacon(self.config.output, token, self._awaits_nodes))
                verdict = self._run_rounds()
            except Exception as error:
                verdict = Verdict.of(error, self.config.node)
            verdict = replace(verdict, reason=self._masked(verdict.reason))
            if self.job_log:
                with contextlib.suppress(OSError, JobError):
                    self._require_output(verdict)
                    records.update_status(self.config.output, state=verdict.state, reason=verdict.reason)
        return verdict

    def _awaits_nodes(self) -> bool:
        return bool(self.roster.missing()) and not (self.stop_reason or self.runner.stop_request.reason)

    def _masked(self, reason: str) -> str:
        """Masks the secrets that a hook's error may quote, since a reason goes to status.json and the report."""
        return mask_secrets(reason.encode(errors="replace"), self.config.job["secrets"]).decode()

    def _run_rounds(self) -> Verdict:
        while not (verdict := self._prepare()):
            records.update_status(self.config.output, state="starting", reason=None, head=self.config.node)
            verdict = self._run_round()
            self.runner.end_processes()
            self._require_output(verdict)
            self.runner.clear(verdict)
            if verdict.state == "stopped" and not self.has_driver_stopped:
                return Verdict("stopped", f"{verdict.reason}; {self._describe_lost_steps()}")
            if not verdict.is_crash or self.num_restarts >= self.config.restarts or self.stop_reason:
                break
            self._record_restart(self.num_restarts + 1, verdict.reason)
        return verdict

    def _record_restart(self, number: int, reason: str) -> None:
        self.num_restarts, count = number, f"{number} of {self.config.restarts}"
        self.roster.announce(num_restarts=number)
        self.runner.say(f"{reason}\nrestart {count}")
        status = records.read_status(self.config.output)
        cause = self._masked(reason).partition("\n")[0].partition(". The end of ")[0]
        line = f"{count}, after step {status.get('step', 0)}: {cause}"
        records.update_status(self.config.output, restarts=[*status.get("restarts", []), line])

    def _prepare(self) -> Verdict | None:
        """Prepares the output and claims it. Returns a verdict if the job is refused, or has already finished."""
        runner, output = self.runner, self.config.output
        flags = [*self.flags, "--restart"] if self.num_restarts else self.flags
        code, printed = runner.run([*self.programs.prepare, str(runner.job_file), *flags], self._watch_for_stop)
        verdict = take_verdict(runner.job_file)
        if code and not verdict:
            raise JobError(f"preparing {output} failed:\n{printed}")
        if not verdict and not self.job_log:
            records.claim(output, self.attempt)
            self.job_log = runner.add_log(runner.log.with_name(JOB_LOG))
            storage.retry_storage(runner.log.parent, lambda: runner.log.parent.mkdir(exist_ok=True))
            runner.add_log(runner.log)
            records.update_status(output, restarts=[])
            runner.say(f"results go to {output}")
        if printed:
            runner.say(printed)
        return verdict

    def _require_output(self, verdict: Verdict) -> None:
        """Raises, and stops writing to the output, if another start has taken it over or it stays out of reach."""
        try:
            if not records.is_taken_over(self.config.output, self.attempt):
                return
            problem = f"a later start has taken over {self.config.output}"
        except OSError as error:
            problem = str(error)
        self.job_log, self.runner.logs = None, []
        raise JobError(verdict.reason if problem in verdict.reason else f"{verdict.reason}\n{problem}")

    def _describe_lost_steps(self) -> str:
        saved = storage.retry_storage(self.config.output, self.programs.saved_step)
        done = records.read_status(self.config.output).get("step", 0)
        kept = f"the next start resumes from step {saved}" if saved else "there is no checkpoint to resume from"
        if done <= saved:
            return kept
        lost = f"step {done} is" if done == saved + 1 else f"steps {saved + 1}-{done} are"
        return f"{lost} lost, and {kept}"

    def _run_round(self) -> Verdict:
        """Runs Ray and the driver once. Each restart is a new round."""
        try:
            self.roster.announce(round=secrets.token_hex(8))
            self.runner.check(None if self.num_restarts else self.programs.doctor, self._watch)
            self.runner.release_terminal()
            self._start_cluster()
            return self._run_driver()
        except (JobError, JobStopped) as error:
            return Verdict.of(error)
        finally:
            self.driver = None
            self.roster.announce(is_ray_up=False)

    def _start_cluster(self) -> None:
        """Starts Ray, and waits until every worker has joined it."""
        deadline = time.monotonic() + self.config.join_timeout

        def watch_deadline() -> None:
            self._watch()
            if time.monotonic() <= deadline:
                return
            limit = f"within cluster.join_timeout ({self.config.join_timeout} s)"
            if not self.roster.head.is_ray_up:
                raise JobError(f"Ray on {self.config.node} did not start {limit}; raise that, or see {self.runner.log}")
            missing = ", ".join(self.roster.missing())
            if self.num_restarts:
                raise JobError(f"{missing} did not come back {limit}; repair the host or the network, {RESUME_HINT}")
            first = "see the platform's log of that node" if self.config.platform else "start the script on every node"
            raise JobError(f"{missing} did not join {limit}; {first}, and open the ports that the job's README lists")

        self.runner.say(f"starting Ray on {self.config.node}")
        self.runner.start_ray(watch_deadline)
        self.roster.announce(is_ray_up=True, ray_folder=str(self.runner.scratch))
        if missing := self.roster.missing():
            self.runner.say(waiting := f"waiting for {', '.join(missing)}")
            records.update_status(self.config.output, reason=f"{waiting} to join")
            self.runner.wait(lambda: not self.roster.missing(), watch_deadline)
            records.update_status(self.config.output, reason=None)
        if (number := max((worker.num_restarts for worker in self.roster.workers()), default=0)) > self.num_restarts:
            self._record_restart(number, f"the head, {self.config.node}, was started again while the job ran")

    def _run_driver(self) -> Verdict:
        assert self.job_log
        command = [*self.programs.driver, str(self.runner.job_file), self.attempt]
        driver = self.driver = self.runner.spawn_logged(command, self.job_log)
        stall = _StallWatch()

        def watch_progress() -> None:
            self._watch()
            of_workers = {worker.node: worker.progress for worker in self.roster.workers()}
            idle, now = stall.idle_seconds({self.config.node: self.runner.progress()} | of_workers), time.monotonic()
            if self.stop_reason and min(idle, now - self.stopped_at) > GRACE_SECONDS:
                raise JobStopped(f"{self.stop_reason}; nothing was saved, as the job hangs in {stall.last}")
            if self.stop_reason and now > self.next_reminder_at:
                self.next_reminder_at = now + REMINDER_SECONDS
                self._say_on_every_node(f"{now - self.stopped_at:.0f} s since the stop, and waiting for: {stall.last}")
            if idle > (timeout := self.config.job["stall_timeout"]):
                raise CrashError(f"no progress within stall_timeout ({timeout} s); the job hangs in {stall.last}")

        self.runner.wait(lambda: driver.poll() is not None, watch_progress)
        exit_reason = f"the driver on {self.config.node} {describe_exit(driver.returncode)}"
        verdict = take_verdict(self.runner.job_file) or Verdict("failed", exit_reason, is_crash=True)
        if verdict.is_crash:
            self._watch_for_stop()  # a scheduler's SIGTERM reaches the driver too, which may die of it first
        if self.stop_reason and verdict.state != "succeeded":
            self.has_driver_stopped = verdict.state == "stopped"
            return Verdict("stopped", f"{self.stop_reason}; {verdict.reason}")
        if verdict.is_crash:
            # The driver sees only that an actor is gone. A worker's next heartbeat may give the cause.
            crashed_at = time.monotonic()
            time.sleep(3 * protocol.HEARTBEAT_SECONDS if self.config.workers else 0)
            self._watch()
            if silent := self.roster.silent_since(crashed_at):
                raise self.roster.lost(f"{verdict.reason}\n{', '.join(silent)} has stopped answering")
        return verdict

    def _watch(self) -> None:
        self._watch_for_stop()
        self.roster.require_health()
        self.runner.require_ray()

    def _watch_for_stop(self) -> None:
        reason = self.runner.stop_request.reason or self.roster.stop_reason()
        if reason and (self.runner.stop_request.is_urgent or self.driver is None):
            raise JobStopped(reason)
        if reason and not self.stop_reason:
            if records.read_status(self.config.output).get("state") == "starting":
                raise JobStopped(reason)  # the models are still loading, so there is nothing to save
            self.stop_reason, self.stopped_at = reason, time.monotonic()
            (self.runner.round_folder / STOP_FILE).touch()
            action = "stopping" if self.config.job["runtime"] == "upstream" else "saving and stopping"
            self._say_on_every_node(f"{reason}; {action}. To stop at once and save nothing, run stop.sh --now")

    def _say_on_every_node(self, text: str) -> None:
        self.runner.say(text)
        self.roster.announce(messages=(*self.roster.head.messages[-3:], text))


class _StallWatch:
    """Measures the time since any node last reported progress."""

    def __init__(self) -> None:
        self.seen: dict[str, tuple[int, str]] = {}
        self.last, self.last_at = "starting the driver", time.monotonic()

    def idle_seconds(self, progress: dict[str, tuple[int, str]]) -> float:
        for node, (stamp, activity) in progress.items():
            if activity and self.seen.get(node) != (stamp, activity):
                self.seen[node] = (stamp, activity)
                self.last, self.last_at = f"{activity}, on {node}", time.monotonic()
        return time.monotonic() - self.last_at
