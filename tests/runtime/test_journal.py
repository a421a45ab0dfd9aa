"""The lines that a run prints."""

import logging
from contextlib import closing

from vime.runtime.output.journal import Journal
from vime.runtime.output.paths import Output
from vime.runtime.system import records


def test_a_figure_that_rounds_to_zero_has_no_sign(tmp_path, caplog):
    caplog.set_level(logging.INFO, "vime")
    records.claim(tmp_path, "attempt")
    tiny = dict.fromkeys(["reward", "loss", "eval/held"], -1e-9)
    with closing(Journal(Output(tmp_path), "attempt", 0, 1)) as journal:
        journal.record(tiny | {"step": 1, "grad_norm": 0, "logprob_gap": 0, "step_seconds": 1}, [], 1)
    assert "reward 0.000  loss 0.0000" in caplog.text and "eval/held 0.000" in caplog.text
