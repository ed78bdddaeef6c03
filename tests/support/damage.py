"""Damaging a store, as a failing disk would."""

import contextlib
import shutil
import sqlite3

from gpuce.system import disk
from gpuce.testing.driver import eventually
from tests.support.jobs import kill, services

PAGE_BYTES = 4096


def store_of(gpuce):
    """Under whatever name its one host has now."""
    (store,) = eventually(lambda: list(gpuce.home.glob("hosts/*/store.db")), "a store")
    return store


@contextlib.contextmanager
def daemon_kept_away(gpuce):
    """Kills the daemon and holds its lock, since a shepherd or a command would start another at once."""

    def opened():
        # A daemon may just have given the folder the host's new name.
        with contextlib.suppress(FileNotFoundError):
            return store_of(gpuce).with_name("lock").open("r+")

    def locked():
        kill(*services(gpuce, "daemon"))
        return disk.try_lock(lock.fileno())

    with eventually(opened) as lock:
        eventually(locked, "the daemon's lock")
        yield store_of(gpuce)


def remove_state(gpuce):
    """Its daemon and its shepherds may be making and deleting files in it meanwhile."""

    def removed():
        shutil.rmtree(gpuce.home, ignore_errors=True)
        return not gpuce.home.exists()

    eventually(removed, "the state folder to go")


def lose_log(store):
    """The commits since SQLite last copied its log into the store are lost, and nothing shows it."""
    with contextlib.suppress(FileNotFoundError), open(f"{store}-wal", "r+b") as log:
        log.write(bytes(512))


def zero_page(store, number):
    """Pages are numbered from 1."""
    with store.open("r+b") as file:
        file.seek((number - 1) * PAGE_BYTES)
        file.write(bytes(PAGE_BYTES))


def reading(store):
    """A connection that ignores the log, and writes nothing."""
    return contextlib.closing(sqlite3.connect(f"file:{store}?immutable=1", uri=True))


def root_page(store, name):
    with reading(store) as connection:
        return connection.execute("SELECT rootpage FROM sqlite_schema WHERE name = ?", (name,)).fetchone()[0]
