import fcntl
import sqlite3
import sys
import threading
from contextlib import closing

import pytest

from gpuce.queue.dependencies import After
from gpuce.store import repair
from tests.support import damage as damages
from tests.support.jobs import host_folder
from tests.support.queues import on_a_bench


def wipe_first_page(store):
    return b"junk" * 1024 + store.read_bytes()[4096:]


def wipe_a_page_of_jobs(store):
    data = store.read_bytes()
    page = data.index(b'{"n":"300"}') // 4096 * 4096
    return data[:page] + b"junk" * 1024 + data[page + 4096 :]


@pytest.mark.slow
@pytest.mark.parametrize(("damage", "least"), [(wipe_first_page, 600), (wipe_a_page_of_jobs, 500)])
def test_a_repair_keeps_the_old_file_saves_what_it_can_and_runs_nothing_twice(gpuce, damage, least):
    ran = gpuce.submit("--", "sh", "-c", "echo ran >>trace")
    gpuce.output(ran)
    gpuce("drain", "local")
    jobs = gpuce.sweep("--param", "n=1..600", "--", "echo", "{n}")
    assert "daemon stop" in gpuce.refusal("repair")
    gpuce("daemon", "stop")
    assert gpuce.json("repair") is None

    store = host_folder(gpuce) / "store.db"
    with closing(sqlite3.connect(store)) as connection, connection:
        # As if the commits since its submission were lost.
        connection.execute(
            "UPDATE jobs SET state = 'waiting', ended_at = NULL, details = '{}' WHERE id = ?", (ran,)
        )
    damaged = damage(store)
    store.write_bytes(damaged)
    assert "gpuce repair" in gpuce("ls", "--all", status=1).stderr
    gpuce("daemon", "stop")
    # A daemon that could open the store has already found the ending that it had lost.
    store.write_bytes(damaged)
    report = gpuce.json("repair")
    with open(report["kept"], "rb") as kept:
        assert kept.read() == damaged and b"junk" * 1024 in damaged

    assert gpuce.finish(ran)["state"] == "succeeded"
    listed = {job["id"]: job["state"] for job in gpuce.json("ls", "--all")}
    assert listed.pop(ran) and set(listed.values()) == {"held"}
    assert least <= report["held"] - 1 == 600 - report["missing"] and list(listed) == jobs
    gpuce("undrain", "local")
    gpuce("release", jobs[-1])
    assert gpuce.output(jobs[-1]) == "600\n" and gpuce.submit("--", "true") == jobs[-1] + 1
    assert (gpuce.folder / "trace").read_text() == "ran\n"


def test_no_job_is_left_waiting_for_an_ending_that_was_lost(gpuce):
    gpuce("drain", "local")
    gone, kept = gpuce.submit("--", "true"), gpuce.submit("--", "true")
    orphan, patient = (gpuce.submit("--after", job, "--", "true") for job in (gone, kept))
    gpuce("daemon", "stop")
    store = host_folder(gpuce) / "store.db"
    with closing(sqlite3.connect(store)) as connection, connection:
        connection.execute("DELETE FROM jobs WHERE id = ?", (gone,))
    store.write_bytes(wipe_first_page(store))
    next(gpuce.home.glob(f"submissions/*/{gone}.json")).unlink()
    gpuce("repair")
    states = {job["id"]: job["state"] for job in gpuce.json("ls", "--all")}
    assert states == {kept: "held", orphan: "cancelled", patient: "held"}


def test_a_sweep_that_waits_for_a_sweep_is_repaired_in_linear_time(tmp_path):
    steps = {}

    async def measure(bench):
        sweep, counted = await bench.submit(size), []
        await bench.submit(size, [After(sweep.start, sweep.stop, True)])
        await bench.queue.durable()
        with closing(sqlite3.connect(bench.home.store)) as store:
            store.set_progress_handler(lambda: counted.append(None), 20)
            assert repair._make_consistent(store) == 2 * size
        steps[size] = len(counted)

    for size in 30, 300:
        on_a_bench(tmp_path / str(size), measure)
    assert steps[300] < 15 * steps[30]


def rows_saved(path, keys, damage):
    """The keys that can be read of a table with four rows on a page, and the queries that this takes."""
    with closing(sqlite3.connect(path)) as store, store:
        store.execute("CREATE TABLE t (id INTEGER PRIMARY KEY, filling)")
        store.executemany("INSERT INTO t VALUES (?, zeroblob(900))", [(key,) for key in keys])
    damage()
    queries = []
    with closing(sqlite3.connect(path)) as store:
        store.set_trace_callback(queries.append)
        return [key for key, _ in repair._readable_rows(store, "t", "rowid")], len(queries)


