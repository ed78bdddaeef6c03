"""The campaigns' faults other than kills.

A damage zeroes the start of the store's log while no daemon runs, which loses its latest commits. Every third one
also zeroes a page of the store. A renaming changes the name in a UTS namespace of the campaign's own, and every
second one then kills the daemon.
"""

import contextlib
import os
import sqlite3
import subprocess
from collections import Counter

from tests.support import damage
from tests.support.jobs import kill, services

# The first byte of a page of a table that is keyed by number, as the jobs' is.
TABLE_PAGES = 0x05, 0x0D


def add_options(parser, damages, renames):
    parser.add_argument("--damages", type=int, default=damages, help="how often a store is damaged")
    parser.add_argument("--renames", type=int, default=renames, help="how often a host is renamed")


class Plan:
    def __init__(self, options):
        self.done = Counter()
        self._damages, self._renames = options.damages, options.renames

    def keep_up(self, progress, user):
        """Brings about the next mishaps, if they are due at this share of the campaign."""
        if not user.numbers:
            return  # It has no queue yet.
        damages = self.done["logs lost"] + self.done["logs lost with a page"]
        if damages < self._damages * progress and user.suffer_damage(page := damages % 3 == 2):
            self.done["logs lost with a page" if page else "logs lost"] += 1
        renames = self.done["renames"] + self.done["renames with a kill"]
        if renames < self._renames * progress:
            user.host.rename()
            kill(*services(user.gpuce, "daemon") * (renames % 2))
            self.done["renames with a kill" if renames % 2 else "renames"] += 1


class Host:
    """`enter` is put before a command to run it there, as root."""

    def __init__(self, enter):
        self.enter = enter
        self._renamed = 0

    def rename(self):
        # In time it gets a name that it has had before.
        self._renamed += 1
        subprocess.run([*self.enter, "hostname", f"login{self._renamed % 5}"], check=True)


@contextlib.contextmanager
def own_host(prefix=()):
    command = [*prefix, "unshare", "--uts", "sh", "-c", "echo $$; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        enter = [*prefix, "nsenter", "--uts", "--target", str(int(holder.stdout.readline()))]
        entered = subprocess.check_output([*enter, "readlink", "/proc/self/ns/uts"], text=True).strip()
        assert entered != os.readlink("/proc/self/ns/uts"), "it would rename this machine"
        yield Host(enter)


def damage_store(gpuce, chance, page):
    """Returns the jobs whose receipt was on the zeroed page, or could be reached only through it."""
    with damage.daemon_kept_away(gpuce) as store:
        damage.lose_log(store)
        if not page:
            return set()
        kinds = store.read_bytes()[:: damage.PAGE_BYTES]
        pages = range(1, len(kinds) + 1)
        # Half of the time, one of the few that matter most.
        if chance.random() < 0.5:
            pages = [number for number in pages if kinds[number - 1] in TABLE_PAGES]
        with damage.reading(store) as before:
            receipts = before.execute("SELECT * FROM attempts").fetchall()
        damage.zero_page(store, chance.choice(pages))
        return _unreadable(store, receipts)


def _unreadable(store, rows):
    """Asks SQLite for each row by its key, and so does not depend on what `repair` does."""
    found = set()
    with damage.reading(store) as after:
        try:
            after.execute("SELECT * FROM sqlite_schema").fetchall()
        except sqlite3.DatabaseError:
            return found  # The page described the tables, and held no row of theirs.
        for row in rows:
            with contextlib.suppress(sqlite3.DatabaseError):
                if row in after.execute("SELECT * FROM attempts WHERE job = ?", row[:1]).fetchall():
                    continue
            found.add(row[0])
    return found
