"""Splits an update's sequences among the trainer's replicas, about equally, as micro-batches that fit a device.

Sequences that share a long prefix stay together, since a micro-batch computes a shared prefix once.
"""

import bisect
import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from vime.runtime.batching.prefix_tree import common_length
from vime.runtime.batching.sequence import BatchesByReplica, MicroBatch, TrainSequence
from vime.spec.job_file import JobFile

# Smaller pieces balance the replicas better, but each piece computes its shared prefix again.
PIECES_PER_REPLICA = 8
# Attention copies a shared prefix's keys and values for each branch. They take at most this share of the memory
# that a computed token does.
KEY_COPY_COST = 1 / 8
# Different prompts are kept together if they share this many tokens, and this part of the sequence.
LONG_PREFIX_TOKENS, LONG_PREFIX_SHARE = 256, 1 / 4


class _Piece(NamedTuple):
    num_tokens: int
    sequences: list[TrainSequence]


# The branches from a shared prefix. Each is a response or a dialogue, and counts the tokens that it adds.
_Cluster = list[_Piece]


@dataclass(frozen=True)
class Packer:
    num_replicas: int
    budget: int  # tokens in a micro-batch; a longer sequence goes alone, or with its own earlier turns
    copy_cost: float = KEY_COPY_COST

    @classmethod
    def of(cls, compiled: JobFile) -> Self:
        train = compiled.job.train
        context = train.parallel.context
        # Each of Megatron's context ranks copies the keys for two chunks of a response. Ulysses splits one copy.
        copies = 2 * context if train.backend == "megatron" and context > 1 else 1
        if (shape := compiled.job.model.shape) and shape.family.linear_inputs:
            return cls(compiled.layout.data_parallel, train.max_tokens_per_device * context, 1)  # it reruns a prefix
        return cls(compiled.layout.data_parallel, train.max_tokens_per_device * context, min(copies * KEY_COPY_COST, 1))

    def pack(self, sequences: list[TrainSequence]) -> BatchesByReplica:
        """Packs an update. Every replica gets equally many micro-batches, and at least one."""
        clusters, limit = self._cluster(sequences), self.budget
        if self.num_replicas > 1:
            total = sum(branch.num_tokens for cluster in clusters for branch in cluster)
            limit = min(limit, total // (self.num_replicas * PIECES_PER_REPLICA))
        pieces = [piece for cluster in clusters for piece in _cut(cluster, limit)]
        pieces.sort(key=lambda piece: -piece.num_tokens)
        replicas = [self._fill(own) for own in self._deal(pieces)]
        count = max(map(len, replicas))
        return [batches + [_filler(sequences[0]) for _ in range(count - len(batches))] for batches in replicas]

    def _cluster(self, sequences: list[TrainSequence]) -> list[_Cluster]:
        """Groups the sequences that share a prefix. Sorting puts a prompt's responses and later turns together."""
        ordered = sorted(sequences, key=lambda sequence: sequence.prompt.tobytes())
        clusters = [[_Piece(len(ordered[0]), ordered[:1])]]
        for previous, sequence in pairwise(ordered):
            shared, cluster = _shared_length(previous, sequence), clusters[-1]
            if shared == len(previous):  # the next turn: no branch, so no keys are copied
                num_tokens, turns = cluster.pop()
                cluster.append(_Piece(num_tokens + len(sequence) - shared, [*turns, sequence]))
            elif shared >= min(len(previous.prompt), max(LONG_PREFIX_TOKENS, len(sequence) * LONG_PREFIX_SHARE)):
                cluster.append(_Piece(len(sequence) - shared + int(shared * self.copy_cost), [sequence]))
            else:
                clusters.append([_Piece(len(sequence), [sequence])])
        place = {sequence: at for at, sequence in enumerate(sequences)}
        return sorted(clusters, key=lambda cluster: place[cluster[0].sequences[0]])

    def _deal(self, pieces: list[_Piece]) -> list[list[_Piece]]:
        """Balances the pieces over the replicas: longest first, each to the one with the fewest tokens so far."""
        by_replica: list[list[_Piece]] = [[] for _ in range(self.num_replicas)]
        loads = [(0, replica) for replica in range(self.num_replicas)]
        for piece in pieces:
            load, replica = loads[0]
            by_replica[replica].append(piece)
            heapq.heapreplace(loads, (load + piece.num_tokens, replica))
        return by_replica

    def _fill(self, pieces: list[_Piece]) -> list[MicroBatch]:
        """Best-fit packing: each piece goes into the fullest micro-batch that still has room for it."""
        batches: list[MicroBatch] = []
        rooms: list[tuple[int, int]] = []  # tokens left and the batch's index, in order
        for piece in pieces:
            at = bisect.bisect_left(rooms, (piece.num_tokens, 0))
            room, index = rooms.pop(at) if at < len(rooms) else (self.budget, len(batches))
            if index == len(batches):
                batches.append([])
            batches[index] += piece.sequences
            bisect.insort(rooms, (room - piece.num_tokens, index))
        return batches


def _shared_length(previous: TrainSequence, sequence: TrainSequence) -> int:
    """How many of `sequence`'s prompt tokens `previous` begins with."""
    shared = common_length(previous.prompt, sequence.prompt)
    return shared + common_length(previous.response, sequence.prompt[shared:]) * (shared == len(previous.prompt))


def _cut(cluster: _Cluster, limit: int) -> Iterator[_Piece]:
    """Splits a cluster into pieces of at most `limit` tokens. A branch stays whole: its last turn alone is as long."""
    size, sequences = cluster[0]
    for num_tokens, turns in cluster[1:]:
        if size + num_tokens <= limit:
            size, sequences = size + num_tokens, sequences + turns
        else:
            yield _Piece(size, sequences)
            size, sequences = len(turns[-1]), turns
    yield _Piece(size, sequences)


def _filler(like: TrainSequence) -> MicroBatch:
    """A micro-batch with no weight, so that a rank without work still joins the others' collectives."""
    token = np.zeros(1, np.int32)
    return [TrainSequence(token, token, dict.fromkeys(like.columns, np.float32(0)))]
