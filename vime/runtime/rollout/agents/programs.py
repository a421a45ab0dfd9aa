"""How an agent is started in a worker process, as a function or as a command, and what it is given there."""

import asyncio
import inspect
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple

from vime.runtime.rewards.base import Score
from vime.runtime.rollout.agents.endpoint import AgentEndpoint
from vime.runtime.sample import Sample
from vime.runtime.system.environment import SCRATCH_VARIABLE, proxy_exemptions
from vime.runtime.system.errors import JobError, located
from vime.runtime.system.hooks import Hook
from vime.runtime.system.nested import to_json_text
from vime.runtime.system.processes import describe_exit, log_tail
from vime.runtime.system.workers.server import Failure
from vime.spec.models import Job
from vime.spec.planning.environment import RUN_TIME_VARIABLES

# What a command inherits besides the spec's `env` and `secrets`. Any other variable of the shell could be a secret.
_INHERITED = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|TMPDIR|TZ|LANG|LC_\w+|LD_LIBRARY_PATH|VIRTUAL_ENV|CONDA_PREFIX"
    r"|PYTHON(PATH|HOME|USERBASE|UNBUFFERED)|SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE"
)
_REWARD_LINE = re.compile(rb"""\s*\{.*["']reward["']\s*:""", re.DOTALL)
_SET_BY_FUNCTIONS = ("metadata", "remove_sample", "reward")


class Call(NamedTuple):
    sample: Sample
    endpoint: AgentEndpoint
    errors: Path | None  # the file for a command's stderr


class Outcome(NamedTuple):
    score: Score | None
    changes: dict[str, Any]  # those fields of the sample that a function may set
    failure: Failure | None = None


@dataclass(frozen=True)
class FunctionAgent:
    path: str

    @property
    def name(self) -> str:
        return f"the agent {self.path}"

    def check(self) -> None:
        Hook.load("agent", self.path).require_parameters("sample", "endpoint")

    def load(self) -> Callable[[str, Call], Outcome]:
        hook, loop = Hook.load("agent", self.path), asyncio.new_event_loop()

        def score_of(origin: str, call: Call) -> Score | None:
            asyncio.set_event_loop(loop)
            result = hook.call_plain(origin, call.sample, call.endpoint)  # outside the loop: it may run its own
            if inspect.isawaitable(pending := result):
                result = loop.run_until_complete(replace(hook, function=wraps(hook.function)(lambda: pending))(origin))
            if leftovers := asyncio.all_tasks(loop):  # or they would run on in the next episode
                for task in leftovers:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(leftovers))
            return None if result is None else Score.of(self.name, origin, result)

        def run(origin: str, call: Call) -> Outcome:
            score = failure = None
            try:
                score = score_of(origin, call)
            except JobError as error:
                failure = Failure.of(error)
            return Outcome(score, {name: getattr(call.sample, name) for name in _SET_BY_FUNCTIONS}, failure)

        return run


@dataclass(frozen=True)
class CommandAgent:
    words: tuple[str, ...]
    folder: str
    python_path: tuple[str, ...]

    @property
    def name(self) -> str:
        return f"the agent `{' '.join(self.words[:3]):.80}`"

    def check(self) -> None:
        program, *arguments = self.words
        if not shutil.which(program):
            where = f"{located(program)} is no executable file" if os.sep in program else f"{program} is not on PATH"
            raise JobError(f"cannot start {self.name}: {where}; correct rollout.agent.command")
        for script in arguments[:1]:
            if re.fullmatch(r"[^\s=-][^\s=]*\.(py|sh|m?js)", script) and not os.path.exists(script):
                raise JobError(f"cannot start {self.name}: there is no {located(script)}; give its whole path")

    def load(self) -> Callable[[str, Call], Outcome]:
        return self._run

    def _run(self, origin: str, call: Call) -> Outcome:
        endpoint, import_path = call.endpoint, filter(None, [*self.python_path, os.environ.get("PYTHONPATH")])
        env = os.environ | {
            "OPENAI_BASE_URL": endpoint.base_url,
            "OPENAI_API_KEY": endpoint.api_key,
            "OPENAI_MODEL": endpoint.model,
            "PYTHONPATH": os.pathsep.join(import_path),
        }
        assert call.errors
        # Files, and not pipes, which a child in the background would keep open.
        with tempfile.TemporaryFile() as row, tempfile.TemporaryFile() as printed, open(call.errors, "wb") as errors:
            row.write(f"{to_json_text(call.sample.row)}\n".encode(errors="backslashreplace"))
            row.seek(0)
            try:
                code = subprocess.call(self.words, stdin=row, stdout=printed, stderr=errors, cwd=self.folder, env=env)
            except OSError as error:
                raise JobError(f"cannot start {self.name}: {error}") from None
            if code:
                raise JobError(f"{self.name} failed on {origin}: it {describe_exit(code)}")
            printed.seek(0)
            lines = deque((line.rstrip() for line in printed if line.strip()), maxlen=1000)
        return Outcome(self._score(origin, _last_value(list(lines))), {})

    def _score(self, origin: str, line: bytes) -> Score | None:
        if not _REWARD_LINE.match(line):
            return None
        try:
            result = json.loads(line)
        except ValueError:
            raise JobError(f"{self.name} printed {line!r:.200} on {origin}, which is not valid JSON") from None
        return None if result.get("reward") is None else Score.of(self.name, origin, result)


def _last_value(lines: list[bytes]) -> bytes:
    """The last line, or all lines of an indented JSON object that ends there."""
    starts = [at for at, line in enumerate(lines) if line == b"{"] if lines[-1:] == [b"}"] else []
    return b"\n".join(lines[starts[-1] if starts else -1 :])


def program_of(job: Job) -> FunctionAgent | CommandAgent:
    agent = job.rollout.agent
    assert agent
    if agent.function:
        return FunctionAgent(agent.function)
    return CommandAgent(agent.command or (), os.getcwd(), tuple(map(os.path.abspath, job.python_path)))


def environment_of(job: Job) -> dict[str, str]:
    """The agent's environment: a function gets the driver's, and a command only a few safe variables.

    Neither gets the keys of Ray or the engines.
    """
    is_function, named = bool(job.rollout.agent and job.rollout.agent.function), {*job.env, *job.secrets}
    withheld = {name for name in RUN_TIME_VARIABLES if re.search("AUTH|SECRET|KEY", name)}
    kept = {
        name: value
        for name, value in os.environ.items()
        if name not in withheld and (is_function or name in named or _INHERITED.fullmatch(name))
    }
    return kept | proxy_exemptions(kept, ["127.0.0.1"])


@contextmanager
def quoting_errors() -> Iterator[Path]:
    """Yields a file for a command's stderr, and adds its last lines to a JobError."""
    with tempfile.NamedTemporaryFile(dir=os.environ.get(SCRATCH_VARIABLE)) as file:
        try:
            yield Path(file.name)
        except JobError as error:
            tail = log_tail(Path(file.name))
            raise JobError(f"{error}. The end of its stderr:\n{tail}" if tail else str(error)) from None
