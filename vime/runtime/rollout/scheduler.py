"""Decides when each episode starts: how many run at once, and how far generation may run ahead of training."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from vime.runtime.algorithm.columns import sequence_of
from vime.runtime.batching.sequence import ScoredGroup, TrainSequence, rewards_of, sequences_of, trajectories_of
from vime.runtime.data.dataset import Prompt
from vime.runtime.data.prompt_source import PromptSource
from vime.runtime.rollout.buffer import Buffer
from vime.runtime.rollout.episodes import EpisodeRunner
from vime.runtime.rollout.group_filter import GroupFilter
from vime.runtime.rollout.session import Task
from vime.runtime.sample import Episode
from vime.runtime.system.errors import JobError

EPISODES_PER_ENGINE = 512

# An episode's sequences, and its samples if the filter needs them.
_Running = asyncio.Task[tuple[list[TrainSequence], Episode]]

log = logging.getLogger(__name__)


class StepNotFilled(JobError):
    """Dynamic sampling has reached its limit of prompts for a step."""

    def __init__(self, groups: list[ScoredGroup]) -> None:
        self.groups = groups


class Scheduler:
    """Streams prompts from `source` through episodes into `buffer`. Close it to cancel the episodes.

    With `train.overlap: N`, step s + N is admitted once the engines have the weights that step s starts from. So no
    sample is more than N updates old when it is trained on, and none has to be dropped.

    Each group that dynamic sampling filters admits another prompt. Above one step of overlap, the later steps keep the
    engines busy meanwhile. Otherwise a step draws extra prompts in advance, and gives back those that it does not need.
    """

    def __init__(
        self,
        episodes: EpisodeRunner,
        source: PromptSource,
        buffer: Buffer,
        steps_done: int,
        filtered_share: float = 0,
    ) -> None:
        self.episodes, self.buffer, self.steps_done = episodes, buffer, steps_done
        self.source = source.starting_at(buffer.position + len(buffer))
        self.overlap, self._filter = int(episodes.job.train.overlap), GroupFilter(episodes.job, filtered_share)
        self._first_step, self._first_position = steps_done + 1, buffer.position
        self._steps_admitted, self._may_have_room = 0, asyncio.Event()
        self._slots = asyncio.Semaphore(EPISODES_PER_ENGINE * len(episodes.engines.replicas))
        self._taken_at = self._delivered_at = time.monotonic()
        self._streaming = asyncio.create_task(self._stream())

    def close(self) -> None:
        """Cancels the episodes. It does not wait, since a hook may ignore being cancelled."""
        self._streaming.cancel()

    @property
    def num_steps(self) -> int:
        return self.source.num_steps(self.steps_done, self.buffer.position)

    async def fill(self) -> None:
        """Waits until the buffer has the next step's groups. Call it when the engines have the last step's weights."""
        self._admit(1 if self.has_lookahead else 1 + self.overlap)
        await self._wait_for_next_step()
        if not self.buffer.is_next_step_full:
            raise StepNotFilled(self.buffer.next_step)

    def take(self) -> list[ScoredGroup]:
        """Takes the next step's groups out of the buffer. With overlap, that lets a later step start."""
        groups, self._taken_at = self.buffer.take(), time.monotonic()
        self.steps_done += 1
        self._filter.begin_step(1 - self.buffer.step_size / len(groups))
        self._admit(self.overlap)
        if self.steps_done == self.num_steps:
            self._give_back_surplus()
        return groups

    @property
    def has_lookahead(self) -> bool:
        """Whether the next step is generated during this one's training, as with `overlap: 1`.

        One version of the weights generates all of it, so the run repeats exactly.
        """
        return self.overlap == 1 and self.steps_done < self.num_steps

    @property
    def lookahead(self) -> list[ScoredGroup]:
        """The groups of the step that was generated ahead, once all are there. A checkpoint stores them."""
        return self.buffer.next_step if self.has_lookahead and self.buffer.is_next_step_full else []

    async def finish_lookahead(self) -> float:
        """Waits for the step that is generated ahead, and returns the seconds that it took."""
        await self._wait_for_next_step()
        return round(self._delivered_at - self._taken_at, 4)

    async def generate(self, task: Task, prompts: Iterable[Prompt]) -> list[ScoredGroup]:
        """Generates groups outside the stream, as for an evaluation. The limit on running episodes covers both."""
        async with _task_group() as tasks:
            groups = [await self._start_group(tasks, task, prompt, index) for index, prompt in enumerate(prompts)]
        self.episodes.progress.report()
        return [[episode.result()[0] for episode in group] for group in groups]

    def _admit(self, num_steps: int) -> None:
        self._steps_admitted = min(num_steps, self.num_steps - self.steps_done)
        self._may_have_room.set()

    def _has_room(self) -> bool:
        buffer, num_drawn = self.buffer, self.source.position - self.buffer.position
        num_running = num_drawn - len(buffer)
        # Above one step of overlap, assume that every running group passes, so that none exceeds the staleness bound.
        num_kept = buffer.num_kept + (num_running if self.overlap > 1 else self._filter.least_to_pass(num_running))
        return (
            num_kept < self._steps_admitted * buffer.step_size and num_drawn < self._steps_admitted * buffer.step_limit
        )

    def _place(self, position: int) -> tuple[int, int]:
        """The step that a prompt is drawn for and its index there, which decide its seeds."""
        if self.overlap <= 1:
            return self.steps_done + 1, position - self.buffer.position
        steps_ahead, index = divmod(position - self._first_position, self.buffer.step_size)
        return self._first_step + steps_ahead, index

    async def _wait_for_next_step(self) -> None:
        """Waits for the next step's groups. Raises as soon as any episode has failed, even one of a later step."""
        filling = asyncio.create_task(self.buffer.wait_for_next_step())
        self.episodes.progress.note()  # a stall from here on is the episodes', and not the trainer's
        try:
            await asyncio.wait([filling, self._streaming], return_when=asyncio.FIRST_COMPLETED)
        finally:
            filling.cancel()
        self.episodes.progress.report()
        if self._streaming.done():
            self._streaming.result()
        if self.overlap <= 1:
            self._give_back_surplus()

    def _give_back_surplus(self) -> None:
        """Cancels and drops the groups beyond the next step, whose rows will be drawn again."""
        end = self.buffer.position + len(self.buffer.next_step)
        if surplus := self.source.position - end:
            log.debug(
                f"step {min(self.steps_done + 1, self.num_steps)} gives {surplus} surplus prompts back to the data"
            )
            self._streaming.cancel()
            self.buffer.drop_later_groups()
            self.source = self.source.starting_at(end)
            self._streaming = asyncio.create_task(self._stream())

    async def _stream(self) -> None:
        """Starts a group whenever the admitted steps have room, and puts each into the buffer when it is scored."""
        stream = asyncio.current_task()

        async def deliver(position: int, prompt: Prompt, episodes: list[_Running]) -> None:
            group = await self._finish_group(prompt, episodes)
            if stream is self._streaming:  # a cancellation takes a moment to arrive
                self.buffer.put(position, group)
                self._delivered_at = time.monotonic()
                self._may_have_room.set()

        async with _task_group() as tasks:
            while True:
                while self._has_room():
                    step, index = self._place(position := self.source.position)
                    task, prompt = Task(f"step {step}", self.episodes.job.rollout), self.source.draw()
                    tasks.create_task(deliver(position, prompt, await self._start_group(tasks, task, prompt, index)))
                self._may_have_room.clear()
                await self._may_have_room.wait()

    async def _start_group(self, tasks: asyncio.TaskGroup, task: Task, prompt: Prompt, index: int) -> list[_Running]:
        size, group = task.settings.samples_per_prompt, []
        for episode in range(index * size, (index + 1) * size):
            await self._slots.acquire()
            group.append(tasks.create_task(self._run(task, prompt, episode)))
            group[-1].add_done_callback(lambda _: self._slots.release())
        return group

    async def _run(self, task: Task, prompt: Prompt, index: int) -> tuple[list[TrainSequence], Episode]:
        samples, version = await self.episodes.run(task, prompt, index)
        is_needed = self._filter.needs_samples and not task.is_evaluation
        is_saved = self.episodes.job.save_rollouts
        sequences = [
            sequence_of(sample, version, prompt.context_of(sample) if is_saved else None) for sample in samples
        ]
        return sequences, samples if is_needed else []

    async def _finish_group(self, prompt: Prompt, episodes: list[_Running]) -> ScoredGroup:
        """Waits for a group's episodes, and marks it if dynamic sampling filters it."""
        results = [await episode for episode in episodes]
        group = [sequences for sequences, _ in results]
        samples = [each for _, episode in results for each in episode if each.branch_cause is None]
        rewards = rewards_of(trajectories_of([group]))
        if not await self._filter.keeps(prompt.origin, self.episodes.args, rewards, samples):
            for sequence in sequences_of([group]):
                sequence.is_filtered = True
        return group


@asynccontextmanager
async def _task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A TaskGroup that raises only its first failure."""
    try:
        async with asyncio.TaskGroup() as tasks:
            yield tasks
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
