"""Python's search for cycles, which at its default takes a fifth of a large step, and much of an import."""

import gc


def collect_rarely() -> None:
    gc.set_threshold(100_000)
