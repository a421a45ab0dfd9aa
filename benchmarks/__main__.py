"""Runs benchmarks from the root of a checkout, and writes their table: python -m benchmarks [NAME...]"""

import argparse
import importlib
import time
from pathlib import Path

from benchmarks.figures import Figure, table

# Each is a module with `measure(folder) -> Iterable[Figure]`.
NAMES = (
    *("addition", "ragged", "production", "overlap", "balance", "loss_memory", "driver", "compile_time", "load_data"),
    *("checkpoints", "checkpoint_planning", "weight_update", "simulated_cluster", "slow_tool", "stale_learning"),
    *("presets", "dynamic_sampling", "simulated_filtering", "reward_processes", "export_memory"),
    *("endpoint", "agent_learning", "lora_learning", "rehearsals"),
)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; default: all")
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"there is no benchmark {min(unknown)}; choose from {', '.join(NAMES)}")
    root = Path("runs", time.strftime("bench-%Y%m%d-%H%M%S")).absolute()
    figures: list[Figure] = []
    for name in names:
        (folder := root / name).mkdir(parents=True)
        for figure in importlib.import_module(f"benchmarks.{name}").measure(folder):
            print(*filter(None, figure), sep="\n    ", flush=True)
            figures.append(figure)
            (root / "figures.md").write_text(table(figures))
    print(f"The table, and each job's metrics and logs, are in {root}")


if __name__ == "__main__":
    main()
