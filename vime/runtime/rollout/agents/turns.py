"""An episode's calls as a tree. A call that continues an earlier one is its child, and extends its tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import Any, Self

from vime.runtime.engines.pool import Completion
from vime.runtime.rollout.agents.request import ChatRequest
from vime.runtime.rollout.agents.template import Reply
from vime.runtime.sample import Messages


@dataclass(eq=False)
class Context:
    """What a call shows the model: its parent turn with that turn's reply, and what the call adds."""

    parent: "Turn | None"
    settings: tuple[Any, Any]  # the tools and the template's arguments, which decide how the prompt begins
    messages: Messages
    tokens: list[int]
    is_thinking: bool  # the prompt ends with <think>
    cause: str | None = None  # why it has no parent, although its messages continue a turn

    @property
    def all_tokens(self) -> list[int]:
        tokens: list[int] = []
        for turn in self.parent.path if self.parent else ():
            tokens += turn.context.tokens
            tokens += turn.completion.tokens
        return tokens + self.tokens


@dataclass(eq=False)
class Turn:
    number: int  # from 1, in the order of the replies
    context: Context
    completion: Completion
    text: str
    reply: Reply
    branch_cause: str | None  # None for the first turn, and for a turn's first child
    children: list[Self] = field(default_factory=list)
    num_continued: int = 0  # calls that are still waiting count too

    @property
    def path(self) -> list["Turn"]:
        """From its root to itself."""
        turns = [self]
        while parent := turns[-1].context.parent:
            turns.append(parent)
        return turns[::-1]


class TurnTree:
    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self._roots: list[Turn] = []

    def continued_by(self, request: ChatRequest) -> tuple[Turn | None, int]:
        """The latest turn whose messages and reply the request begins with, and how many messages those are."""
        settings, messages = settings_of(request), request.messages
        found: list[tuple[Turn | None, int]] = [(None, 0)]
        for parent, start in found:
            for turn in parent.children if parent else self._roots:
                end = start + len(added := turn.context.messages)
                has_same_call = turn.context.settings == settings and messages[start:end] == added
                if has_same_call and end < len(messages) and turn.reply.is_repeated_by(messages[end]):
                    found.append((turn, end + 1))
        # Of equal replies, one that is not continued yet goes first.
        latest, num_known = max(found, key=lambda each: (each[1], -each[0].num_continued if each[0] else 0))
        if latest:
            latest.num_continued += 1
        return latest, num_known

    def add(self, context: Context, completion: Completion, text: str, reply: Reply) -> Turn:
        siblings = context.parent.children if context.parent else self._roots
        cause = (context.cause or _branch_cause(context, siblings)) if siblings else None
        self.turns.append(turn := Turn(len(self.turns) + 1, context, completion, text, reply, cause))
        siblings.append(turn)
        return turn

    def branches(self) -> Iterator[list[Turn]]:
        """Yields the branches, each of which follows first children down to a leaf. Every turn is in exactly one."""
        for turn in self.turns:
            if turn.branch_cause or turn.number == 1:
                branch = [turn]
                while branch[-1].children:
                    branch.append(branch[-1].children[0])
                yield branch


def settings_of(request: ChatRequest) -> tuple[Any, Any]:
    return request.tools, request.chat_template_kwargs


def history_of(turn: Turn) -> Messages:
    return list(chain.from_iterable([*each.context.messages, each.reply.message] for each in turn.path))


def _branch_cause(context: Context, siblings: list[Turn]) -> str:
    """Says how a call differs from the most similar of the earlier calls that have its parent."""

    def num_shared(turn: Turn) -> int:
        pairs = zip(context.messages, turn.context.messages, strict=False)
        return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

    other = max(reversed(siblings), key=lambda turn: (turn.context.settings == context.settings, num_shared(turn)))
    shared, call = num_shared(other), f"call {other.number}"
    place = shared + 1 + (len(history_of(context.parent)) if context.parent else 0)
    if other.context.settings != context.settings:
        changed = "tools" if other.context.settings[0] != context.settings[0] else "chat_template_kwargs"
        return f"its {changed} differ from those of {call}"
    if other.context.messages == context.messages:
        return f"it has the same messages as {call}"
    if shared == len(other.context.messages):
        return f"the reply to {call} was edited or left out, at message {place}"
    if shared == len(context.messages):
        return f"it ends before message {place} of {call}"
    return f"message {place} ({context.messages[shared]['role']}) differs from that of {call}"