def test_a_table_of_which_nothing_is_left_is_soon_given_up(tmp_path):
    path = tmp_path / "store.db"
    saved, queries = rows_saved(path, range(1, 13), lambda: damages.zero_page(path, 2))
    assert saved == [] and 0 < queries < 10_000


def test_rows_are_saved_beyond_a_bad_page_in_which_ten_million_ids_are_skipped(tmp_path):
    path, later = tmp_path / "store.db", range(10_000_001, 10_000_007)
    saved, _ = rows_saved(path, [*range(1, 7), *later], lambda: damages.zero_page(path, 4))
    assert saved == [1, 2, 3, 4, *later[2:]]


@pytest.mark.slow
def test_a_repair_waits_for_a_daemon_that_is_failing_to_start(gpuce):
    """Shepherds keep starting daemons on a damaged store, and each has the lock until it has failed."""
    gpuce.output(gpuce.submit("--", "true"))
    gpuce("daemon", "stop")
    store = host_folder(gpuce) / "store.db"
    store.write_bytes(wipe_first_page(store))
    with open(host_folder(gpuce) / "lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        failing = threading.Timer(1.5, fcntl.flock, (lock, fcntl.LOCK_UN))
        failing.start()
        try:
            assert gpuce.json("repair")["jobs"] == 1
        finally:
            failing.join()


@pytest.mark.parametrize("page", [1, 2])
def test_no_job_is_lost_with_a_later_page_of_the_schema(gpuce, page):
    job = gpuce.submit("--", "sh", "-c", "exit 3")
    gpuce.finish(job)
    gpuce("daemon", "stop")
    store = damages.store_of(gpuce)
    damages.zero_page(store, damages.root_page(store, "usage_by_group") + page)
    assert gpuce.json("repair")["missing"] == 0
    assert gpuce.show(job)["exit_code"] == 3


@pytest.mark.parametrize("part", ["submissions", "jobs", "jobs_ready"])
def test_damage_that_is_found_as_the_daemon_gets_going_reaches_the_command(gpuce, part):
    gpuce("drain", "local")
    waiting = gpuce.submit("--", "true")
    gpuce("daemon", "stop")
    store = damages.store_of(gpuce)
    damages.zero_page(store, damages.root_page(store, part))
    assert "gpuce repair" in gpuce("cancel", waiting, status=1).stderr
    gpuce("daemon", "stop", status=None)
    gpuce("repair")


def test_a_job_that_comes_back_from_its_files_is_in_the_accounts_once(gpuce):
    jobs = [gpuce.submit("--wait", "--", "true") for _ in range(3)]
    before = gpuce.json("usage")["total"]
    gpuce("daemon", "stop")
    store = damages.store_of(gpuce)
    damages.zero_page(store, damages.root_page(store, "submissions"))
    assert gpuce.json("repair")["missing"] == 3
    gpuce("wait", *jobs)
    assert gpuce.json("usage")["total"] == before and before["jobs"] == 3


def test_a_store_opens_after_a_kill_that_left_a_journal(gpuce):
    job = gpuce.submit("--wait", "--", "true")
    gpuce("daemon", "stop")
    killed = f"""
import os, sqlite3
store = sqlite3.connect({str(damages.store_of(gpuce))!r})
store.executescript("PRAGMA journal_mode = DELETE; PRAGMA cache_size = 1")
store.execute("UPDATE jobs SET name = zeroblob(100000)")
os._exit(0)
"""
    gpuce.execute(sys.executable, "-c", killed)
    assert damages.store_of(gpuce).with_name("store.db-journal").exists()
    assert gpuce.show(job)["name"] == "true"


def test_a_spoilt_last_page_of_a_long_value_is_found_and_repaired(gpuce):
    script = f"""echo '{{"long": "{"x" * 6000}", "last": "here"}}' >"$GPUCE_RESULT" """
    gpuce.finish(job := gpuce.submit("--", "sh", gpuce.write("job.sh", script)))
    gpuce("daemon", "stop")
    store = host_folder(gpuce) / "store.db"
    damages.zero_page(store, store.read_bytes().index(b'"last":"here"') // damages.PAGE_BYTES + 1)
    with damages.reading(store) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert "`gpuce repair`" in gpuce("show", job, status=1).stderr
    gpuce("daemon", "stop")
    assert gpuce.json("repair")["jobs"] == 1
    assert gpuce.show(job)["state"] == "succeeded"
