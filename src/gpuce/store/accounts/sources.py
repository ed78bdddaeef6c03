"""Every `usage` table of a state folder: each host's store, and then what was imported.

A run counts once. Each connection has a temporary table, `left_out`, of the rows that do not: the imported records
of runs that gpuce made itself, the runs inside a batch job that has a record of its own, and those that were corrected.
"""

from __future__ import annotations

import os
import re
import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing, suppress

from gpuce.home import OUTER_JOB, Home
from gpuce.model.errors import GpuceError
from gpuce.model.usage import RunUsage
from gpuce.store import snapshots
from gpuce.store.accounts import imported
from gpuce.store.accounts.corrections import Corrected
from gpuce.store.accounts.files import accounts_path
from gpuce.store.accounts.merging import ZONE_RANGE, ZONE_STEP
from gpuce.store.accounts.records import FaultyRun, Origin, UsageRecords
from gpuce.store.database import explain, open_read_only
from gpuce.store.usage import SAME_RUN

# Failing a record of the same run, one that was read in an assumed zone and that would have the same times in another.
_SAME_RUN_IN_ANOTHER_ZONE = f"""
    system = ?1 AND native_id = ?2 AND utc_offset IS NOT NULL
    AND abs(ended_at - ?4) <= {ZONE_RANGE} + 60 AND (abs(ended_at - ?4) + 60) % {ZONE_STEP} <= 120
    AND abs((ended_at - started_at) - (?4 - ?3)) <= 120
    AND NOT EXISTS (SELECT 1 FROM usage WHERE {SAME_RUN})
"""
# What an imported run, with the offset ?5, has become by being imported again in another zone.
_REZONED = f"""
    system = ?1 AND system = 'slurm' AND native_id = ?2 AND utc_offset IS NOT ?5 AND ended_at - started_at = ?4 - ?3
    AND abs(ended_at - ?4) <= {ZONE_RANGE} AND (ended_at - ?4) % {ZONE_STEP} = 0
    AND ifnull(ended_at + utc_offset = ?4 + ?5, TRUE)
"""
# A batch job's number, and its task's if it is in an array.
_JobId = tuple[int, str | None]
_ANY_TASK = "*"
_NATIVE_ID = re.compile(r"([0-9]{1,18})(?:[-_.\[]([0-9]+)\b)?")
# In the name of a daemon inside the job. Grid Engine's comes after its spool folder.
_ID_IN_INSTANCE = re.compile(r"\+(?:.*active-jobs-)?([0-9]{1,18})\b(?:-([0-9]+)\b)?")


def visit_sources(
    home: Home, visit: Callable[[UsageRecords], None], corrected: Sequence[Corrected]
) -> list[str]:
    """Returns a complaint for each store that had to be left out. `corrected` has all that `visit` might read."""
    left_out = []
    with ExitStack() as stack:
        imports = None
        if os.path.exists(accounts_path(home, imported.NAME)):
            imports = _begin(stack.enter_context(imported.open_imported(home)))
        hosts = home.hosts
        instances = sorted(_instances(hosts), key=lambda instance: "+" in instance)
        outer = _OuterJobs(hosts, instances)
        if imports is not None:
            outer.look_in(imports)
        for instance in instances:
            host, in_allocation, _ = instance.partition("+")
            path = os.path.join(hosts, instance, os.path.basename(home.store))
            if not os.path.exists(path):
                continue
            with tempfile.TemporaryDirectory(prefix="gpuce-") as scratch:
                in_place = host == os.uname().nodename and snapshots.opens_in_place(path)
                readable = path if in_place else snapshots.copy(path, scratch)
                if readable is None:
                    left_out.append(
                        f"the jobs of {host} are left out, since its daemon is too busy; try again"
                    )
                    continue
                try:
                    with closing(_begin(open_read_only(readable))) as store:
                        if store.execute("PRAGMA user_version").fetchone() == (0,):
                            continue  # Its daemon is only just creating it.
                        outer.look_in(store)
                        outer.leave_out_inner_runs(instance, store)
                        _visit(store, "allocation" if in_allocation else "own", corrected, visit)
                        if imports is not None:
                            _leave_out_own_runs(store, imports)
                except sqlite3.Error as error:
                    raise GpuceError(explain(error, path)) from None
                except GpuceError as error:
                    raise GpuceError(str(error).replace(readable, path)) from None
        if imports is not None:
            _visit(imports, "imported", corrected, visit)
    return left_out


