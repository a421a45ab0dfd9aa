"""The trainer ranks whose buckets reach an engine in one request."""

import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from vime.runtime.transports.vllm_api.sending import Body


class Team:
    """The senders for one engine. Their first rank makes the requests.

    They talk over a gloo group of their own, so no other rank waits.
    """

    def __init__(self, senders: Sequence[int], rank: int) -> None:
        """`senders` has the rank that serves each of an engine's workers."""
        self.senders, self.ranks = senders, list(dict.fromkeys(senders))
        self.place, self.leads = self.ranks.index(rank), rank == senders[0]
        self._group: Any = None

    def meet(self, store: dist.Store, timeout: timedelta) -> None:
        """Forms the team's group. A team of one need not call this."""
        if len(self.ranks) > 1:
            own = dist.PrefixStore(f"team-{self.ranks[0]}", store)
            self._group = dist.ProcessGroupGloo(own, self.place, len(self.ranks), timeout)

    def gather(self, fields: Body) -> list[Body]:
        """Returns the fields of each worker's sender to the first rank, and nothing to the others."""
        if not self.leads:
            text = torch.frombuffer(bytearray(json.dumps(fields).encode()), dtype=torch.uint8)
            for message in (torch.tensor([len(text)], device="cpu"), text):
                self._group.send([message], 0, 0).wait()
            return []
        by_rank = {rank: self._receive(place) if place else fields for place, rank in enumerate(self.ranks)}
        return [by_rank[rank] for rank in self.senders]

    def _receive(self, place: int) -> Any:
        self._group.recv([length := torch.tensor([0], device="cpu")], place, 0).wait()
        self._group.recv([text := torch.empty(int(length), dtype=torch.uint8, device="cpu")], place, 0).wait()
        return json.loads(text.numpy().tobytes())

    def wait_for_all(self) -> None:
        if self._group:
            self._group.barrier().wait()
