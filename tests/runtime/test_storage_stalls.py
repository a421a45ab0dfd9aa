"""The output's small files, on storage that stalls."""

import errno
import os
from types import SimpleNamespace

import pytest

from tests.support.storage import Stall
from vime.runtime.output.journal import Journal
from vime.runtime.output.paths import Output
from vime.runtime.sample import Sample
from vime.runtime.supervisor.upstream import Checkpoints
from vime.runtime.system import records, storage
from vime.runtime.system.logs import Log


@pytest.fixture
def stall(monkeypatch):
    return Stall(monkeypatch)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(storage, "STORAGE_PATIENCE_SECONDS", 0.05)


@pytest.fixture
def journal(tmp_path):
    records.claim(tmp_path, "ours")
    return Journal(Output(tmp_path), "ours", 7, 10)


@pytest.mark.parametrize("error", [errno.ESTALE, errno.EIO, errno.ENOTCONN])
@pytest.mark.parametrize("file", [records.OWNER, records.STATUS, "step-0.jsonl"])
def test_a_brief_stall_is_waited_for(journal, tmp_path, stall, file, error):
    stall(file, 3, error)
    journal.record({"step": 0}, [[[Sample(response="kept")]]], 10)
    assert stall.times == 0
    assert storage.read_json(tmp_path / records.STATUS) == {"state": "running", "step": 0, "steps": 10, "reason": None}
    assert "kept" in (tmp_path / "samples/step-0.jsonl").read_text()


def test_a_mount_that_drops_for_a_moment_is_waited_for(journal, stall):
    stall(records.OWNER, 3, errno.ENOENT)
    journal.require_ownership()
    assert stall.times == 0


@pytest.mark.parametrize(("error", "cause"), [(errno.ESTALE, "Stale file handle"), (errno.ENOENT, "it was deleted")])
def test_storage_that_stays_away_is_not_called_a_takeover(journal, tmp_path, stall, impatient, error, cause):
    stall(records.OWNER, error=error)
    with pytest.raises(storage.StorageError, match=rf"^{tmp_path} has been out of reach for 0.05 s \({cause}"):
        journal.require_ownership()


@pytest.mark.parametrize("error", [errno.ESTALE, errno.EACCES])
def test_a_status_that_cannot_be_read_is_not_reset(journal, tmp_path, stall, impatient, error):
    before = (tmp_path / records.STATUS).read_text()
    stall(f"/{records.STATUS}", error=error)
    with pytest.raises(OSError, match=os.strerror(error)):
        records.update_status(tmp_path, head="a")
    stall("", 0)
    assert (tmp_path / records.STATUS).read_text() == before


def test_a_full_disk_is_not_waited_for(tmp_path, stall):
    stall("note", 1, errno.ENOSPC)
    with pytest.raises(OSError, match="No space left"):
        storage.write_whole(tmp_path / "note", "text")


def test_the_lock_is_taken_and_seen_through_a_stall(tmp_path, stall):
    stall(records.LOCK, 2)
    with open(records.lock_output(tmp_path)):
        stall(records.LOCK, 2)
        assert records.is_locked(tmp_path)


def test_a_log_keeps_its_lines_until_storage_is_back(tmp_path, stall):
    log = Log(tmp_path / "job.log")
    stall(log.path, 2)
    for line in (b"one\n", b"two\n", b"three\n", b"four\n"):
        log.append(line)
    assert log.path.read_text() == "one\ntwo\nthree\nfour\n"


def test_upstreams_checkpoint_is_not_overlooked(tmp_path, stall):
    (tmp_path / "checkpoints/iter_0000004").mkdir(parents=True)
    (tmp_path / "checkpoints/latest_checkpointed_iteration.txt").write_text("4")
    stall("latest_checkpointed_iteration", 1)
    assert Checkpoints(SimpleNamespace(output=tmp_path)).step == 5
