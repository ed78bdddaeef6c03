"""After a disk's fault SQLite may have dropped the open transaction, so the daemon must not go on."""

import pytest

from gpuce.model.errors import GpuceError
from gpuce.store.database import Database


def end(message):
    raise SystemExit(message)


def test_a_query_that_meets_a_full_disk_ends_the_daemon_and_a_wrong_one_does_not(tmp_path):
    database = Database(str(tmp_path / "store.db"), end)
    database.rows("PRAGMA max_page_count = 1")
    with pytest.raises(GpuceError, match="no such table"):
        database.rows("SELECT * FROM absent")
    with pytest.raises(SystemExit, match="the disk is full"):
        database.rows("INSERT INTO meta VALUES ('large', zeroblob(1000000)) RETURNING 1")
    database.close()
