"""Which of a hook's log records are printed. Logging is global, so each case is a process."""

import subprocess
import sys

import pytest

PROGRAM = """
import logging, sys
from tests.support.specs import make_job
from vime.runtime.output.console import start_logging

start_logging(make_job({{"{key}": {{"function": "installed.score"}}}}), sys.stdout)
{setup}
logging.getLogger("mine").debug("detail")
logging.getLogger("mine").info("progress")
for name, level in [("installed.judge", logging.INFO), ("library", logging.INFO), ("library", logging.WARNING)]:
    logger = logging.getLogger(name)
    logger.handle(logger.makeRecord(name, level, logging.__file__, 1, "said", (), None))
"""


@pytest.mark.parametrize(
    ("setup", "printed"),
    [
        ("", ["INFO:mine:progress", "INFO:installed.judge:said", "WARNING:library:said"]),
        ("logging.basicConfig(level='DEBUG', format='%(message)s')", ["detail", "progress", "said", "said", "said"]),
    ],
)
@pytest.mark.parametrize("key", ["reward", "algorithm.advantage"])
def test_a_hooks_records_show_from_info_unless_it_sets_up_logging_itself(pytestconfig, key, setup, printed):
    command = [sys.executable, "-c", PROGRAM.format(key=key, setup=setup)]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.stderr.splitlines() == printed
