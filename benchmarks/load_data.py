"""The time and memory that loading a large data file takes."""

import json
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure, in_new_process, watch_memory
from benchmarks.runs import ADDITION
from vime.runtime.data.prompt_source import PromptSource
from vime.runtime.models.tokenizer import load_tokenizer
from vime.spec.loading.loader import load

NUM_ROWS = 1_000_000


def measure(folder: Path) -> Iterator[Figure]:
    with open(path := folder / "rows.jsonl", "w") as file:
        for n in range(NUM_ROWS):
            question = f"A shop sells {n} pens a day. How many does it sell in a week? Box the answer."
            print(json.dumps({"prompt": [{"role": "user", "content": question}], "label": 7 * n}), file=file)
    yield Figure(f"Loading {NUM_ROWS:,} rows ({path.stat().st_size / 1e6:.0f} MB)", in_new_process(_load, path))
    path.unlink()


def _load(path: Path) -> str:
    job = load(ADDITION, [f"data.path={path}", "data.max_prompt_tokens=1024", "reward=math"]).job
    tokenizer = load_tokenizer(job.model.path)
    growth, start = watch_memory(), time.process_time()
    PromptSource.load(job, tokenizer)
    return f"{time.process_time() - start:.0f} CPU-seconds, {growth() / 1e6:.0f} MB of memory"
