"""Interleaves weighted sources evenly. A position alone decides what comes next, so a resume needs nothing else."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import count, islice


def source_at(position: int, weights: Sequence[float]) -> tuple[int, int]:
    """Returns the source that gives the prompt at this position, and how many it has given before.

    A source's draw k is due at the time (k + 1/2) / weight, and all draws go in the order of their times. So each
    stretch of the stream has every source's share to within a row or two.
    """

    def draws(source: int, first: int) -> Iterator[tuple[float, int, int]]:
        return (((k + 0.5) / weights[source], source, k) for k in count(first))

    # Skips to a time that is surely before the position's.
    time = max(position - len(weights), 0) / sum(weights)
    skipped = [int(time * weight) for weight in weights]
    remaining = heapq.merge(*(draws(source, first) for source, first in enumerate(skipped)))
    _, source, k = next(islice(remaining, position - sum(skipped), None))
    return source, k
