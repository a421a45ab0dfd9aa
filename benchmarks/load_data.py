"""Times the loading of a large data file: python benchmarks/load_data.py MODEL [ROWS]"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

from vime.runtime.data.dataset import Dataset
from vime.runtime.tokenizer import load_tokenizer
from vime.spec.models.inputs import Data


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(model: str, num_rows: str = "1000000") -> None:
    tokenizer = load_tokenizer(model)
    with tempfile.TemporaryDirectory() as folder:
        with open(path := Path(folder, "rows.jsonl"), "w") as file:
            for n in range(int(num_rows)):
                question = f"A shop sells {n} pens a day. How many does it sell in a week? Box the answer."
                print(json.dumps({"prompt": [{"role": "user", "content": question}], "label": 7 * n}), file=file)
        before, start = peak_mib(), time.process_time()
        data = Dataset(Data(path=str(path), max_prompt_tokens=1024), tokenizer, reward="math")
        print(
            f"{len(data):,} rows of {len(data[-1].tokens)} tokens, {path.stat().st_size >> 20} MiB: "
            f"{time.process_time() - start:.0f} CPU seconds; peak memory {before:.0f} -> {peak_mib():.0f} MiB"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
