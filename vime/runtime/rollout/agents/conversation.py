"""Answers one episode's chat requests, and turns them into samples."""

import asyncio
from collections import Counter
from dataclasses import replace
from itertools import chain

from vime.runtime.engines.pool import Completion
from vime.runtime.rewards.base import Score
from vime.runtime.rollout.agents.request import ApiError, ChatRequest, ContextFull
from vime.runtime.rollout.agents.template import NO_TOOLS, Template
from vime.runtime.rollout.agents.turns import Context, Turn, TurnTree, history_of, settings_of
from vime.runtime.rollout.hook_args import HookArgs
from vime.runtime.rollout.sampling import SamplingParams
from vime.runtime.rollout.session import Session
from vime.runtime.sample import Episode, Sample
from vime.spec.models.rollout import MAX_CALLS

_LONG_TEXT = 50_000  # characters, which take about 30 ms to tokenize


class Conversation:
    def __init__(self, session: Session, template: Template, sample: Sample) -> None:
        self.session, self.template, self.sample = session, template, sample
        self.tree, self.counts = TurnTree(), Counter[str](tool_calls=0, tool_errors=0)
        self.is_truncated = False  # a limit has cut the last call short, or refused it
        self.has_met_full_context = False
        self.refusal: ApiError | None = None  # the latest
        self._num_calls = 0

    async def context_of(self, request: ChatRequest) -> Context:
        """Tokenizes a request, and finds the turn that it continues. Raises ApiError if it cannot be answered."""
        if self._num_calls + request.n > MAX_CALLS:
            raise ApiError(f"An episode may call the model {MAX_CALLS} times", "too_many_calls")
        if request.tools and not self.template.parser:
            raise ApiError(f"The request has tools, but {NO_TOOLS}", "unsupported_parameter", "tools")
        parent, num_known = self.tree.continued_by(request)
        text, cause = self.template.continuation(request, num_known) if parent else None, None
        if parent and text is None:
            parent, num_known, cause = None, 0, "the chat template writes the earlier messages anew"
        text = text if parent and text is not None else self.template.opening(request)
        tokens = await self._encode(text)
        if parent:
            tokens = self._without_second_stop(parent, tokens)
        is_thinking = text.rstrip().endswith("<think>")
        context = Context(parent, settings_of(request), request.messages[num_known:], tokens, is_thinking, cause)
        if (length := len(context.all_tokens)) >= self.session.max_tokens:
            self.is_truncated = self.has_met_full_context = True
            raise ContextFull(self.session.max_tokens, length)
        self._num_calls += request.n
        return context

    async def answer(self, request: ChatRequest, context: Context) -> list[Turn]:
        """Generates one turn for each choice. A call that is cancelled leaves none."""
        given = self.session.sampling_params
        limit = min(filter(None, [given["max_new_tokens"], request.max_tokens, request.max_completion_tokens]))
        params = SamplingParams.of(given, {"max_new_tokens": limit, "stop": [*given.get("stop", ()), *request.stop]})
        drawn = await asyncio.gather(*(self.draw(request, context, params) for _ in range(request.n)))
        turns, names = [], {tool["function"]["name"] for tool in request.tools}
        for completion, text in drawn:
            reply = self.template.read(text, request, context.is_thinking, len(self.tree.turns) + 1)
            turns.append(self.tree.add(context, completion, text, reply))
            self.counts.update(tool_calls=len(reply.calls), tool_errors=sum(c.name not in names for c in reply.calls))
            is_as_asked = len(completion.tokens) == limit < given["max_new_tokens"]
            self.is_truncated = completion.is_truncated and not is_as_asked
        return turns

    async def draw(self, request: ChatRequest, context: Context, params: SamplingParams) -> tuple[Completion, str]:
        """Samples a reply. A rehearsal puts scripted ones in its place."""
        return await self.session.complete(context.all_tokens, params)

    async def scored(self, args: HookArgs, score: Score | None) -> Episode:
        """A sample for each branch, all with one reward: `score`, or else the job's for the last reply."""
        turns, branches, origin = self.tree.turns, list(self.tree.branches()), self.session.prompt.origin
        if not score and self.sample.reward is not None:
            score = Score.of("sample.reward", origin, self.sample.reward)
        samples = list(map(self._sample_of, branches)) or [self.sample]
        counts = {
            "turns": len(turns),
            "branches": len(branches),
            "last_branch": max(range(len(branches)), key=lambda at: branches[at][-1].number, default=0),
            "longest_reply": max((len(turn.completion.tokens) for turn in turns), default=0),
        }
        status = Sample.Status.FAILED if score and score.error else Sample.Status.COMPLETED
        for sample in samples:
            sample.response, sample.counts = turns[-1].text if turns else "", {**counts, **self.counts}
            sample.status = Sample.Status.TRUNCATED if self.is_truncated else status
        last = samples[counts["last_branch"]]
        reward = score.record_on(last) if score else await self.session.score(args, last)
        for sample in samples:
            sample.reward, sample.reward_parts, sample.reward_error = reward, last.reward_parts, last.reward_error
            sample.remove_sample = last.remove_sample
        return samples

    def _sample_of(self, branch: list[Turn]) -> Sample:
        """Builds a branch's sample. The turns before it are only its prompt, since another branch trains on them."""
        parts = [(branch[0].completion.tokens, branch[0].completion.log_probs, 1)]
        for turn in branch[1:]:
            parts.append((turn.context.tokens, [0.0] * len(turn.context.tokens), 0))
            parts.append((turn.completion.tokens, turn.completion.log_probs, 1))
        response = list(chain.from_iterable(tokens for tokens, _, _ in parts))
        return replace(
            self.sample,
            tokens=branch[0].context.all_tokens + response,
            response_length=len(response),
            loss_mask=list(chain.from_iterable([mask] * len(tokens) for tokens, _, mask in parts)),
            rollout_log_probs=list(chain.from_iterable(log_probs for _, log_probs, _ in parts)),
            conversation=history_of(branch[-1]),
            branch_cause=branch[0].branch_cause,
        )

    async def _encode(self, text: str) -> list[int]:
        encode = self.session.codec.encode_checked
        try:
            return await asyncio.to_thread(encode, text) if len(text) > _LONG_TEXT else encode(text)
        except ValueError as error:
            raise ApiError(str(error), param="messages") from None

    def _without_second_stop(self, parent: Turn, tokens: list[int]) -> list[int]:
        """Drops the stop token that the template writes after a reply, if the model has written one itself."""
        stops = self.session.codec.stop_tokens_after(tokens)
        if parent.completion.tokens[-1] not in stops:
            return tokens
        return next((tokens[at + 1 :] for at, token in enumerate(tokens[:2]) if token in stops), tokens)
