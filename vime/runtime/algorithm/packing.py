"""Shares an update's responses among the trainer's replicas, as micro-batches of about equal work."""

import bisect
import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from vime.runtime.algorithm.batch import MicroBatch, PromptGroup, Response
from vime.spec.job_file import JobFile

# Smaller pieces even the replicas out, but a prompt that is cut in two is computed twice.
PIECES_PER_REPLICA = 8


class _Piece(NamedTuple):
    num_tokens: int
    group: PromptGroup


@dataclass(frozen=True)
class Packer:
    num_replicas: int
    budget: int  # tokens in a micro-batch; a longer sample goes alone
    shares_prompts: bool  # whether the trainer computes a group's prompt only once

    @classmethod
    def of(cls, compiled: JobFile) -> Self:
        train = compiled.job.train
        budget = train.max_tokens_per_device * train.parallel.context
        return cls(compiled.layout.data_parallel, budget, shares_prompts=train.backend == "fsdp")

    def pack(self, groups: list[PromptGroup]) -> list[list[MicroBatch]]:
        """Each replica's micro-batches. All get equally many, and at least one."""
        limit = self.budget
        if self.num_replicas > 1:
            total = sum(map(self.count_tokens, groups))
            limit = min(limit, total // (self.num_replicas * PIECES_PER_REPLICA))
        pieces = [piece for group in groups for piece in self._cut(group, limit)]
        pieces.sort(key=lambda piece: -piece.num_tokens)
        replicas = [self._fill(share) for share in self._deal(pieces)]
        count = max(1, *map(len, replicas))
        return [batches + [MicroBatch.filler() for _ in range(count - len(batches))] for batches in replicas]

    def count_tokens(self, group: PromptGroup) -> int:
        copies = 1 if self.shares_prompts else len(group.responses)
        return copies * len(group.prompt) + sum(len(response.tokens) for response in group.responses)

    def _cut(self, group: PromptGroup, limit: int) -> Iterator[_Piece]:
        responses: list[Response] = []
        size = len(group.prompt)
        for response in group.responses:
            if responses and (not self.shares_prompts or size + len(response.tokens) > limit):
                yield _Piece(size, PromptGroup(group.prompt, responses))
                responses, size = [], len(group.prompt)
            responses.append(response)
            size += len(response.tokens)
        yield _Piece(size, PromptGroup(group.prompt, responses))

    def _deal(self, pieces: list[_Piece]) -> list[list[_Piece]]:
        """Longest first, each to the replica with the least so far."""
        shares: list[list[_Piece]] = [[] for _ in range(self.num_replicas)]
        loads = [(0, replica) for replica in range(self.num_replicas)]
        for piece in pieces:
            load, replica = loads[0]
            shares[replica].append(piece)
            heapq.heapreplace(loads, (load + piece.num_tokens, replica))
        return shares

    def _fill(self, pieces: list[_Piece]) -> list[MicroBatch]:
        """Each into the fullest micro-batch that still has room for it."""
        batches: list[MicroBatch] = []
        rooms: list[tuple[int, int]] = []  # tokens left and the batch's index, in order
        for piece in pieces:
            at = bisect.bisect_left(rooms, (piece.num_tokens, 0))
            room, index = rooms.pop(at) if at < len(rooms) else (self.budget, len(batches))
            if index == len(batches):
                batches.append(MicroBatch([]))
            batches[index].groups.append(piece.group)
            bisect.insort(rooms, (room - piece.num_tokens, index))
        return batches
