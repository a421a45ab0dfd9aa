"""Converts between a sample's text and its tokens, and knows where a response ends."""

from bisect import bisect_left
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from vime.runtime.data.chat import ChatFormat
from vime.runtime.data.dataset import Prompt
from vime.runtime.engines.pool import Completion
from vime.runtime.models import tokenizer as tokenizers
from vime.runtime.models.detokenizer import decoder_of
from vime.runtime.rollout.validation import token_problem
from vime.runtime.sample import Sample
from vime.spec.models import Job


class Codec:
    def __init__(self, job: Job, tokenizer: Any) -> None:
        self.tokenizer, self.chat = tokenizer, ChatFormat(job.data, tokenizer)
        self.vocabulary_size = tokenizers.vocabulary_size(job.model.path, tokenizer)
        self.stop_tokens = tokenizers.stop_tokens(job.model.path, tokenizer)
        end = tokenizers.end_of_turn(job.data, tokenizer, self.stop_tokens)
        self._decode = decoder_of(tokenizer)
        self._end_of_turn = end.token if end else None
        self._unembedded = tokenizers.tokens_without_embedding(job.model.path, tokenizer)

    def encode_prompt(self, sample: Sample, original: Prompt) -> None:
        """Checks the sample's tokens. Encodes them again if a hook has replaced the prompt and left the old tokens."""
        if not isinstance(sample.tokens, list):
            raise ValueError("sample.tokens must be a list")
        is_original = sample.tokens == original.tokens
        if not sample.tokens or (is_original and sample.prompt != original.text):
            if not isinstance(sample.prompt, str) or not sample.prompt:
                raise ValueError("sample.prompt must be text; args.branch takes messages")
            sample.tokens = self.chat.encode(sample.prompt)
        elif not is_original and (problem := token_problem(sample.tokens, self.vocabulary_size)):
            raise ValueError(f"the sample has {problem}")
        self._require_embeddings(sample.tokens)

    def encode_checked(self, text: str) -> list[int]:
        """Encodes what a chat template has written. Raises ValueError for a token that the model lacks."""
        self._require_embeddings(tokens := self.chat.encode(text))
        return tokens

    def _require_embeddings(self, tokens: list[int]) -> None:
        if self._unembedded and (token := next(filter(self._unembedded.__contains__, tokens), None)):
            raise ValueError(f"the prompt has {tokenizers.no_embedding(self._unembedded[token])}")

    def stop_tokens_after(self, prompt: list[int]) -> list[int]:
        """The model's stop tokens, and the chat template's own if a template has formatted this prompt."""
        if (token := self._end_of_turn) is not None and (self.chat.is_on or token in prompt):
            return [*self.stop_tokens, token]
        return self.stop_tokens

    def cut_at_stop(self, completion: Completion, stop: list[str]) -> Completion:
        """Cuts after the token that completes a stop text, since not every engine can stop there."""

        def has_stopped(length: int) -> bool:
            text = self.decode(completion.tokens[:length], self.stop_tokens)
            return any(ending in text for ending in stop)

        if not stop or not has_stopped(len(completion.tokens)):
            return completion
        end = bisect_left(range(len(completion.tokens)), True, key=has_stopped)
        return replace(
            completion, tokens=completion.tokens[:end], log_probs=completion.log_probs[:end], is_truncated=False
        )

    def decode(self, tokens: list[int], stop_tokens: Collection[int], skip_special_tokens: bool = False) -> str:
        """Decodes a response without its stop and padding tokens. Other special tokens stay, such as </think>."""
        written = np.fromiter(tokens, np.int64, len(tokens))
        for hidden in {*stop_tokens, self.tokenizer.pad_token_id} - {None}:
            written = written[written != hidden]
        if skip_special_tokens:
            return str(self.tokenizer.decode(written.tolist(), skip_special_tokens=True))
        return self._decode(written)
