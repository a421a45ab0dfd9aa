"""The Parquet files in rollouts/, with a row for each sample. docs/results.md lists the columns."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vime.runtime.batching.sequence import ScoredGroup, TrainSequence
from vime.runtime.system.logs import mask_secrets
from vime.runtime.system.nested import to_json_text

# A row group is built and compressed at once, so this bounds the writer's memory.
ROW_GROUP_BYTES = 2 << 20

SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "group_index": pa.int32(),
        "index": pa.int32(),
        "is_evaluation": pa.bool_(),
        **dict.fromkeys(("source", "origin", "prompt", "response", "label"), pa.string()),
        "label_is_json": pa.bool_(),
        "status": pa.string(),
        "reward": pa.float64(),
        "reward_parts": pa.string(),  # not a map, which pandas cannot write again
        "reward_error": pa.string(),
        "advantage": pa.float64(),
        "trained": pa.bool_(),
        "weights_version": pa.int64(),
        **dict.fromkeys(("row", "messages", "metadata", "conversation", "branch_cause", "counts"), pa.string()),
        "response_length": pa.int32(),
        "tokens": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.int8()),
    }
)
# A dictionary pays only for what a group's samples share. On tokens it doubles the time, and saves nothing.
_OPTIONS = {
    "compression": "zstd",
    "use_dictionary": ["prompt", "label", "row", "messages", "metadata"],
    "write_statistics": ["step", "reward"],
}


def write_rollouts(
    path: Path, step: int, groups: list[ScoredGroup], is_evaluation: bool = False, secrets: Sequence[str] = ()
) -> None:
    """Writes a step's samples atomically. The values of the variables named in `secrets` are masked in the text."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            with pq.ParquetWriter(file, SCHEMA, **_OPTIONS) as writer:
                for rows in _row_groups({"step": step, "is_evaluation": is_evaluation}, groups, secrets):
                    writer.write_table(pa.Table.from_pylist(rows, SCHEMA))
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _row_groups(
    shared: dict[str, Any], groups: list[ScoredGroup], secrets: Sequence[str]
) -> Iterator[list[dict[str, Any]]]:
    rows, size = [], 0
    episodes = ((group_index, episode) for group_index, group in enumerate(groups) for episode in group)
    for index, (group_index, episode) in enumerate(episodes):
        for sequence in episode:
            rows.append({**shared, "group_index": group_index, "index": index, **_columns(sequence, secrets)})
            size += 5 * len(sequence) + sum(len(value) for value in rows[-1].values() if isinstance(value, bytes))
        if size >= ROW_GROUP_BYTES:
            yield rows
            rows, size = [], 0
    if rows:
        yield rows


def _columns(sequence: TrainSequence, secrets: Sequence[str]) -> dict[str, Any]:
    sample = sequence.sample
    is_json = not isinstance(sample.label, str)
    texts = sequence.context | {
        "source": sample.source,
        "prompt": sample.prompt if isinstance(sample.prompt, str) else to_json_text(sample.prompt),
        "response": sample.response,
        "label": to_json_text(sample.label) if is_json else sample.label,
        "status": sample.status.value,
        "reward_parts": to_json_text(sample.reward_parts),
        "reward_error": sample.reward_error,
        "branch_cause": sample.branch_cause,
        "counts": to_json_text(sample.counts),
    }
    return {name: None if text is None else mask_secrets(_utf8(text), secrets) for name, text in texts.items()} | {
        "label_is_json": is_json,
        "reward": sample.reward,
        "advantage": sequence.columns.get("advantages"),
        "trained": sequence.is_trained,
        "weights_version": sequence.version,
        "response_length": len(sequence.response),
        "tokens": np.concatenate([sequence.prompt, sequence.response]),
        "loss_mask": sequence.column("loss_mask").astype(np.int8),
    }


def _utf8(text: str) -> bytes:
    """Encodes text for Parquet, which needs valid UTF-8. Half of a surrogate pair becomes an escape."""
    return text.encode(errors="backslashreplace")
