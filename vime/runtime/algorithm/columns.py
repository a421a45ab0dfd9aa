"""The per-token columns of a TrainSequence. To add one, add an entry here; a loss part then asks for it by name.

Every sequence that a trainer gets also has `advantages` and `weights`, from updates.py.
"""

import zlib
from collections.abc import Callable
from dataclasses import fields
from typing import Any, Literal

import numpy as np

from vime.runtime.batching.sequence import TrainSequence
from vime.runtime.sample import Sample
from vime.runtime.system.errors import JobError


def _loss_mask(sample: Sample) -> Any:
    return np.True_ if sample.loss_mask is None else np.array(sample.loss_mask, np.bool_)


def _rollout_log_probs(sample: Sample) -> Any:
    return None if sample.rollout_log_probs is None else np.array(sample.rollout_log_probs, np.float32)


# Read from a sample as soon as it is scored: an array, one value for all tokens, or None if the sample lacks it.
FROM_SAMPLE: dict[str, Callable[[Sample], Any]] = {"loss_mask": _loss_mask, "rollout_log_probs": _rollout_log_probs}
# Log-probabilities that the trainer computes before a step's first update, by the model that gives them.
FROM_MODEL: dict[str, Literal["reference", "policy"]] = {"reference_log_probs": "reference", "old_log_probs": "policy"}

_LARGE_FIELDS = {"tokens", "row", "messages", "metadata", "conversation", *FROM_SAMPLE}
_KEPT_FIELDS = {field.name for field in fields(Sample)} - _LARGE_FIELDS


class _CompactSample(Sample):
    """Keeps its response compressed. As a str, the text can take more memory than all the arrays."""

    @property
    def response(self) -> str:
        return zlib.decompress(self._response).decode(errors="surrogatepass")

    @response.setter
    def response(self, text: str) -> None:
        self._response = zlib.compress(text.encode(errors="surrogatepass"), level=1)


def sequence_of(sample: Sample, version: int = 0, context: dict[str, str] | None = None) -> TrainSequence:
    """Converts a sample's lists to arrays, which take an eighth of the memory. The sample is not changed."""
    prompt, response = np.split(np.array(sample.tokens, np.int32), [sample.prompt_length])
    columns = {name: values for name, read in FROM_SAMPLE.items() if (values := read(sample)) is not None}
    for name, values in columns.items():
        if np.shape(values) not in ((), response.shape):
            raise JobError(f"a sample has {np.size(values)} values of {name} for {len(response)} response tokens")
    without_lists = _CompactSample(**{name: getattr(sample, name) for name in _KEPT_FIELDS})
    return TrainSequence(prompt, response, columns, without_lists, version, context=context or {})
