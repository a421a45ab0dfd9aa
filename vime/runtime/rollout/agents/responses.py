"""Replies in the formats of OpenAI's Chat Completions API."""

import json
import secrets
import time
from collections.abc import Callable
from typing import Any

from pydantic_core import to_json

from vime.runtime.engines.pool import Completion
from vime.runtime.rollout.agents.request import ChatRequest
from vime.runtime.rollout.agents.turns import Turn

Decode = Callable[[list[int]], str]


def response_body(request: ChatRequest, turns: list[Turn], model: str, decode: Decode) -> bytes:
    """One JSON object, or with `stream` all of a stream's events."""
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
    choices = [_choice(index, turn, decode if request.logprobs else None) for index, turn in enumerate(turns)]
    read, written = len(turns[0].context.all_tokens), sum(len(turn.completion.tokens) for turn in turns)
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    if not request.stream:
        return to_json(head | {"object": "chat.completion", "choices": choices, "usage": usage})
    chunks: list[dict[str, Any]] = [{"choices": [part]} for choice in choices for part in _deltas(choice)]
    if request.stream_options.include_usage:
        chunks.append({"choices": [], "usage": usage})
    events = [to_json(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    return b"".join(b"data: %b\n\n" % event for event in [*events, b"[DONE]"])


def _choice(index: int, turn: Turn, decode: Decode | None) -> dict[str, Any]:
    message, completion = turn.reply.message, turn.completion
    for call in (calls := message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    if calls and not message["content"]:
        message["content"] = None
    reason = "length" if completion.is_truncated else "tool_calls" if calls else "stop"
    log_probs = _log_probs(completion, decode) if decode else None
    return {"index": index, "message": message, "logprobs": log_probs, "finish_reason": reason}


def _log_probs(completion: Completion, decode: Decode) -> dict[str, Any]:
    pairs = zip(completion.tokens, completion.log_probs, strict=True)
    return {"content": [{"token": decode([t]), "logprob": p, "bytes": None, "top_logprobs": []} for t, p in pairs]}


def _deltas(choice: dict[str, Any]) -> list[dict[str, Any]]:
    """The role, the thinking, the text, each call, and why it ended, as OpenAI sends them apart."""
    message = choice["message"]
    deltas = [{key: message[key]} for key in ("role", "reasoning_content", "content") if message.get(key) is not None]
    deltas += [{"tool_calls": [{"index": at, **call}]} for at, call in enumerate(message.get("tool_calls", ()))]
    parts = [{"index": choice["index"], "delta": delta, "finish_reason": None} for delta in [*deltas, {}]]
    parts[-2]["logprobs"], parts[-1]["finish_reason"] = choice["logprobs"], choice["finish_reason"]
    return parts
