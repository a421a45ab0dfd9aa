"""A reward function in worker processes: whatever it does, it gets a clear result and leaves no process."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import aclosing
from pathlib import Path

import pytest

from tests.support.jobs import wait_for
from vime.runtime.rewards.build import Scorers
from vime.runtime.sample import Sample
from vime.runtime.system.errors import JobError
from vime.runtime.system.processes import descendants, is_alive
from vime.spec.models.rewards import CustomReward

FUNCTIONS = Path(__file__).with_name("functions")


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs `scenario(score)`. Afterwards, no process of the reward may be left."""
    monkeypatch.syspath_prepend(FUNCTIONS)

    def run_scenario(scenario, **settings):
        async def main():
            async with aclosing(Scorers(None)) as scorers:
                scorer = scorers.of(CustomReward(function="several_rewards.obeys", **settings))

                def score(orders, name="pids"):
                    return scorer.score("row 7", None, Sample(response=orders, label=str(tmp_path / name)))

                await scenario(score)

        before = set(descendants(os.getpid()))
        asyncio.run(main())
        assert set(descendants(os.getpid())) <= before
        assert not [pid for file in tmp_path.iterdir() for pid in pids_in(file) if is_alive(pid)]

    return run_scenario


def pids_in(path):
    return list(map(int, path.read_text().split()))


@pytest.mark.parametrize(
    ("orders", "timeout", "cause"),
    [
        ("fork daemon hang", 2, "was killed at the timeout of 2 s"),
        ("fork daemon segfault", None, r"was killed by signal 11 \(Segmentation fault\)"),
        ("fork daemon exit", None, "exited with code 3"),
    ],
)
def test_a_failed_call_takes_its_children_along_and_the_next_gets_a_new_worker(run, tmp_path, orders, timeout, cause):
    async def scenario(score):
        with pytest.raises(JobError, match=rf"several_rewards\.obeys failed on row 7: its process {cause}"):
            await score(orders)
        assert len(pids := pids_in(tmp_path / "pids")) == 3 and not any(map(is_alive, pids))
        assert (await score("", "next")).reward == 1

    run(scenario, processes=1, timeout=timeout)


def test_vimes_own_loading_is_outside_the_timeout_and_what_follows_is_not(run):
    async def scenario(score):
        loaded, hung = await asyncio.gather(score("load", "first"), score("load hang", "second"))
        assert loaded.reward == 1 and "timeout of 2 s" in hung.error

    run(scenario, processes=2, timeout=2, on_error=0)


def test_an_exception_names_its_line_and_keeps_the_worker(run, tmp_path):
    async def scenario(score):
        failed, fine = await score("raise", "first"), await score("fork daemon", "second")
        assert (failed.reward, fine.reward, fine.error) == (-1, 1, None)
        assert "ValueError: no (" in failed.error and "several_rewards.py:" in failed.error
        assert pids_in(tmp_path / "first")[0] == pids_in(tmp_path / "second")[0]

    run(scenario, processes=1, on_error=-1)


def test_calls_run_at_once_up_to_the_limit_and_a_cancelled_one_is_killed(run, tmp_path):
    async def scenario(score):
        calls = [asyncio.create_task(score("daemon hang", name)) for name in "abc"]
        while not ((tmp_path / "a").exists() and (tmp_path / "b").exists()):
            await asyncio.sleep(0.01)
        assert not (tmp_path / "c").exists()
        calls[0].cancel()
        while not (tmp_path / "c").exists():
            await asyncio.sleep(0.01)
        assert [all(map(is_alive, pids_in(tmp_path / name))) for name in "abc"] == [False, True, True]
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)

    run(scenario, processes=2)


DRIVER = """
import asyncio, sys
from vime.runtime.rewards.processes import ProcessScorer
from vime.runtime.sample import Sample
sys.path.insert(0, sys.argv[1])
scorer = ProcessScorer("it", "several_rewards.obeys", 1, None, None)
asyncio.run(scorer.score("row 7", None, Sample(response="fork daemon hang", label=sys.argv[2])))
"""


def test_nothing_outlives_a_driver_that_is_killed(tmp_path):
    with subprocess.Popen([sys.executable, "-c", DRIVER, FUNCTIONS, tmp_path / "pids"]) as driver:
        wait_for((tmp_path / "pids").exists, "the call")
        pids = descendants(driver.pid)
        driver.send_signal(signal.SIGKILL)
    assert set(pids_in(tmp_path / "pids")) < set(pids)
    wait_for(lambda: not any(map(is_alive, pids)), "the end of the reward's processes")
