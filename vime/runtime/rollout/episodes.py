"""Runs episodes: one call of the generate function for one prompt, in a session of its own."""

import asyncio
import copy
from collections import OrderedDict
from itertools import islice
from typing import Any

from vime.runtime.data.dataset import Prompt
from vime.runtime.engines.pool import EnginePool
from vime.runtime.rewards.build import Scorers
from vime.runtime.rollout.codec import Codec
from vime.runtime.rollout.hook_args import HookArgs
from vime.runtime.rollout.session import CALLING_SESSION, Progress, Session, Task
from vime.runtime.sample import Episode, Sample
from vime.runtime.system.heartbeat import current_waits
from vime.runtime.system.hooks import Hook
from vime.spec.models import Job


class EpisodeRunner:
    def __init__(self, job: Job, tokenizer: Any, engines: EnginePool, generate: Hook, scorers: Scorers) -> None:
        self.job, self.codec, self.engines, self.generate = job, Codec(job, tokenizer), engines, generate
        self.scorers = scorers
        self._sessions: OrderedDict[str | None, Session] = OrderedDict()  # those under way, oldest first
        self.args = HookArgs(job, self.codec, self._sessions)
        self.progress = Progress(self._likely_stall)

    async def run(self, task: Task, prompt: Prompt, index: int) -> tuple[Episode, int]:
        """Returns the scored samples, and the version of the weights that generated their oldest token."""
        scorer = self.scorers.of(prompt.reward)
        session = Session(self.job, self.codec, self.engines, self.progress, task, prompt, scorer, index)
        CALLING_SESSION.set(session)
        await asyncio.sleep(0)  # from here on, StoppableLoop knows that this task is an episode's
        session_id, place = f"{task.name}, episode {index}", (index, index // task.settings.samples_per_prompt, index)
        label, metadata, messages, row = copy.deepcopy((prompt.label, prompt.metadata, prompt.messages, prompt.row))
        sample = Sample(*place, prompt.text, label, list(prompt.tokens), metadata=metadata, messages=messages)
        sample.session_id, sample.row, sample.source = session_id, row, prompt.source
        self._sessions[session_id] = session
        try:
            episode = await session.run(self.generate, self.args, sample)
        finally:
            del self._sessions[session_id]
        return episode, min(session.versions, default=self.engines.version)

    def _likely_stall(self) -> str:
        """What to blame if nothing more happens: the oldest episode, and what else the driver waits for."""
        oldest = [session.activity for session in islice(self._sessions.values(), 1)]
        return ", or in ".join(current_waits() + oldest) or "the driver"
