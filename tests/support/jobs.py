"""Whole jobs, compiled and started through their generated scripts as a user would."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sysconfig
import time
from pathlib import Path

import pytest

from tests.support.models import make_model
from tests.support.specs import write_spec
from vime.runtime.system.network import free_port_block

DEADLINE = 540
ENVIRONMENT = os.environ | {
    "PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}",
    "RAY_AUTH_TOKEN": "",
}
# Words that make a script's stream its controlling terminal, so that closing the other end sends it SIGHUP.
ON_ITS_TERMINAL = ["sh", "-c", 'exec setsid --ctty "$@" <&1', "sh"]
ROWS = "".join(json.dumps({"prompt": f"{a}+{b}=?", "label": a + b}) + "\n" for a in range(3) for b in range(6))


def wait_for(condition, what, deadline=DEADLINE, interval=0.02):
    end = time.monotonic() + deadline
    while not (result := condition()):
        assert time.monotonic() < end, f"waited in vain for {what}"
        time.sleep(interval)
    return result


def pids_whose(link, target):
    """Live processes by a link in /proc, such as `cwd`. Ray overwrites its workers' environment and command."""
    found = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/{link}") == str(target):
                found.append(int(pid))
    return found


def kill_all(pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def command_of(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace")
    return ""


class Script:
    """A script that is running, or has run."""

    def __init__(self, command, folder, env, stream=None):
        self.log = folder / f"script-{time.monotonic_ns()}.txt"
        command = ["/usr/bin/env", "--default-signal=HUP", *command]  # the tests themselves may run under nohup
        with self.log.open("w") as log:
            output = stream or log
            self.process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)

    @property
    def text(self):
        return self.log.read_text(errors="replace")

    @property
    def last_lines(self):
        """The supervisor's closing message."""
        return self.text[self.text.rindex("vime: ") :]

    def wait(self, deadline=DEADLINE):
        return self.process.wait(deadline)

    def assert_succeeds(self):
        assert self.wait() == 0, self.text
        return self


class Workspace:
    """A folder with a tiny model, data, hooks and a spec. Every process of its jobs has it as its directory."""

    def __init__(self, folder, changes=None, family="qwen3", inputs="inputs"):
        self.folder, self.inputs = folder.resolve(), folder.resolve() / inputs
        make_model(self.inputs / "model", family)
        (self.inputs / "rows.jsonl").write_text(ROWS)
        shutil.copy(Path(__file__).with_name("job_hooks.py"), self.inputs / "hooks.py")
        self.output = self.inputs / "runs" / "tiny"
        self.keys = {
            "output_root": self.output.parent,
            "cluster.ports.base": free_port_block(),
            "cluster.dashboard": False,
            "model.path": self.inputs / "model",
            "data.path": self.inputs / "rows.jsonl",
            "reward": {"function": "hooks.score"},
            "python_path": [str(self.inputs)],
            "rollout.temperature": 0.8,
            "train.optimizer.eps": 1e-4,  # as in PARITY_JOB: runs on different layouts must not part ways by rounding
            "env.OMP_NUM_THREADS": "1",
        }
        self.compile(changes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill_all(self.processes())

    def compile(self, changes=None):
        self.keys |= changes or {}
        result = self.vime("compile", write_spec(self.folder / "job.yaml", self.keys))
        assert result.returncode == 0, result.stderr

    def vime(self, *words):
        return subprocess.run(["vime", *words], cwd=self.folder, env=ENVIRONMENT, capture_output=True, text=True)

    def start(self, *flags, node="local", script="launch.sh", wrapper=(), env=None, stream=None):
        command = [*wrapper, self.folder / "generated/tiny/nodes" / node / script, *flags]
        return Script(command, self.folder, ENVIRONMENT | (env or {}), stream)

    def hold_after(self, step):
        """The job waits in the rollout after `step`, until the file that this returns is removed."""
        hold = self.folder / f"hold-after-{step}"
        hold.touch()
        return hold

    def wait_for_step(self, step, *scripts):
        def is_there():
            assert all(script.process.poll() is None for script in scripts), [script.text for script in scripts]
            return self.status.get("state") == "running" and self.status["step"] >= step

        wait_for(is_there, f"step {step}")

    @property
    def status(self):
        path = self.output / "status.json"
        return json.loads(path.read_text()) if path.exists() else {}

    @property
    def metrics(self):
        return [json.loads(line) for line in (self.output / "metrics.jsonl").read_text().splitlines()]

    def processes(self, containing=""):
        return [pid for pid in pids_whose("cwd", self.folder) if containing in command_of(pid)]

    def trainer_ranks(self):
        """Among Ray's workers, those that have loaded torch."""

        def is_rank(pid):
            with contextlib.suppress(OSError):
                is_worker = command_of(pid).startswith("ray::") or "/default_worker.py --node" in command_of(pid)
                return is_worker and "libtorch_cpu" in Path(f"/proc/{pid}/maps").read_text()

        ranks = list(filter(is_rank, self.processes()))
        assert ranks
        return ranks

    def snapshot(self):
        """Every file of the output, with its time and content."""
        files = (path for path in self.output.rglob("*") if path.is_file())
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def assert_same_learning(metrics, expected):
    """Times, speed and memory aside."""

    def learnt(lines):
        return [
            {k: v for k, v in line.items() if not k.endswith(("_seconds", "_per_second", "_bytes"))} for line in lines
        ]

    assert [line["step"] for line in metrics] == [line["step"] for line in expected]
    for line, expected_line in zip(learnt(metrics), learnt(expected), strict=True):
        assert line == pytest.approx(expected_line, abs=1e-5, rel=1e-5)
