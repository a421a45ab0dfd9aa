"""Chooses an engine for each request: cache-aware load balancing, with work stealing. It does no I/O.

A request waits here, and not inside an engine, so that any engine with room can still take it.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

# To keep a prompt's samples together, an engine may run up to this many requests above the mean.
MAX_IMBALANCE = 16


@dataclass
class Affinity:
    """One for each episode: the index of the engine that holds its KV cache."""

    engine: int | None = None


@dataclass(eq=False)
class Request:
    prompt: int  # a hash: equal prompts can share a prefix cache
    affinity: Affinity
    on_start: Callable[[], object]
    engine: int = -1  # until it starts
    failed_on: list[int] = field(default_factory=list)


Queue = OrderedDict[Request, None]


class Router:
    """Queues requests until an engine has room. Call `dispatch` after each `submit` or `finish`."""

    def __init__(self, num_engines: int, capacity: int) -> None:
        self.capacity = capacity  # requests that one engine runs at once
        self.loads = [0] * num_engines
        self._queues = [Queue() for _ in range(num_engines)]  # requests that wait for the engine with their cache
        self._unplaced = Queue()
        self._engine_of_prompt: dict[int, int] = {}
        self._requests_of_prompt: Counter[int] = Counter()

    def submit(self, request: Request, is_urgent: bool = False) -> None:
        """Queues a request. An urgent one goes before those that are waiting."""
        self._requests_of_prompt[request.prompt] += 1
        queue = self._unplaced if request.affinity.engine is None else self._queues[request.affinity.engine]
        queue[request] = None
        queue.move_to_end(request, last=not is_urgent)

    def finish(self, request: Request) -> None:
        """Removes a request that has ended, or that was cancelled while it waited."""
        if request.engine >= 0:
            self.loads[request.engine] -= 1
        else:
            for queue in (self._unplaced, *self._queues):
                queue.pop(request, None)
        self._requests_of_prompt[request.prompt] -= 1
        if not self._requests_of_prompt[request.prompt]:
            del self._requests_of_prompt[request.prompt]
            self._engine_of_prompt.pop(request.prompt, None)

    def reroute(self, request: Request) -> None:
        """Moves a failed request to the engine where it has failed least, even if that engine is full."""
        request.failed_on.append(request.engine)
        self.loads[request.engine] -= 1
        self._start(request, min(range(len(self.loads)), key=lambda i: (request.failed_on.count(i), self.loads[i])))

    def dispatch(self) -> None:
        """Starts every request that has room: later turns first, then new prompts, then stolen requests."""
        for engine, queue in enumerate(self._queues):
            while queue and self.loads[engine] < self.capacity:
                self._start(queue.popitem(last=False)[0], engine)
        self._place_new_requests()
        while (least := min(self.loads)) < self.capacity and (queue := max(self._queues, key=len)):
            self._start(queue.popitem(last=False)[0], self.loads.index(least))

    def _place_new_requests(self) -> None:
        share = (sum(self.loads) + len(self._unplaced)) // len(self.loads)
        if num_idle := self.loads.count(0):
            share = min(share, len(self._unplaced) // num_idle)  # so that each idle engine gets some
        while self._unplaced:
            request, least = next(iter(self._unplaced)), min(self.loads)
            cached = self._engine_of_prompt.get(request.prompt)
            if cached is not None and self.loads[cached] < min(share + min(least, MAX_IMBALANCE), self.capacity):
                self._start(request, cached)
            elif least < self.capacity:
                self._start(request, self.loads.index(least))
            elif cached is not None:
                self._queues[cached][request] = None
            else:
                return
            del self._unplaced[request]

    def _start(self, request: Request, engine: int) -> None:
        self.loads[engine] += 1
        request.engine = request.affinity.engine = self._engine_of_prompt[request.prompt] = engine
        request.on_start()