def faults_among(runs: Iterable[RunUsage]) -> list[FaultyRun]:
    with closing(_begin(imported.table_of(runs))) as table:
        return UsageRecords(table, "own").leave_out_faulty()


def _visit(
    table: sqlite3.Connection,
    origin: Origin,
    corrected: Sequence[Corrected],
    visit: Callable[[UsageRecords], None],
) -> None:
    """Its runs that were never corrected, and then the others as they now stand."""
    stored = UsageRecords(table, origin)
    here = [one for one in corrected if _leave_out_original(stored, one.original)]
    visit(stored)
    if here:
        standing = (one.run for one in here if not one.withdrawn)
        with closing(_begin(imported.table_of(standing))) as memory:
            visit(UsageRecords(memory, origin, here))


def _leave_out_original(stored: UsageRecords, run: RunUsage) -> bool:
    """Format 1 has no index by id. A log may have been imported again, with more detail or in another zone."""
    values = run.system, run.native_id, run.started_at, run.ended_at
    exact = "system = ?1 AND native_id = ?2 AND ended_at = ?4"
    if stored.origin == "imported":
        return stored.leave_out(exact, *values) or stored.leave_out(_REZONED, *values, run.utc_offset)
    in_group = "user = ?5 AND vo IS ?6 AND model IS ?7 AND target = ?8"
    return stored.leave_out(
        f"{exact} AND {in_group}", *values, run.user, run.vo, run.holdings[0].model, run.target
    )


class _OuterJobs:
    """The batch jobs in which daemons ran, as far as they have records."""

    def __init__(self, hosts: str, instances: Iterable[str]) -> None:
        self._ids = {name: _outer_ids(hosts, name) for name in instances if "+" in name}
        self._spans: dict[_JobId, list[list[float]]] = {job: [] for ids in self._ids.values() for job in ids}

    def look_in(self, source: sqlite3.Connection) -> None:
        if numbers := ",".join({str(number) for number, _ in self._spans}):
            for native_id, *span in source.execute(
                f"SELECT native_id, started_at, ended_at FROM usage WHERE CAST(native_id AS INTEGER) IN ({numbers}) "
                "AND system != 'local' AND devices > 0"
            ):
                if found := _NATIVE_ID.match(native_id):
                    for job in self._spans.keys() & {(int(found[1]), task) for task in (found[2], _ANY_TASK)}:
                        self._spans[job].append(span)

    def leave_out_inner_runs(self, instance: str, store: sqlite3.Connection) -> None:
        for job in self._ids.get(instance, ()):
            store.executemany(
                "INSERT OR IGNORE INTO left_out SELECT rowid FROM usage "
                "WHERE system = 'local' AND ended_at >= ? - 60 AND started_at <= ? + 60",
                self._spans[job],
            )


def _outer_ids(hosts: str, instance: str) -> set[_JobId]:
    """Those under which the batch job around a daemon may be recorded."""
    ids: set[_JobId] = set()
    if found := _ID_IN_INSTANCE.search(instance):
        # LSF and Grid Engine give a task's number to a job that is in no array, but do not record it.
        ids |= {(int(found[1]), found[2]), (int(found[1]), None)}
    with suppress(OSError):
        if found := _NATIVE_ID.match(os.readlink(os.path.join(hosts, instance, OUTER_JOB))):
            # Daemons of 0.1.1 noted no task.
            ids.add((int(found[1]), found[2] or _ANY_TASK))
    return ids


def _instances(hosts: str) -> list[str]:
    """A folder that may not be read must not pass for an empty one."""
    try:
        return sorted(os.listdir(hosts))
    except FileNotFoundError:
        return []


def _leave_out_own_runs(store: sqlite3.Connection, imports: sqlite3.Connection) -> None:
    runs = store.execute("SELECT system, native_id, started_at, ended_at FROM usage WHERE system != 'local'")
    select = "SELECT rowid FROM usage WHERE"
    imports.executemany(
        f"INSERT OR IGNORE INTO left_out {select} {SAME_RUN} UNION ALL {select} {_SAME_RUN_IN_ANOTHER_ZONE}",
        runs,
    )


def _begin(connection: sqlite3.Connection) -> sqlite3.Connection:
    """All that is then read is of one moment."""
    connection.execute("CREATE TEMP TABLE left_out (id INTEGER PRIMARY KEY)")
    connection.execute("BEGIN")
    return connection
