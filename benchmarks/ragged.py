"""The addition job against TRL, with room for long responses: most stay short, and a few take it all."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.runs import SIX_STEPS, TRL_PASS, run_trl, run_vime, speed_figure

RAGGED = [*SIX_STEPS, "rollout.max_response_tokens=128"]


def measure(folder: Path) -> Iterator[Figure]:
    ours, peer = run_vime(folder / "vime", RAGGED), run_trl(folder / "trl", RAGGED, TRL_PASS)
    yield speed_figure(f"Ragged: TRL's step, in passes of {TRL_PASS}, over vime's", peer, ours, 2)
    yield ours.phases_figure("Ragged")
