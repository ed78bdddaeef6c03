"""What a full disk keeps out of the journal."""

import asyncio
import contextlib
import os
import shutil
import sqlite3

import pytest

from gpuce.home import Home
from gpuce.model.usage import RunUsage
from gpuce.store import journal, repair, rewinding, usage
from gpuce.store.store import Store
from gpuce.testing.driver import eventually
from tests.support import damage

BAN = [2, "why", "root", 1.0]
RUN = RunUsage(system="local", native_id="1", target="local", user="ann", started_at=1.7e9, ended_at=1.8e9)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A user has been banned and let in again."""
    monkeypatch.setattr(journal, "_RETRY_SECONDS", 3600, raising=False)
    home = Home({"GPUCE_HOME": str(tmp_path)})
    home.create()
    serve(home, lambda store: [store.journal.set_identity("ban", 2, row) for row in (BAN, None)])
    return home


def serve(home, work=lambda store: None):
    """As a daemon would, from its start to its stop."""

    async def run():
        store = Store(home.store, pytest.fail)
        store.journal.catch_up()
        work(store)
        store.database.close()

    asyncio.run(run())


def ban_and_count_on_a_full_disk(home):
    path = journal.path_beside(home.store)

    def work(store):
        os.rename(path, f"{path}.aside")
        os.symlink("/dev/full", path)
        store.journal.set_identity("ban", 2, BAN)
        store.journal.add_usage(usage.to_rows(RUN, False, None, None))

    serve(home, work)
    os.rename(f"{path}.aside", path)


def bans_and_runs(path):
    with contextlib.closing(sqlite3.connect(path)) as store:
        return store.execute("SELECT (SELECT count(*) FROM identities), count(*) FROM usage").fetchone()


def after_losing_the_store(home):
    os.truncate(home.store, 9000)
    assert repair.repair(home)
    return bans_and_runs(home.store)


def test_the_next_daemon_writes_it_once(home):
    ban_and_count_on_a_full_disk(home)
    serve(home)
    serve(home)
    with open(journal.path_beside(home.store)) as file:
        assert len(file.read().split()) == 4
    assert after_losing_the_store(home) == (1, 1)


def test_a_repair_that_comes_first_lifts_no_ban(home, tmp_path):
    ban_and_count_on_a_full_disk(home)
    store = tmp_path / home.store
    damage.zero_page(store, damage.root_page(store, "usage"))
    assert repair.repair(home)
    assert bans_and_runs(home.store) == (1, 1)


def test_a_restore_that_comes_first_passes_it_on(home, tmp_path):
    backup = shutil.copy(home.store, tmp_path / "backup")
    ban_and_count_on_a_full_disk(home)
    rewinding.rewind(backup, rewinding.Since(0, journal.path_beside(home.store), home.store), None)
    os.rename(backup, home.store)
    serve(home)
    assert after_losing_the_store(home) == (1, 1)


def test_it_is_written_when_there_is_room_without_waiting_for_another_change(home, monkeypatch):
    monkeypatch.setattr(journal, "_RETRY_SECONDS", 0.05, raising=False)
    ban_and_count_on_a_full_disk(home)
    with open(journal.path_beside(home.store)) as file:
        eventually(lambda: '"usage"' in file.read(), "the lines")
    assert after_losing_the_store(home) == (1, 1)


def test_the_store_lets_go_of_the_lines_that_the_file_has(home):
    serve(home, lambda store: store.journal.set_identity("ban", 2, BAN))
    with contextlib.closing(sqlite3.connect(home.store)) as store:
        assert store.execute("SELECT count(*) FROM unjournalled").fetchone() == (1,)
