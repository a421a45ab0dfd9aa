"""With `train.overlap: 1`, a checkpoint has the next step's samples, since the weights that generated them are gone.

next-step.jsonl has a line for each group, with its samples' text. next-step.npz has their arrays.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vime.runtime.algorithm.columns import sequence_of
from vime.runtime.batching.sequence import ScoredGroup, TrainSequence, sequences_of
from vime.runtime.sample import Sample
from vime.runtime.system.logs import mask_secrets
from vime.runtime.system.nested import as_json

_TEXT, _ARRAYS = "next-step.jsonl", "next-step.npz"
_AS_LISTS = "next-step.json"  # the first release kept both in this file
_FIELDS = (
    *("prompt", "label", "source", "response", "response_length", "remove_sample"),
    *("reward", "reward_parts", "reward_error", "branch_cause", "counts"),
)


def save_lookahead(folder: Path, groups: list[ScoredGroup], secrets: Sequence[str] = ()) -> None:
    def fields(sequence: TrainSequence) -> dict[str, Any]:
        sample = {name: getattr(sequence.sample, name) for name in _FIELDS} | {"status": sequence.sample.status.value}
        notes = {"is_filtered": sequence.is_filtered, "context": sequence.context}
        return {"sample": sample, "columns": list(sequence.columns), **notes}

    with open(folder / _TEXT, "wb") as file:
        for group in groups:
            line = json.dumps([list(map(fields, episode)) for episode in group], default=as_json)
            file.write(mask_secrets(f"{line}\n".encode(), secrets))
    arrays = (array for s in sequences_of(groups) for array in (s.prompt, s.response, *s.columns.values()))
    np.savez(folder / _ARRAYS, *arrays)


def load_lookahead(folder: Path, version: int) -> list[ScoredGroup]:
    """Returns the saved groups, if any. `version` is that of the weights that generated them."""
    if (folder / _AS_LISTS).exists():
        groups = json.loads((folder / _AS_LISTS).read_bytes())
        return [[[sequence_of(_sample(row), version) for row in episode] for episode in group] for group in groups]
    if not (folder / _TEXT).exists():
        return []
    with np.load(folder / _ARRAYS) as stored, open(folder / _TEXT, encoding="utf-8") as lines:
        arrays = iter(stored.values())

        def sequence(row: dict[str, Any]) -> TrainSequence:
            prompt, response, columns = next(arrays), next(arrays), {name: next(arrays) for name in row["columns"]}
            sample, is_filtered, context = _sample(row["sample"]), row["is_filtered"], row["context"]
            return TrainSequence(prompt, response, columns, sample, version, is_filtered, context)

        return [[list(map(sequence, episode)) for episode in json.loads(line)] for line in lines]


def _sample(fields: dict[str, Any]) -> Sample:
    return Sample(status=Sample.Status(fields.pop("status")), **fields)
