"""Runs a job's processes on this machine, for the head and the workers alike: checks, Ray, logs and clean-up."""

import contextlib
import importlib.metadata
import os
import secrets
import shlex
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

from ..system import environment
from ..system.environment import head_address, own_address
from ..system.errors import CrashError, JobError
from ..system.logs import Log, relay
from ..system.network import is_port_free
from ..system.processes import describe_exit, end_descendants, log_tail, reap_orphans, spawn
from ..system.storage import retry_storage
from ..system.verdict import Verdict
from .config import NodeConfig
from .control import StopRequest, StopSocket

POLL_SECONDS = 0.05
_RAY_TRIES = 3
_RELAY_SECONDS = 5  # a process that cannot be killed keeps its pipe open
_FIRST_RAY_WITH_TOKENS = (2, 52)


class NodeRunner:
    """This node's processes. A method that waits keeps calling its `watch` argument, which raises to interrupt it."""

    def __init__(self, config: NodeConfig, ray_command: Sequence[str], release: Callable[[], None] | None) -> None:
        self.config, self.ray_command, self._release = config, ray_command, release
        self.token, self._stop_socket = _token(config), StopSocket(config)
        self.stop_request = StopRequest(config.node)
        self.log = config.output / "logs" / f"{config.node}.log"
        self.logs: list[Log] = []  # none until this start is known to be the output's owner
        self._relays: list[threading.Thread] = []
        self.ray: subprocess.Popen[bytes] | None = None
        # Ray's socket paths must be short, so TMPDIR is not used.
        self.scratch = Path(tempfile.mkdtemp(prefix="vime-", dir="/tmp"))
        for name, content in config.files.items():
            (self.scratch / name).write_bytes(content)
        self.job_file = self.scratch / environment.JOB_FILE
        self.round_folder = self.scratch / "round"
        self.round_folder.mkdir()
        self.env = self._job_environment()

    def close(self) -> None:
        self.clear()
        shutil.rmtree(self.scratch, ignore_errors=True)
        self._stop_socket.close()

    def add_log(self, path: Path) -> Log:
        """Copies this node's later messages to a file."""
        self.logs.append(log := Log(path, self.config.job["secrets"]))
        return log

    def say(self, text: str) -> None:
        """Prints and logs a message. It never raises, so a job ends properly even with a full disk or no terminal."""
        with contextlib.suppress(OSError):
            print(f"vime: {text}", file=sys.stderr, flush=True)
        self._stop_socket.send(f"vime: {text}\n")
        for log in self.logs:
            log.append(f"{time.strftime('%F %T')} {text}\n".encode(errors="replace"))

    def release_terminal(self) -> None:
        if self._release:
            status = shlex.join(["vime", "status", str(self.config.output)])
            self.say(f"going on in the background; follow it with `{status}`, or in {self.log.parent}")
            self._release()
            self._release = None

    def wait(self, is_done: Callable[[], object], watch: Callable[[], None]) -> None:
        while not is_done():
            watch()
            reap_orphans()
            time.sleep(POLL_SECONDS)

    def run(self, command: Sequence[str], watch: Callable[[], None]) -> tuple[int, str]:
        """Runs a short command, and returns its exit code and output."""
        with tempfile.TemporaryFile(dir=self.scratch) as output:
            process = spawn(command, self.env, output)
            self.wait(lambda: process.poll() is not None, watch)
            output.seek(0)
            return process.returncode, output.read().decode(errors="replace").strip()

    def spawn_logged(self, command: Sequence[str], log: Log) -> subprocess.Popen[bytes]:
        """Starts a command whose output, and its children's, goes to the terminal and to `log`.

        It gets one more argument: a descriptor of the terminal alone, for a progress bar.
        """
        terminal = os.dup(2)
        errors = subprocess.STDOUT if os.path.sameopenfile(1, 2) else subprocess.PIPE  # one pipe keeps their order
        try:
            process = spawn([*command, str(terminal)], self.env, subprocess.PIPE, errors=errors, pass_fds=[terminal])
        finally:
            os.close(terminal)
        self._relays += [
            relay(pipe, number, log) for number, pipe in [(1, process.stdout), (2, process.stderr)] if pipe
        ]
        return process

    def check(self, doctor: Sequence[str] | None, watch: Callable[[], None]) -> None:
        if doctor:
            code, report = self.run([*doctor, str(self.job_file), "--node", self.config.node], watch)
            self.end_processes()  # those that a hook started at its import, and will start again in the driver
            if code:
                raise JobError(f"{self.config.node} is not ready:\n{report}")
            self.say(report)
        else:
            self._require_secrets_and_ports()
        if self.env["RAY_AUTH_MODE"] != "token":
            is_exposed = own_address() != "127.0.0.1"
            risk = "apply the firewall rules in the job's README" if is_exposed else "this host's users can reach it"
            self.say(f"warning: this Ray has no authentication; {risk}")

    def _require_secrets_and_ports(self) -> None:
        """The minimal checks for when doctor does not run: in an upstream job, and at a restart."""
        if unset := [name for name in self.config.job["secrets"] if not os.environ.get(name)]:
            raise JobError(f"the spec's secrets name {', '.join(unset)}; export that on {self.config.node}")
        ports = self.config.listening_ports().items()
        if taken := [f"{port} ({name})" for name, port in ports if not is_port_free(own_address(), port)]:
            raise JobError(f"on {self.config.node}, port {', '.join(taken)} is taken; change cluster.ports.base")

    def start_ray(self, watch: Callable[[], None]) -> None:
        """Starts Ray, with retries: it gives its own agents a fixed 15 s to start, which a busy host can miss."""
        for tries_left in reversed(range(_RAY_TRIES)):
            ray = self._try_ray(watch)
            if ray.poll() is None or not tries_left:
                break
            self.say(f"Ray on {self.config.node} {describe_exit(ray.returncode)} while starting; trying again")
            self.clear()
        self.ray = ray
        self.wait(lambda: ray.poll() is None, watch)  # if it has exited, until `watch` raises

    def _try_ray(self, watch: Callable[[], None]) -> subprocess.Popen[bytes]:
        """Starts Ray once, and returns when it is up or has exited."""
        with retry_storage(self.log, lambda: open(self.log, "ab")) as log:
            start, ray = log.tell(), self._spawn_ray(log)

        def has_started() -> bool:
            with open(self.log, "rb") as reader:
                reader.seek(start)
                return b"Ray runtime started" in reader.read()

        self.wait(lambda: retry_storage(self.log, has_started) or ray.poll() is not None, watch)
        return ray

    def _spawn_ray(self, log: IO[bytes]) -> subprocess.Popen[bytes]:
        # Without this file in its home, Ray asks the metadata addresses of three clouds where it is.
        home = self.scratch / "home"
        home.mkdir(exist_ok=True)
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        env = self.env | {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
        try:
            # SIGTERM, so that if this supervisor is killed, `ray start --block` still ends its own children.
            return spawn(self.ray_command, env, log, orphan_signal=signal.SIGTERM)
        except FileNotFoundError:
            needed = "upstream's packages" if self.config.job["runtime"] == "upstream" else "vime[runtime]"
            hint = f"activate the environment that has {needed}"
            raise JobError(f"`ray` is not on PATH on {self.config.node}; {hint}") from None

    def require_ray(self) -> None:
        if self.ray is not None and self.ray.poll() is not None:
            what, tail = describe_exit(self.ray.returncode), retry_storage(self.log, lambda: log_tail(self.log))
            raise CrashError(f"Ray on {self.config.node} {what}. The end of {self.log}:\n{tail}")

    def progress(self) -> tuple[int, str]:
        """The time and the activity of the last progress report from any process on this node."""
        path = self.round_folder / environment.PROGRESS_FILE
        try:
            return path.stat().st_mtime_ns, path.read_text(errors="replace")
        except FileNotFoundError:
            return 0, ""

    def end_processes(self) -> None:
        """Ends every process of the job on this node, and flushes their remaining output."""
        end_descendants()
        self.ray = None
        while self._relays:
            self._relays.pop().join(_RELAY_SECONDS)

    def clear(self, verdict: Verdict | None = None) -> None:
        """Ends the processes and removes their scratch files. After a crash, Ray's own logs are kept."""
        self.end_processes()
        if verdict and verdict.is_crash and self.logs:
            with contextlib.suppress(OSError):
                target = self.log.with_name(f"{self.config.node}-ray")
                for logs in self.scratch.glob("ray/session_2*/logs"):
                    shutil.copytree(logs, target, dirs_exist_ok=True)
        for folder in (self.scratch / "ray", self.round_folder):
            shutil.rmtree(folder, ignore_errors=True)
        self.round_folder.mkdir(exist_ok=True)

    def _job_environment(self) -> dict[str, str]:
        nodes = ["localhost", "127.0.0.1", head_address(), own_address(), *self.config.addresses.values()]
        env = dict(os.environ) | {
            **environment.proxy_exemptions(os.environ, nodes),
            "RAY_AUTH_MODE": "token" if _ray_has_tokens() else "disabled",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_TMPDIR": str(self.scratch),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Even with statistics off, Ray reports once that they are. Nothing listens on this port.
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_worker_niceness": "0",  # by default, trainer and engines would yield to every other process
            "AUTOSCALER_METRIC_PORT": str(self.config.ports["autoscaler_metrics"]),
            "DASHBOARD_METRIC_PORT": str(self.config.ports["dashboard_metrics"]),
            environment.USER_HOME_VARIABLE: os.path.expanduser("~"),
            environment.SCRATCH_VARIABLE: str(self.round_folder),
        }
        if own_address() == "127.0.0.1":
            env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # or Ray swaps loopback for an outward address
        return env


def _token(config: NodeConfig) -> str:
    token = os.environ.get("RAY_AUTH_TOKEN", "").strip()
    if config.workers and not token and not config.platform:
        raise JobError(
            "a job on several nodes needs the same RAY_AUTH_TOKEN in every node's shell; "
            "make one with `openssl rand -hex 32`, and export it on each"
        )
    return token or secrets.token_hex(32)


def _ray_has_tokens() -> bool:
    try:
        version = importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        return True  # `ray` belongs to another environment: ask for tokens rather than go without
    return tuple(map(int, version.split(".")[:2])) >= _FIRST_RAY_WITH_TOKENS
