"""A migration that is killed at any moment leaves a store that opens whole."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from gpuce.store import migration
from gpuce.store.repair import is_sound
from tests.support import needs

# Enough rows that the copy back takes many writes.
MORE_JOBS = """
    WITH RECURSIVE more(n) AS (SELECT 100 UNION ALL SELECT n + 1 FROM more WHERE n < 400)
    INSERT INTO jobs SELECT n, submission, uid, subject, vo, target, name, priority, variant, state, lane, open,
        ended_at, standing FROM jobs, more WHERE id = 4
"""
CALLS = "pwrite64", "fsync", "fdatasync", "ftruncate", "unlink"


def contents(path):
    with closing(sqlite3.connect(path)) as store:
        return store.execute("PRAGMA user_version").fetchone(), list(store.iterdump())


def test_a_kill_at_each_write_leaves_the_old_store_or_the_new(tmp_path):
    needs.programs("strace")
    original, path = tmp_path / "original.db", tmp_path / "work/store.db"
    with closing(sqlite3.connect(original)) as store:
        store.executescript((Path(__file__).parent / "formats/1.sql").read_text() + MORE_JOBS)
        store.execute("PRAGMA journal_mode = WAL")
    migration.migrate(migrated := shutil.copy(original, f"{tmp_path}/migrated.db"))
    old, new = contents(original), contents(migrated)
    assert (old[0], new[0]) == ((1,), (2,))

    def killed_at(call, number):
        shutil.rmtree(path.parent, ignore_errors=True)
        path.parent.mkdir()
        shutil.copy(original, path)
        # Only the calls that touch the store itself are counted.
        only = [word for suffix in ("", "-wal", "-shm") for word in ("-P", f"{path}{suffix}")]
        inject = ["-e", f"trace={call}", "-e", f"inject={call}:signal=KILL:when={number}"]
        program = f"from gpuce.store.migration import migrate; migrate({str(path)!r})"
        status = subprocess.run(
            ["strace", "-o", os.devnull, *only, *inject, sys.executable, "-c", program]
        ).returncode
        assert status in (0, -signal.SIGKILL)
        return status != 0

    seen = []
    for call in CALLS:
        number = 1
        while killed_at(call, number):
            left = shutil.copytree(path.parent, tmp_path / f"{call}{number}") / path.name
            seen.append([old, new].index(contents(left)))
            migration.migrate(str(path))
            assert is_sound(path) and contents(path) == new and os.listdir(path.parent) == [path.name]
            number += 7 if call == "pwrite64" else 1
    assert len(seen) > 15 and set(seen) == {0, 1}
