"""`rollout.agent`: runs an unmodified agent for each episode, with a timeout and `on_error`."""

import asyncio
import re
from contextlib import nullcontext
from typing import Any

from vime.runtime.rewards.base import Score
from vime.runtime.rewards.combined import Fallback
from vime.runtime.rollout.agents.conversation import Conversation
from vime.runtime.rollout.agents.endpoint import Caller, ChatServer
from vime.runtime.rollout.agents.programs import Call, Outcome, environment_of, program_of, quoting_errors
from vime.runtime.system.errors import JobError
from vime.runtime.system.workers.pool import Worker, WorkerPool
from vime.spec.models import Job
from vime.spec.models.rewards import FROM_AGENT
from vime.spec.planning.layout import samples_per_step

_LEAST_WAIT_SECONDS = 0.05
# How clients report the endpoint's error for a full context.
_FULL_CONTEXT = re.compile(r"maximum context length|context_length_exceeded|\b400\b.{1,16}Bad Request")


class AgentRunner:
    def __init__(self, job: Job) -> None:
        assert job.rollout.agent
        self.settings, program = job.rollout.agent, program_of(job)
        program.check()
        self.name, self.server = program.name, ChatServer(job.name)
        self._pool = WorkerPool(self.name, program.load, self.settings.processes, __name__, environment_of(job))
        # Training's episodes wait here, so that an evaluation's go ahead of them to the workers.
        self._training_slots = asyncio.Semaphore(self.settings.processes)
        on_error = self.settings.on_error
        self._fallback = None if on_error == "fail" else Fallback(self.name, on_error, samples_per_step(job))

    async def run(self, conversation: Conversation) -> Score | None:
        """Runs the agent for one episode, and returns its own reward, if it gives one."""
        queue = nullcontext() if conversation.session.task.is_evaluation else self._training_slots
        async with queue, self._pool.worker() as worker, self.server.open(conversation) as caller:
            try:
                score = await self._call(worker, caller)
            except JobError as error:
                worker.is_reusable = False  # so that what it has started ends too
                if not caller.failure.done():
                    return self._score_failure(conversation, error)
            if caller.failure.done():
                raise caller.failure.result()
        if self._fallback:
            self._fallback.note_success()
        return score

    async def close(self) -> None:
        await self._pool.close()
        await self.server.close()

    async def _call(self, worker: Worker, caller: Caller) -> Score | None:
        conversation, timeout = caller.conversation, self.settings.timeout
        origin = conversation.session.prompt.origin
        with quoting_errors() if self.settings.command else nullcontext() as errors:
            running = asyncio.create_task(worker.call(origin, Call(conversation.sample, caller.endpoint, errors)))
            try:
                while not running.done():
                    if caller.failure.done() or (left := timeout - caller.own_seconds) <= 0:
                        raise JobError(f"{self.name} was killed on {origin}, at its timeout of {timeout:g} s")
                    waits: list[asyncio.Future[Any]] = [running, caller.failure]
                    await asyncio.wait(waits, timeout=max(left, _LEAST_WAIT_SECONDS), return_when="FIRST_COMPLETED")
            finally:
                running.cancel()
                await asyncio.wait([running])
                worker.is_reusable &= not self.settings.command
            outcome: Outcome = running.result()
            vars(conversation.sample).update(outcome.changes)
            if outcome.failure:
                raise outcome.failure.logged(self.name)
            if not conversation.tree.turns:
                given = "OPENAI_BASE_URL and OPENAI_API_KEY" if self.settings.command else "endpoint.base_url"
                fix = "" if conversation.refusal else f"; make it call {given}"
                raise JobError(f"{self.name} ended on {origin} without a reply from the model{fix}")
        return outcome.score

    def _score_failure(self, conversation: Conversation, error: JobError) -> Score | None:
        """Scores a failed episode with `on_error`, or raises. With None, the job's reward scores its last reply."""
        is_too_long = conversation.has_met_full_context and _is_full_context(error)
        conversation.is_truncated |= is_too_long
        if (refusal := conversation.refusal) and str(refusal) not in str(error):
            error = JobError(f"{error}\nOne of its calls was refused: {refusal}")
        if self._fallback:
            return self._fallback.score(error)
        # Few agents catch this error, and a long conversation is no reason to end the job.
        if is_too_long and conversation.tree.turns and conversation.session.prompt.reward != FROM_AGENT:
            return None
        raise JobError(f"{error}\nTo score such episodes and go on, set rollout.agent.on_error") from None


def _is_full_context(error: JobError) -> bool:
    """Whether the agent's last error was a full context. A command's errors are in its quoted stderr."""
    first_line, last_exception = str(error).partition("\n")[0], str(error).rpartition("Traceback (most recent")[2]
    return "was killed" not in first_line and bool(_FULL_CONTEXT.search(last_exception))
