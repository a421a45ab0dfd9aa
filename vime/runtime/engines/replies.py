"""The reply to a generate request: its compact format, and the checks that it can be trained on.

Tokens and log-probabilities travel as base64 arrays. vLLM's own reply has a JSON object for each token, which is
too slow for one driver to parse.
"""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vime.runtime.system.errors import CrashError, JobError
from vime.runtime.transports.endpoint import Endpoint

GENERATE = "/inference/v1/generate"
# Replaces a log-probability that rounds to 0, since in a sample 0 marks a token that no engine generated.
CERTAIN = -1e-30
# No correct sampler draws a token below this: in a vocabulary of a million, the chance is 2e-16.
LEAST_LOG_PROB = -50.0  # vLLM writes -9999 for -inf
MOST_LOG_PROB = 1e-3  # 0, with room for rounding

_TOKEN, _LOG_PROB = np.dtype("<i4"), np.dtype("<f4")  # both engines compute log-probabilities in float32


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    log_probs: list[float]
    is_truncated: bool
    version: int = 0  # of the weights when the request started


def encode_choice(tokens: Sequence[int], log_probs: Sequence[float], finish_reason: str | None) -> dict[str, Any]:
    """Encodes one response. A reply is `{"choices": [choice]}`."""
    return {
        "token_ids": b64encode(np.array(tokens, _TOKEN).data).decode(),
        "log_probs": b64encode(np.array(log_probs, _LOG_PROB).data).decode(),
        "finish_reason": finish_reason,
    }


def decode_reply(engine: Endpoint, reply: Any, max_tokens: int) -> Completion:
    """Decodes and checks a reply. An aborted request raises CrashError, since another try may succeed."""

    def require(is_valid: bool, problem: str) -> None:
        if not is_valid:
            raise JobError(f"{engine.name} gave a reply that cannot be trained on: {problem}")

    choices = reply.get("choices") or []
    require(len(choices) == 1, f"{len(choices)} choices for one request")
    if (reason := choices[0]["finish_reason"]) == "abort":
        raise CrashError(f"{engine.name} aborted a request")
    tokens = np.frombuffer(b64decode(choices[0]["token_ids"]), _TOKEN)
    log_probs = np.frombuffer(b64decode(choices[0]["log_probs"]), _LOG_PROB).astype(np.float64)
    require(reason in ("stop", "length"), f"it ended with {reason!r}")
    require(0 < len(tokens) <= max_tokens, f"{len(tokens)} tokens, where 1 to {max_tokens} were asked for")
    require(len(log_probs) == len(tokens), f"{len(log_probs)} log-probabilities for {len(tokens)} tokens")
    require(bool(np.isfinite(log_probs).all()), "its log-probabilities are not finite; check the model's weights")
    for value in (log_probs.min(), log_probs.max()):
        problem = f"it drew a token with the log-probability {value:g}, which no working sampler does"
        require(LEAST_LOG_PROB <= value <= MOST_LOG_PROB, f"{problem}; check the engine's log and rollout.engine_args")
    log_probs[log_probs == 0] = CERTAIN
    return Completion(tokens.tolist(), log_probs.tolist(), reason == "length")
